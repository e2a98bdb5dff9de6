"""Finds the tables among a checkpoint's tensors, and claims their optimizer state and copies."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from reshard.conventions import colossal, huggingface, torch_optim
from reshard.conventions.torch_optim import Parameter
from reshard.conventions.torchrec import collisions, quantized
from reshard.conventions.torchrec import names as torchrec
from reshard.errors import RefusedError
from reshard.formats.keyed import record, ties
from reshard.formats.keyed.record import HISTORY, RECORD, Recorded
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Checkpoint, ReadOptions, Table
from reshard.model.followers import Claim, Evidence, Follower, Role, Slot
from reshard.model.quantizers import TorchRec
from reshard.model.tensor import FLOAT_DTYPES, Tensor
from reshard.remarks import Remark
from reshard.remarks.quantizing import WIDTH_ASSUMED
from reshard.remarks.torch import IDS_REMAPPED, NOT_FLOAT, RANKS_REPEAT

_EMBEDDING_KEY = re.compile(
    r"(?<![^./])([^./]{0,80}(?:emb|wte)[^./]{0,80})\.weight$", re.IGNORECASE
)
_KNOWN_SLOTS = sorted({slot for slots in optimizers.SLOTS.values() for slot in slots})


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyedCheckpoint(Checkpoint):
    loose_tables = True

    tensors: Mapping[str, Tensor]
    """Tables and others alike, by key."""
    recorded: Sequence[Recorded]
    kept: frozenset[str]
    """The keys of `--keep`."""

    @property
    def optimizer_is_closed(self) -> bool:
        """torch.optim lists its parameters, while TorchRec's fused state goes by their names."""
        is_fused = self.sharded or any(map(torchrec.state_head, self.tables))
        return not is_fused and any(map(state_keys, self.tables))


class Found(TypedDict):
    """Fields of a KeyedCheckpoint."""

    path: str
    tensors: Mapping[str, Tensor]
    recorded: Sequence[Recorded]
    kept: frozenset[str]
    history: str | None
    tables: list[Table]
    claims: list[Claim]
    others: dict[str, Tensor]
    table_hints: dict[str, str]
    notes: list[Remark]
    obstacles: list[str]


@dataclass(frozen=True)
class Contents:
    """What a container holds."""

    path: str
    tensors: Mapping[str, Tensor]
    notes: Mapping[str, str]
    """Our own notes, by name."""
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """Why a tensor cannot be a table or a slot, by key."""
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    """What optimizers say about their numbered state."""
    config: Mapping[str, Any] | None = None
    """That of the Hugging Face model whose weights these are."""
    four_bit: Collection[str] = ()
    """The keys of the tensors that TorchRec's `UInt4Tensor` wraps."""


def find_tables(contents: Contents, options: ReadOptions, remarks: Sequence[Remark]) -> Found:
    """Finds tables by the libraries' conventions, which our record and then `--table` overrule."""
    tensors, notes = contents.tensors, list(remarks)
    recorded = record.parse(contents.notes.get(RECORD), tensors, contents.path)
    barred = {**contents.unreadable, **torchrec.sparsecore_stacks(tensors)}
    named = options.find_tables(tensors)
    named_keys = {tensor.key for tensor in named.values()}
    if refused := barred.keys() & {*named_keys, *flagged_keys(options)}:
        raise RefusedError(barred[min(refused)])
    cached, obstacles = colossal.find_cached(tensors)
    in_record = {key for entry in recorded for key in entry.keys.values()}
    for key in sorted(barred.keys() - options.keep):
        if key in in_record or key in cached or torchrec.TABLE_KEY.fullmatch(key):
            obstacles.append(barred[key])

    readable = {key: tensor for key, tensor in tensors.items() if key not in barred}
    usable = {e.keys[PARAMETERS]: e for e in recorded if barred.keys().isdisjoint(e.keys.values())}
    unrecorded = {k: t for k, t in readable.items() if k not in in_record and k not in options.keep}
    theirs = _their_quantized(contents, unrecorded, options.widths, named, obstacles)
    notes += [
        WIDTH_ASSUMED(table=table.name, tensor=key, quantizer=table.quantizer, width=table.shape[1])
        for key, table in theirs.items()
        if not table.scales
    ]
    tables = _by_convention(readable, cached, notes, {*in_record, *theirs}) | theirs
    tables = {k: t for k, t in tables.items() if k not in options.keep and k not in in_record}
    tables |= {key: recorded_table(entry, tensors, named_keys) for key, entry in usable.items()}
    add_named(tables, named)

    free = {key: t for key, t in readable.items() if key not in in_record and key not in named_keys}
    copies = _find_ties(
        tables, {*named_keys, *usable}, usable, free, contents.config, flagged_keys(options)
    )
    spoken_for = {*in_record, *tables, *options.keep, *flagged_keys(options)}
    tables = {
        k: _with_slots_beside(t, tensors, spoken_for) for k, t in tables.items() if k in copies
    }
    for key in tables.keys() & cached.keys():
        tables[key] = replace(tables[key], row_index=cached[key].idx_map)
    for key, map_key in torchrec.id_maps(tensors).items():
        if key not in tables:
            continue
        keys = collisions.find(tensors[key], readable)
        if keys and options.keep.isdisjoint(tensor.key for tensor in keys.tensors.values()):
            tables[key] = replace(tables[key], keys=keys)
        else:
            notes.append(IDS_REMAPPED(table=tables[key].name, tensor=map_key))
    taken = {tensor.key for table in tables.values() for tensor in table.all_tensors}
    others = {key: tensor for key, tensor in tensors.items() if key not in taken}
    claims = _claims(contents, tables, copies, usable, others)
    return Found(
        path=contents.path,
        tensors=tensors,
        recorded=recorded,
        kept=options.keep,
        history=contents.notes.get(HISTORY),
        tables=sorted(tables.values(), key=lambda table: (table.embedding, table.name)),
        claims=claims,
        others=others,
        table_hints=_table_hints(others, {claim.part.tensor for claim in claims}),
        notes=notes,
        obstacles=obstacles,
    )


def find_among_ranks(
    contents: Contents,
    saved: Mapping[str, Sequence[Tensor]],
    options: ReadOptions,
    remarks: Sequence[Remark],
) -> tuple[Found, list[Tensor]]:
    """Finds the tables in the first rank's `contents`, where `saved` has each rank's tensors.

    Also returns the other ranks' copies of what the tables hold, which must be equal in every row:
    replicas that trained on other ids may differ in just a few.
    """
    found = find_tables(contents, options, remarks)
    in_tables = keys_in_tables(found).union(flagged_keys(options))
    differing = {
        key: f"Each rank has a different {key!r} of its own, with no offsets to join them by. "
        "Save it as a ShardedTensor."
        for key in sorted(in_tables & saved.keys())
        if not _are_copies(*saved[key])
    }
    if differing:
        contents = replace(contents, unreadable={**contents.unreadable, **differing})
        found = find_tables(contents, options, remarks)
        in_tables = keys_in_tables(found).union(flagged_keys(options))
    spare: list[Tensor] = []
    for key, (first, *rest) in saved.items():
        if key in found["others"] and (key not in in_tables or key in differing):
            found["others"] |= {tensor.key: tensor for tensor in rest}
        elif any(ties.storage_of(tensor) != ties.storage_of(first) for tensor in rest):
            found["notes"].append(RANKS_REPEAT(tensor=key))
            spare += rest
    return found, spare


def _are_copies(first: Tensor, *rest: Tensor) -> bool:
    alike = all((tensor.shape, tensor.dtype) == (first.shape, first.dtype) for tensor in rest)
    return alike and all(ties.same_cells(first, tensor) for tensor in rest)


def keys_in_tables(found: Found) -> set[str]:
    """Returns the keys of the tables, and of all that is claimed for them."""
    own = {tensor.key for table in found["tables"] for tensor in table.all_tensors}
    return own | {claim.part.tensor.key for claim in found["claims"]}


def flagged_keys(options: ReadOptions) -> set[str]:
    """Returns the keys that `--slot` and `--follow` name."""
    return {*options.slots.values(), *(key for _, key, _ in options.follow)}


def state_keys(table: Table) -> list[str]:
    """Returns the keys of the state that an optimizer keeps for a table, outside its own object."""
    followers = [each.tensor.key for each in table.followers if each.role.is_state]
    return [table.tensors[slot].key for slot in sorted(table.external_slots)] + followers


def _table(embedding: str, name: str, tensor: Tensor) -> Table:
    return replace(Table.from_tensor(name, tensor), embedding=embedding, plain=False)


def recorded_table(entry: Recorded, tensors: Mapping[str, Tensor], named: Collection[str]) -> Table:
    """Returns a table of our record, without the slots that `--table` has `named` as tables."""
    held = {s: tensors[key] for s, key in entry.keys.items() if s == PARAMETERS or key not in named}
    key = held[PARAMETERS].key
    external = frozenset(s for s, tensor in held.items() if tensor.key not in (key, f"{key}.{s}"))
    if entry.quantized:
        dtype, width = entry.quantized
        table = Table.quantized(entry.name, width, TorchRec(dtype), [held[PARAMETERS]])
        return replace(table, embedding=entry.embedding, tensors=held, plain=False)
    table = _table(entry.embedding, entry.name, held[PARAMETERS])
    return replace(table, tensors=held, external_slots=external)


def _by_convention(
    tensors: Mapping[str, Tensor],
    cached: Mapping[str, colossal.Cached],
    notes: list[Remark],
    known: Collection[str],
) -> dict[str, Table]:
    """Returns the tables of floats, and warns of any others that are not `known` as tables."""
    tables, collected = {}, torchrec.collected(tensors)
    for key, tensor in tensors.items():
        if match := collected.get(key):
            embedding, name = match["head"][:-1], match["name"]
        elif key in cached:
            name = re.split(r"[./]", cached[key].owner)[-1]
            embedding, name = cached[key].owner.removesuffix(name)[:-1], name or "weight"
        else:
            continue
        if tensor.dtype in FLOAT_DTYPES:
            tables[key] = _table(embedding, name, tensor)
        elif key not in known:
            notes.append(NOT_FLOAT(tensor=key, dtype=tensor.dtype))
    return tables


def _their_quantized(
    contents: Contents,
    tensors: Mapping[str, Tensor],
    widths: Mapping[str, int],
    named: Mapping[str, Tensor],
    obstacles: list[str],
) -> dict[str, Table]:
    """Returns the tables that TorchRec has quantized, of those whose widths are known."""
    matches = torchrec.collected(contents.tensors)
    names = {key: match["name"] for key, match in matches.items()}
    names |= {tensor.key: name for name, tensor in named.items()}
    # A table of floats is the one that is looked for, even if it has a quantized namesake.
    floats = {name for key, name in names.items() if contents.tensors[key].dtype in FLOAT_DTYPES}
    tables = {}
    for key, name in names.items():
        codes, width = tensors.get(key), widths.get(name)
        if not (codes and width and quantized.holds_codes(codes)) or name in floats:
            continue
        if table := quantized.quantized_table(
            name, width, codes, key in contents.four_bit, tensors
        ):
            embedding = matches[key]["head"][:-1] if key in matches else DEFAULT_EMBEDDING
            tables[key] = replace(table, embedding=embedding, plain=False)
        else:
            obstacles.append(
                f"{key!r} in {contents.path} has rows of {codes.shape[1]} bytes, which are not "
                f"TorchRec's quantized rows of {width} values, as table {name!r} would need. Build "
                "that model with this width, and save its state dict with torch.save."
            )
    return tables


def add_named(tables: dict[str, Table], named: Mapping[str, Tensor]) -> None:
    """Adds the tables of `--table` to those that are known by key, or renames them."""
    names: dict[str, str] = {}
    for name, tensor in named.items():
        if names.setdefault(tensor.key, name) != name:
            raise RefusedError(
                f"Tables {names[tensor.key]!r} and {name!r} would both be {tensor.key!r}. Give "
                "each --table its own key, and put {table} in --key."
            )
        known = tables.get(tensor.key) or Table.from_tensor(name, tensor)
        layout = replace(known.layout, name=name, stack=name)
        tables[tensor.key] = replace(known, embedding=DEFAULT_EMBEDDING, layout=layout, plain=True)


def _with_slots_beside(table: Table, tensors: Mapping[str, Tensor], taken: set[str]) -> Table:
    """Adds the slots at KEY.SLOT, where we write them. A framework's new save loses our record."""
    keys = {slot: f"{table.tensors[PARAMETERS].key}.{slot}" for slot in _KNOWN_SLOTS}
    beside = {
        slot: tensors[key] for slot, key in keys.items() if key in tensors and key not in taken
    }
    return replace(table, tensors=beside | dict(table.tensors)) if beside else table


def _find_ties(
    tables: Mapping[str, Table],
    chosen: Collection[str],
    recorded: Mapping[str, Recorded],
    free: Mapping[str, Tensor],
    config: Mapping[str, Any] | None,
    flagged: Collection[str],
) -> dict[str, list[str]]:
    """Returns the keys of the copies of each table that is no copy itself.

    Two tables in one storage stay two, unless `--table` or our record has `chosen` one of them.
    """
    noted = {
        (follower.tensor.key, key)
        for key, entry in recorded.items()
        for follower in entry.followers
        if follower.role is Role.COPY
    }

    def hinted(other: str, key: str) -> bool:
        usual = key in chosen and huggingface.may_be_tied(other, key, config)
        if not (usual or (other, key) in noted):
            return False
        # A flag that gives it rows of its own is not overruled by a mere sample.
        return other not in flagged or ties.same_cells(weights[key], free[other])

    weights = {key: table.tensors[PARAMETERS] for key, table in tables.items()}
    leading = {key for _, key in noted}.union(filter(torchrec.TABLE_KEY.fullmatch, chosen))
    copies = ties.find_copies([t for key, t in weights.items() if key in leading], free, hinted)
    tied = {key for keys in copies.values() for key in keys}
    free = {key: tensor for key, tensor in free.items() if key not in tables and key not in tied}
    rest = [tensor for key, tensor in weights.items() if key not in copies and key not in tied]
    return copies | ties.find_copies(rest, free, hinted)


def _claims(
    contents: Contents,
    tables: Mapping[str, Table],
    copies: Mapping[str, Sequence[str]],
    recorded: Mapping[str, Recorded],
    others: Mapping[str, Tensor],
) -> list[Claim]:
    """Claims each table's copies, its recorded followers and its optimizer's state."""
    tensors, tied_to = contents.tensors, {copy: key for key in copies for copy in copies[key]}
    # An earlier conversion has recorded all the state that it knew. If it changed a table's shape,
    # numbered state that was left as it was could now seem to be another table's.
    state = torch_optim.numbered_state(tensors, copies, contents.parameters)
    state = {key: entry for key, entry in state.items() if key not in recorded}
    doubtful = set()
    for key, names in torch_optim.named_state(tensors).items():
        owners = {tied_to.get(name, name) for name in names}
        doubtful |= owners if len(owners) > 1 else set()
        for owner in owners:
            state.setdefault(owner, []).append(tensors[key])
    claims, averages = [], torch_optim.averages({key: tensors[key] for key in tables}, others)
    for key, table in tables.items():
        known = [Follower(tensors[copy], Role.COPY) for copy in copies[key]]
        known += [Follower(t, Role.AVERAGE) for t in averages.get(key, ()) if t.key not in tied_to]
        known += (
            [f for f in recorded[key].followers if f.role is not Role.COPY]
            if key in recorded
            else []
        )
        claims += [Claim(tensors[key], each) for each in known if each.tensor.key in others]
        taken = {follower.tensor.key for follower in known}
        found = [t for t in state.get(key, ()) if t.key in others and t.key not in taken]
        evidence = Evidence.LIKELY if key in doubtful else Evidence.PROVEN
        claims += [Claim(tensors[key], part, evidence) for part in _parts(table, found, contents)]
    return claims


def _parts(table: Table, state: Sequence[Tensor], contents: Contents) -> Sequence[Slot | Follower]:
    if not state:
        return []
    slot_sets = [*torchrec.FUSED_STATE.values(), torch_optim.slot_names(state)]
    group = contents.parameters.get(torch_optim.entry_of(state[0].key)[:-1], Parameter())
    parts = torch_optim.classify(
        table.tensors[PARAMETERS], state, [] if table.slots else slot_sets, group.initial_sum
    )
    if any(tensor.key in contents.unreadable for tensor in state):
        return [Follower(part.tensor, Role.UNKNOWN_STATE) for part in parts]
    return parts


def _table_hints(others: Mapping[str, Tensor], claimed: Collection[Tensor]) -> dict[str, str]:
    """Returns the matrices whose keys speak of an embedding, each by the name of its module."""
    hints: dict[str, str] = {}
    for key, tensor in others.items():
        match = tensor not in claimed and _EMBEDDING_KEY.search(key)
        if match and len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES:
            hints[key if match[1] in hints else match[1]] = key
    return hints
