"""Reads a distributed checkpoint: its SparseCore collections, its plain tables and the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reshard.containers.dcp.reading import KIND, Metadata, not_understood, read_all
from reshard.containers.parsing import parsing
from reshard.conventions.torchrec import marker as markers
from reshard.conventions.torchrec import sparsecore
from reshard.conventions.torchrec.marker import Lookup, Marker
from reshard.conventions.torchrec.sparsecore import Collection, Layouts, stored_stacks
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.describer import Describer
from reshard.formats.keyed import record
from reshard.formats.keyed.reading import Contents, KeyedCheckpoint, find_tables, keys_in_tables
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import ReadOptions, Table
from reshard.model.tensor import Tensor
from reshard.remarks import Remark
from reshard.remarks.torch import FUSED_STATE_DIFFERS, RANKS_DIFFER

LAYOUTS = "reshard_layouts"
"""Our note with a layouts file. The marker cannot tell two collections' stacks of one name apart,
and has no checksum."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DcpCheckpoint(KeyedCheckpoint):
    metadata: Metadata
    marker: Marker | None
    collections: Mapping[str, Collection]
    """Those on SparseCore, by path, whether or not their layouts are known."""

    def lookup(self, table: Table) -> Lookup | None:
        layout = table.layout
        members = self.marker.stacks.get(layout.stack, ()) if self.marker else ()
        return next((lookup for member, lookup in members if member.name == layout.name), None)


def read(folder: str, notes: list[Remark], options: ReadOptions) -> DcpCheckpoint:
    metadata, per_rank = read_all(folder)
    tensors = metadata.tensors()
    with parsing(folder, KIND):
        stored = metadata.marker
        marker = None if stored is None else markers.parse(stored, metadata.unknown)
        own_layouts = _own_layouts(metadata, folder)
    collections = sparsecore.find_collections(tensors, marker)
    stacked = {tensor.key: tensor for collection in collections for tensor in collection.tensors}
    _require_plain(options, tensors, stacked, marker)
    describer, tables = Describer(folder, options), list[Table]()
    for collection in collections:
        stacks = stored_stacks(collection, collections, marker, own_layouts, folder)
        tables += _tables(collection, describer.layouts(stacks), folder, notes)
    rest = {key: tensor for key, tensor in tensors.items() if key not in stacked}
    contents = Contents(folder, rest, _notes(metadata, tensors, stacked, folder))
    found = find_tables(contents, options, notes)
    found["tensors"] = tensors
    found["tables"] = sorted([*found["tables"], *tables], key=lambda t: (t.embedding, t.name))
    found["obstacles"] += describer.obstacles
    found["notes"] += describer.notes
    in_tables = keys_in_tables(found)
    bookkeeping = []
    for collection in collections:
        spare = [tensor for tensor in collection.tensors if tensor.key not in in_tables]
        if any(table.embedding == collection.path for table in tables):
            bookkeeping += spare
        else:
            found["others"] |= {tensor.key: tensor for tensor in spare}
    if metadata.unknown:
        found["obstacles"].append(not_understood(folder, metadata.unknown))
    elif doubtful := [key for key in per_rank if key in in_tables]:
        found["obstacles"].append(
            f"The ranks of {folder} hold different values for {listing(doubtful)}, and nothing "
            "says whose rows are which. Save a state dict of ShardedTensors or DTensors."
        )
    elif per_rank:
        found["notes"].append(RANKS_DIFFER(folder=folder, tensors=per_rank))
    if metadata.unknown or not in_tables.isdisjoint(per_rank):
        # With no tables, --embedding cannot get round the obstacle.
        found["tables"], found["claims"], found["others"], bookkeeping = [], [], dict(tensors), []
    return DcpCheckpoint(
        format="dcp",
        files=metadata.files,
        bookkeeping=bookkeeping,
        used_given_layouts=describer.used_given_layouts,
        metadata=metadata,
        marker=marker,
        collections={collection.path: collection for collection in collections},
        **found,
    )


def _tables(
    collection: Collection, layouts: Sequence[TableLayout], folder: str, notes: list[Remark]
) -> Sequence[Table]:
    stale = [
        entry.tensor.key
        for entry in collection.fused
        if entry.tensor.checksums != collection.stacks[entry.stack][entry.slot].checksums
    ]
    if stale:
        notes.append(FUSED_STATE_DIFFERS(tensors=stale))
    settings = {stack: {"learning rate": rate} for stack, rate in collection.rates.items()}
    try:
        return [
            Table(
                collection.path,
                each,
                collection.stacks[each.stack],
                settings=settings.get(each.stack, {}),
            )
            for each in layouts
        ]
    except DamagedError as error:
        raise DamagedError(f"{folder}: {error}") from error


def _own_layouts(metadata: Metadata, folder: str) -> Layouts:
    if LAYOUTS not in metadata.notes:
        return {}
    from reshard.layout.file import parse_layouts

    return parse_layouts(metadata.notes[LAYOUTS].encode(), f"{LAYOUTS} in {folder}")


def _notes(
    metadata: Metadata, tensors: Mapping[str, Tensor], stacked: Mapping[str, Tensor], folder: str
) -> Mapping[str, str]:
    """Returns our notes, less any stack that an earlier release recorded as a plain table."""
    if not stacked:
        return metadata.notes
    entries = record.parse(metadata.notes.get(record.RECORD), tensors, folder)
    plain = (entry for entry in entries if entry.keys[PARAMETERS] not in stacked)
    return metadata.notes | {record.RECORD: record.serialize(plain)}


def _require_plain(
    options: ReadOptions,
    tensors: Mapping[str, Tensor],
    stacked: Mapping[str, Tensor],
    marker: Marker | None,
) -> None:
    """Raises if `--table` names a stack, even one that the job saved under a key of its own."""
    if options.tables_optional:
        return
    fused = {entry.tensor.key for entry in sparsecore.fused_entries(tensors)}
    matches = filter(None, map(sparsecore.STACK_KEY.fullmatch, stacked))
    shapes = {match["stack"]: tensors[match[0]].shape for match in matches}
    members = [each for stack in marker.stacks.values() for each, _ in stack] if marker else []
    shapes |= {layout.stack: layout.stack_shape for layout in members}
    for name, key in options.tables.items():
        if key not in tensors:
            continue
        words = key.split(".")
        named_after = any(shapes.get(word) == tensors[key].shape for word in words) or any(
            layout.name == words[-1] for layout in members
        )
        # With nothing but the planner's topology to go by, any matrix may be a stack.
        suspect = named_after if shapes else marker is not None
        if key in stacked or key in fused or (suspect and not sparsecore.STACK_KEY.fullmatch(key)):
            raise RefusedError(
                f"--table {name}: {key!r} looks like part of a SparseCore collection, whose rows "
                "are not in id order. Leave --table out: such tables are read from the keys that "
                "the collection's state_dict() gives them."
            )
