"""Chooses the key of each matrix that is written, and what leaves the checkpoint to make room."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reshard.errors import RefusedError, listing
from reshard.formats.keyed import colossal, record
from reshard.formats.keyed.finding import KeyedCheckpoint
from reshard.formats.keyed.record import Recorded
from reshard.formats.keyed.torchrec import FUSED_STATE, TABLE_KEY
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, Matrix, Stack


@dataclass(frozen=True)
class Style:
    """A format's way with keys."""

    separator: str = "."
    """Between the levels of a nested state dict."""
    model: str = ""
    """The first level, if the format needs one."""
    optimizer: str = ""
    """The first level of TorchRec's optimizer state. Without one, slots lie beside their table."""


class Placement:
    def __init__(self, request: WriteRequest, style: Style) -> None:
        base = request.base
        assert base is None or isinstance(base, KeyedCheckpoint)
        self._request, self._style = request, style
        self._homes = {(table.embedding, table.name): table for table in request.replaced}
        self._uses = Counter(stack.name for stack in request.stacks)
        self._state_heads = dict(filter(None, map(_state_head, base.tables if base else ())))
        self.removed = {key for table in request.replaced for key in self._keys_leaving(table)}
        self.keys: dict[Matrix, str] = {}
        self.table_keys: dict[str, str] = {}
        self.reordered: dict[EditedTable, EditedTable] = {}
        recorded = list(base.recorded if base else ())
        if not request.into:
            recorded = [old for old in recorded if old.keys[PARAMETERS] not in self.removed]
        for stack in request.stacks:
            table = stack.members[0][0]
            keys = self._keys_in_host(table) if request.into else self._keys_of(table)
            self.keys |= {matrix: keys[matrix.slot] for matrix in stack.matrices}
            recorded += [] if request.into else [Recorded(table.embedding, table.name, keys)]
        self.record = record.serialize(recorded) if recorded else None
        staying = base.tensors.keys() - self.removed if base else ()
        for key, uses in Counter([*self.keys.values(), *staying]).items():
            if uses > 1:
                raise RefusedError(
                    f"Two tensors would have the key {key!r}. Put {{table}} in --key, or --rename "
                    "a table. To replace a tensor of another checkpoint, use --into."
                )

    def _keys_leaving(self, table: Table) -> list[str]:
        remarks, into = self._request.remarks, self._request.into
        if into and table.foreign_state:
            remarks.warnings.append(
                f"Table {table.name!r} gets new rows, but its {' and '.join(table.foreign_state)} "
                "is kept as the checkpoint of --into has it."
            )
        if table.row_index and not into:
            remarks.changes.append(
                f"Put table {table.name!r} in id order, and dropped {table.row_index.key!r}."
            )
        return [tensor.key for tensor in (table.tensors.values() if into else table.all_tensors)]

    def _keys_in_host(self, table: EditedTable) -> dict[str, str]:
        home = self._homes[table.embedding, table.name]
        if home.plain:
            self.table_keys[table.name] = home.tensors[PARAMETERS].key
        if home.row_index:
            self.reordered[table] = colossal.in_stored_order(table, home.row_index)
        return {slot: tensor.key for slot, tensor in home.tensors.items()}

    def _keys_of(self, table: EditedTable) -> dict[str, str]:
        key, old = self._weight_key(table), table.source
        stays = self._request.base and old and old.tensors[PARAMETERS].key == key
        if stays and old and old.slots == table.slots:
            return {slot: tensor.key for slot, tensor in old.tensors.items()}
        return {PARAMETERS: key} | self._slot_keys(table, key)

    def _weight_key(self, table: EditedTable) -> str:
        source, template = self._request.source, self._request.key
        name = self._escaped(table.name)
        if template is not None:
            if not template or re.search("[{}]", template.replace("{table}", "")):
                raise RefusedError(
                    f"--key {template!r}: give a key in which only {{table}} is in braces, such "
                    "as model.embedding_bags.{table}.weight."
                )
            return self._rooted(template.replace("{table}", name))
        if isinstance(source, KeyedCheckpoint):
            peers = (peer for peer in source.tables if peer.embedding == table.embedding)
            for old in [table.source] if table.source else peers:
                key = self._carried(old.tensors[PARAMETERS].key)
                if (match := TABLE_KEY.fullmatch(key)) and match["name"] == self._escaped(old.name):
                    return f"{match['head']}{match['kind']}.{name}.weight"
                if table.source:
                    return key
        owner = table.embedding.replace("/", ".") if self._uses[table.name] > 1 else ""
        return self._rooted(f"{owner}.embedding_bags.{name}.weight".removeprefix("."))

    def _escaped(self, name: str) -> str:
        return name.replace("%", "%25").replace("/", "%2F") if self._style.model else name

    def _rooted(self, key: str) -> str:
        return f"{self._style.model}/{key}" if self._style.model and "/" not in key else key

    def _carried(self, key: str) -> str:
        """The same place in a nested state dict, as this format spells it."""
        if self._request.base:
            return key
        if self._request.source.format == "torchsnapshot":
            return key.replace("/", ".")
        model = self._style.model
        return self._rooted(self._escaped(key.removeprefix(f"{model}."))) if model else key

    def _slot_keys(self, table: EditedTable, key: str) -> dict[str, str]:
        style, optimizer = self._style, optimizers.identify(table.slots)
        names, match = FUSED_STATE.get(optimizer or ""), TABLE_KEY.fullmatch(key)
        if match and names and match["head"] in self._state_heads:
            parameter = self._state_heads[match["head"]] + key.removeprefix(match["head"])
        elif not (style.optimizer and table.slots):
            return {slot: f"{key}.{slot}" for slot in table.slots}
        elif names:
            inner = key.partition("/")[2] if style.model else key.removeprefix("model.")
            parameter = style.separator.join([style.optimizer, "state", inner])
        else:
            raise RefusedError(
                f"Table {table.name!r} has the slots of {optimizer or listing(table.slots)}, and "
                "TorchRec has no such optimizer. Leave them behind with --drop-slots, or choose "
                "--optimizer adagrad or --optimizer adam."
            )
        owner = f"{parameter}{style.separator}{self._escaped(table.name)}"
        return {slot: f"{owner}.{name}" for slot, name in names.items()}


def _state_head(table: Table) -> tuple[str, str] | None:
    """What precedes `embedding_bags` in a table's key, and in those of its optimizer state."""
    match = TABLE_KEY.fullmatch(table.tensors[PARAMETERS].key)
    for tensor in table.all_tensors if match else ():
        assert match
        head, found, rest = tensor.key.partition(match[0].removeprefix(match["head"]))
        if found and rest[1:].startswith(f"{match['name']}."):
            return match["head"], head
    return None


class KeyedOutput(Output):
    def adopt(self, placement: Placement) -> None:
        """A subclass must call this."""
        self.table_keys, self._reordered = placement.table_keys, placement.reordered
        self.matrix_keys = list(placement.keys.values())

    def as_stored(self, stacks: Sequence[Stack]) -> Sequence[Stack]:
        return [
            replace(stack, members=[(self._reordered.get(t, t), at) for t, at in stack.members])
            for stack in stacks
        ]
