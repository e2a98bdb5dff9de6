"""Warns of flags that do nothing for this request, since the user expected something of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint
from reshard.model.quantizers import BITS
from reshard.remarks import Remark
from reshard.remarks.requests import UNUSED_FLAG
from reshard.resolve.request import Request

if TYPE_CHECKING:
    from reshard.resolve.target import Target

Reasons = dict[str, str | bool]
"""By flag: why it would have no effect, or False where it has one."""


def warnings(request: Request, reasons: Mapping[str, str | bool]) -> list[Remark]:
    """Returns a warning for each of the flags that was given and has a reason."""
    unused = [flag for flag, reason in reasons.items() if reason and flag in request.given]
    return [UNUSED_FLAG(flag=flag, reason=reasons[flag]) for flag in unused]


def for_source(source: Checkpoint) -> Reasons:
    return {"--source-layouts": not source.used_given_layouts and f"{source.path} needs none"}


def for_target(request: Request, target: Target) -> Reasons:
    tables = target.written
    growing = [table for table in tables if table.may_have_new_rows or table.is_widened]
    kinds = {table.contents[PARAMETERS].new_rows.kind for table in growing}
    expands = any(table.expands_rowwise for table in tables)
    dtypes = {table.contents[PARAMETERS].dtype for table in tables}
    edits = request.edits
    deals = any(t.rekeying and (t.rekeying.buffers or t.ignores_new_rows) for t in tables)
    host = target.base if request.into else target.like
    return {
        **for_source(target.source),
        "--vocab-format": not (edits.vocab or edits.tokens) and "there is no --vocab or --tokens",
        **dict.fromkeys(
            ("--ranks", "--hash-size"), not deals and "the result has no managed collisions"
        ),
        "--init": not kinds and "no table gets new rows",
        "--expand-rowwise": not expands and "no row-wise Adagrad state is expanded",
        "--seed": kinds <= {"constant", "row"} and "no row gets random values",
        "--dtype": request.edits.dtype not in {*dtypes, *BITS}
        and f"the checkpoint of --into holds {', '.join(sorted(dtypes))}, and so does the result",
        "--layouts": bool(host and not host.used_given_layouts)
        and "the checkpoint of --into or --like describes itself",
    }
