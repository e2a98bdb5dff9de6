"""Accounts for the tensors that look like a moved table's, and that no reader gave to it.

Such a tensor would be copied as it is, and its rows would then belong to other ids.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from reshard.errors import RefusedError, listing, suggestion
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.names import Names
from reshard.model.target import EditedTable, Remarks
from reshard.model.tensor import Tensor
from reshard.resolve.named_slots import find_tensor

_MOST_NAMED = 8
_STATE_KEY = re.compile(r"optim|opt_state|state[./]\d|slot|exp_avg|moment|velocit|accumul", re.I)
_GENERIC_WORDS = {"", "attributes", "variable_value", "value", "table"}


def kept_tensors(checkpoints: Sequence[Checkpoint], keys: Iterable[str]) -> set[Tensor]:
    """Those that `--keep` names, in any of the checkpoints."""
    kept: set[Tensor] = set()
    for key in sorted(keys):
        found = [tensor for each in checkpoints if (tensor := find_tensor(key, each.others))]
        if not found:
            raise RefusedError(
                f"--keep: there is no tensor {key!r} outside the tables. "
                + suggestion(key, [other for each in checkpoints for other in each.others])
            )
        kept.update(found)
    return kept


def account_for_look_alikes(
    source: Checkpoint,
    placed: Sequence[tuple[EditedTable, TableLayout]],
    kept: set[Tensor],
    remarks: Remarks,
) -> None:
    """Refuses a tensor that is surely a table's, and warns of one that may be."""
    by_rows: dict[int, list[Tensor]] = {}
    for tensor in source.others.values():
        if tensor.shape and tensor not in kept:
            by_rows.setdefault(tensor.shape[0], []).append(tensor)
    moved = {
        t.source.tensors[PARAMETERS]: t.source for t, at in placed if t.source and _moves(t, at)
    }
    claimed: dict[Tensor, Table] = {}
    for weights, table in moved.items():
        alike = by_rows.get(weights.shape[0], [])
        if table.layout.topology:
            alike = [tensor for tensor in alike if tensor.shape == weights.shape]
        claimed |= {tensor: table for tensor in alike if _belongs_to(tensor, table)}
        if doubtful := [tensor.key for tensor in alike if tensor not in claimed]:
            remarks.warnings.append(
                f"The rows of table {table.name!r} move, but not those of {listing(doubtful)}, "
                "with as many rows. If that is its optimizer state, name it with "
                f"--slot {shlex.quote(table.name)}:SLOT=KEY. If not, --keep KEY says so."
            )
    if claimed:
        raise RefusedError(_refusal(claimed, Names(source.tables)))


def _moves(table: EditedTable, layout: TableLayout) -> bool:
    assert table.source

    def place(at: TableLayout) -> object:
        return at.cores, at.shape, at.stack_shape, at.offset, at.rotation

    return table.may_have_new_rows or place(table.source.layout) != place(layout)


def _belongs_to(tensor: Tensor, table: Table) -> bool:
    """Whether it has the stack's shape, and is sliced like it or named after it."""
    weights = table.tensors[PARAMETERS]
    if tensor.shape != weights.shape:
        return False
    cuts = [[chunk.start for chunk in each.chunks] for each in (tensor, weights)]
    name = _words(table.layout.stack) if table.layout.topology else _words(weights.key)[-2:]
    named = len(name) > 0 and f"/{'/'.join(name)}/" in f"/{'/'.join(_words(tensor.key))}/"
    return named or (cuts[0] == cuts[1] and len(cuts[0]) > 1)


def _words(key: str) -> list[str]:
    words = re.split(r"\.S|[./:]", key)
    return [word for word in words if word.lower() not in _GENERIC_WORDS]


def _refusal(claimed: Mapping[Tensor, Table], names: Names[Table]) -> str:
    lines = [
        "These tensors have the shape of a table whose rows move, and are named or sliced like it. "
        "Copied as they are, their rows would belong to other ids. Say which slot each is "
        "(accumulators, momenta, velocities, linears or a name of your own), or keep it as it is:"
    ]
    for tensor, table in list(claimed.items())[:_MOST_NAMED]:
        slot = shlex.quote(f"{names.label(table)}:SLOT={tensor.key}")
        lines.append(f"  --slot {slot}  or  --keep {shlex.quote(tensor.key)}")
    if len(claimed) > _MOST_NAMED:
        lines.append(f"  ... and {len(claimed) - _MOST_NAMED:,} more")
    return "\n".join(lines)


def warn_of_state_as_tables(tables: Sequence[EditedTable], remarks: Remarks) -> None:
    """Optimizer state that `--table` names gets a table's new rows, which ruins training."""
    for table in tables:
        old, filled = table.source, table.contents[PARAMETERS].new_rows.kind != "constant"
        if not (old and old.plain and filled and (table.may_have_new_rows or table.is_widened)):
            continue
        key = old.tensors[PARAMETERS].key
        if _STATE_KEY.search(key):
            remarks.warnings.append(
                f"{key!r} looks like optimizer state, but as a table it gets random new values, "
                "and a negative second moment makes training give NaN. Name it with "
                "--slot TABLE:SLOT=KEY instead of --table."
            )
