"""Decides which of a restore's edits apply, to this checkpoint and to one embedding of the job.

A conversion runs once. A restore line runs again whenever the job restarts, and serves all of the
job's embeddings.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from reshard.errors import RefusedError
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.names import Names, expand_stars
from reshard.model.target import EditedTable
from reshard.remarks import Remark, Remarks
from reshard.remarks.restores import EDIT_MAY_REPEAT, EDIT_MAY_REPEAT_WITHOUT_STEP, EDITS_PASSED
from reshard.resolve.request import Edits, Request

Value = TypeVar("Value")


def is_past_edits(source: Checkpoint, request: Request) -> bool:
    """Returns whether the checkpoint is later than `edits_until`. Raises if it has no step."""
    if request.edits_until is None:
        return False
    if source.step is None:
        raise RefusedError(
            f"edits_until= needs the step of {source.path}, and its name gives none. Name each "
            "checkpoint after its step, as in ckpt-1000, step_1000 or m-1000.weights.h5.",
            code="no-step",
        )
    return source.step > request.edits_until


def for_step(source: Checkpoint, request: Request, remarks: Remarks) -> Request:
    """Returns the request without its edits, if the checkpoint is later than `edits_until`."""
    if not is_past_edits(source, request):
        return request
    remarks.add(EDITS_PASSED(path=source.path, step=source.step, until=request.edits_until))
    edits = request.edits
    # These only say what new rows hold, should the job's tables grow again.
    fillers = Edits(
        init=edits.init,
        init_deviation=edits.init_deviation,
        seed=edits.seed,
        slot_init=edits.slot_init,
    )
    return replace(request, edits=fillers, only=())


def unknown_tables(tables: Sequence[Table], request: Request) -> Iterator[RefusedError]:
    """Yields `convert`'s refusal for each edit that names none of these tables."""
    names, bare_names = Names(tables), {table.name for table in tables}
    keywords = ["drop", "row_map", "vocab", "tokens", "resize", "widen"]
    # With no `edits_until`, a rename stays in the line after the job has saved the new name.
    if request.edits_until is not None:
        keywords.append("rename")
    for keyword in keywords:
        labels = getattr(request.edits, keyword)
        for label in expand_stars(labels, bare_names) if keyword == "rename" else labels:
            try:
                if label not in bare_names:
                    names.find(label, f"{keyword}=")
            except RefusedError as refusal:
                yield refusal


def for_embedding(
    edits: Edits, stored: Sequence[Table], job_names: Collection[str], other_slots: Collection[str]
) -> Edits:
    """Returns the edits that are about these stored tables, or that add one of the job's.

    `other_slots` are those that only other embeddings have.
    """
    names = Names(stored)

    def ours(by_label: Mapping[str, Value]) -> dict[str, Value]:
        return {label: value for label, value in by_label.items() if names.get(label)}

    return replace(
        edits,
        drop=list(filter(names.get, edits.drop)),
        row_map=ours(edits.row_map),
        vocab=ours(edits.vocab),
        tokens=ours(edits.tokens),
        resize=ours(edits.resize),
        widen=ours(edits.widen),
        add={name: shape for name, shape in edits.add.items() if name in job_names},
        slot_init={s: value for s, value in edits.slot_init.items() if s not in other_slots},
    )


def repeat_warnings(
    request: Request, tables: Sequence[EditedTable], step: int | None
) -> list[Remark]:
    """Returns a warning if an edit of these tables would harm the job's own next checkpoint."""
    edits = request.edits
    harmful = {
        "row_map=": edits.row_map,
        "vocab=": edits.vocab,
        "drop=": edits.drop,
        "add=": edits.add,
        "drop_slots=": edits.drop_slots and any(table.slots for table in tables),
        "only=": request.only and any(table.source is None for table in tables),
    }
    keywords = " and ".join(keyword for keyword, is_given in harmful.items() if is_given)
    if not keywords:
        return []
    kind = EDIT_MAY_REPEAT_WITHOUT_STEP if step is None else EDIT_MAY_REPEAT
    mapped = [table.name for table in tables if table.row_map]
    return [kind(edits=keywords, step=step, tables=mapped)]
