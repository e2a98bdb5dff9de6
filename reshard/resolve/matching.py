"""Fits our tables to the layouts, or to the checkpoint, of the job that will restore them."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard import limits
from reshard.errors import RefusedError, listing
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout, by_stack, find_fault
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.names import Names, pair_up
from reshard.model.quantizers import BITS
from reshard.model.target import EditedTable, Stack
from reshard.resolve.contents import TargetRules, with_contents
from reshard.resolve.request import Edits

Placed = tuple[EditedTable, TableLayout]


@dataclass(frozen=True, eq=False)
class _Wanted:
    embedding: str
    layout: TableLayout

    @property
    def name(self) -> str:
        return self.layout.name


def fit_layouts(
    tables: Sequence[EditedTable], layouts: Mapping[str, Sequence[TableLayout]], origin: str
) -> list[Placed]:
    """`--layouts` and `--like`: their tables must be just ours."""
    ours = {table.embedding for table in tables}
    if len(layouts) > 1 and ours <= layouts.keys():
        layouts = {path: group for path, group in layouts.items() if path in ours}
    wanted = [_Wanted(path, layout) for path, group in layouts.items() for layout in group]
    pairs = pair_up(tables, wanted)
    _refuse_differences(_differences(tables, wanted, pairs, spare_is_fine=False), origin)
    return [(tables[i], wanted[j].layout) for i, j in pairs.items()]


def fit_into(
    tables: Sequence[EditedTable],
    host: Checkpoint,
    edits: Edits,
    rules: TargetRules,
    drops_slots: bool,
) -> dict[Table, EditedTable]:
    """`--into`: our tables as the host stores them, by the host's tables that they replace."""
    if tables and not host.tables:
        matrices = [key for key, tensor in host.others.items() if len(tensor.shape) == 2]
        raise RefusedError(
            f"--into: no tensor of {host.path} is known to be a table. --key says which to "
            f"replace; its 2-D tensors are {listing(matrices) or 'none'}."
        )
    wanted = [_Wanted(table.embedding, table.layout) for table in host.tables]
    pairs = pair_up(tables, wanted)
    differences = _differences(tables, wanted, pairs, spare_is_fine=True)
    placed: dict[Table, EditedTable] = {}
    for i, j in pairs.items():
        theirs = host.tables[j]
        dtypes = {slot: tensor.dtype for slot, tensor in theirs.tensors.items()}
        if edits.dtype in BITS:
            dtypes[PARAMETERS] = "float32"
        elif edits.dtype and host.loose_tables and not theirs.layout.topology:
            dtypes[PARAMETERS] = edits.dtype
        kept = {s: c for s, c in tables[i].contents.items() if s in dtypes or not drops_slots}
        ours = replace(tables[i], contents=kept)
        differences += _content_differences(ours, theirs, dtypes)
        carried = [slot for slot, contents in kept.items() if contents.source]
        ours = with_contents(ours, theirs.slots, carried, edits, rules)
        contents = {s: replace(ours.contents[s], dtype=dtype) for s, dtype in dtypes.items()}
        placed[theirs] = replace(ours, embedding=theirs.embedding, contents=contents)
    _refuse_differences(differences, host.path)
    return placed


def _content_differences(ours: EditedTable, theirs: Table, dtypes: Mapping[str, str]) -> list[str]:
    found = []
    spare = [slot for slot in ours.slots if slot not in theirs.slots]
    mine, target = optimizers.identify(ours.slots), optimizers.identify(theirs.slots)
    misread = (
        target and ours.slots and set(ours.slots) != optimizers.shared_slots(ours.slots, target)
    )
    if spare or misread:
        flag = f"--optimizer {target}" if target and theirs.slots else "--drop-slots"
        found.append(
            f"table {ours.name!r} has the slots of {mine or listing(ours.slots)}, and theirs has "
            f"{listing(theirs.slots) or 'none'}: {flag}"
        )
    for slot in ours.contents.keys() & theirs.tensors.keys():
        dtype, wanted = ours.contents[slot].dtype, dtypes[slot]
        if dtype != wanted and not (wanted == "float32" and dtype.endswith("16")):
            flag = f"--dtype {wanted}" if slot == PARAMETERS else "--drop-slots"
            found.append(f"{slot} of table {ours.name!r} are {dtype}, not {wanted}: {flag}")
    return found


def _differences(
    tables: Sequence[EditedTable],
    wanted: Sequence[_Wanted],
    pairs: Mapping[int, int],
    spare_is_fine: bool,
) -> list[str]:
    found = []
    taken = set(pairs.values())
    spare = {w.name: w.layout.shape for j, w in enumerate(wanted) if j not in taken}
    names, owners = Names(tables), dict[str, list[str]]()
    for theirs in wanted:
        owners.setdefault(theirs.name, []).append(theirs.embedding)
    for i, table in enumerate(tables):
        label = names.label(table)
        old = label.removesuffix(table.name) + table.source.name if table.source else label
        if i not in pairs and len(homes := owners.get(table.name, [])) > 1:
            flag = "--key PATH" if spare_is_fine else "--key PATH or --embedding PATH"
            found.append(f"table {label!r} could belong to any of {listing(homes)}: {flag}")
            continue
        if i not in pairs:
            alike = [name for name, shape in spare.items() if shape[1] == table.shape[1]]
            alike = [name for name in alike if spare[name] == table.shape] or alike
            nearest = difflib.get_close_matches(table.name, alike[:100], n=1, cutoff=0)
            rename = "".join(f", or --rename {shlex.quote(f'{old}={new}')}" for new in nearest)
            found.append(f"table {label!r} is not there: --drop {shlex.quote(old)}{rename}")
            continue
        rows, width = wanted[pairs[i]].layout.shape
        if width > table.shape[1]:
            found.append(
                f"table {label!r} is {table.shape[1]} wide, not {width}: "
                f"--widen {shlex.quote(old)}={width}"
            )
        if width < table.shape[1]:
            found.append(
                f"table {label!r} is {table.shape[1]} wide, not {width}; only starting afresh "
                f"changes that: --drop {shlex.quote(old)} --add {shlex.quote(label)}={rows}x{width}"
            )
        elif rows != table.shape[0]:
            found.append(
                f"table {label!r} has {table.shape[0]:,} rows, not {rows:,}: "
                f"--resize {shlex.quote(old)}={rows}"
            )
    for name, (rows, width) in () if spare_is_fine else spare.items():
        found.append(f"table {name!r} is only there: --add {shlex.quote(name)}={rows}x{width}")
    return found


def _refuse_differences(differences: Sequence[str], origin: str) -> None:
    if differences:
        lines = "".join(f"\n  {difference}" for difference in differences)
        raise RefusedError(f"The tables differ from those of {origin}:{lines}")


def make_stacks(placed: Iterable[Placed]) -> list[Stack]:
    by_embedding: dict[str, list[Placed]] = {}
    for table, layout in placed:
        by_embedding.setdefault(table.embedding, []).append((table, layout))
    stacks = []
    for embedding, members in by_embedding.items():
        layouts = [layout for _, layout in members]
        if fault := find_fault(layouts):
            raise RefusedError(
                f"The target's layouts do not hold together: {fault}. "
                "If two stacks would get one name, --rename one of their tables."
            )
        tables = {layout.name: table for table, layout in members}
        for _, group in sorted(by_stack(layouts).items()):
            stacks.append(Stack(embedding, [(tables[layout.name], layout) for layout in group]))
            _require_alike(stacks[-1])
    size = sum(matrix.nbytes for stack in stacks for matrix in stack.matrices)
    limits.require(size, limits.RESULT_BYTES, "Bytes of tables in the result")
    return stacks


def _require_alike(stack: Stack) -> None:
    first = stack.first
    for table, _ in stack.members[1:]:
        kinds = [{slot: c.dtype for slot, c in t.contents.items()} for t in (first, table)]
        if kinds[0] != kinds[1]:
            raise RefusedError(
                f"Tables {first.name!r} and {table.name!r} cannot share stack {stack.name!r}: "
                f"one holds {kinds[0]} and the other {kinds[1]}. --optimizer gives them the same "
                "slots."
            )
