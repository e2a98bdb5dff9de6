"""Chooses the keys of a table and of its slots in a new checkpoint, or in a rewritten one."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from reshard.conventions import torch_optim
from reshard.conventions.torchrec.names import FUSED_STATE, TABLE_KEY, state_head
from reshard.errors import RefusedError, listing
from reshard.formats.keyed.finding import KeyedCheckpoint
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable


@dataclass(frozen=True)
class Style:
    """A format's way with keys."""

    separator: str = "."
    """Between the levels of a nested state dict."""
    model: str = ""
    """The first level, if the format needs one."""
    optimizer: str = ""
    """The first level of TorchRec's optimizer state. Without one, slots lie beside their table."""
    shares_storage: bool = False
    """Whether tied tensors can be stored once."""


class Naming:
    def __init__(self, request: WriteRequest, style: Style) -> None:
        self._request, self._style = request, style
        self._uses = Counter(stack.name for stack in request.stacks)
        tables = request.base.tables if request.base else ()
        self._state_heads = dict(filter(None, map(state_head, tables)))

    def keys_of(self, table: EditedTable) -> dict[str, str]:
        """By slot, PARAMETERS included."""
        key, old = self._weight_key(table), table.source
        if not (self._request.base and old) or old.layout.topology:
            return {PARAMETERS: key} | self._slot_keys(table, key)
        old_key = old.tensors[PARAMETERS].key
        if old_key == key and old.name != table.name:
            self._request.remarks.changes.append(
                f"Table {table.name!r} keeps its key, {key!r}. --key gives it another."
            )
        if old_key == key and old.slots == table.slots:
            return {slot: tensor.key for slot, tensor in old.tensors.items()}
        theirs = self._owned_keys(table, old, key)
        fresh = self._slot_keys(table, key) if theirs.keys() < set(table.slots) else {}
        return {PARAMETERS: key} | fresh | theirs

    def _owned_keys(self, table: EditedTable, old: Table, key: str) -> dict[str, str]:
        """The keys of the slots that torch.optim, or an owner that `--slot` knows, will load."""
        old_key, fused = old.tensors[PARAMETERS].key, state_head(old) is not None
        keys = {} if fused else {slot: old.tensors[slot].key for slot in sorted(old.external_slots)}
        if key != old_key and any(_named_after(stored, old_key) for stored in keys.values()):
            # The optimizer has the old name in its step count and its groups as well.
            if kept := [stored for slot, stored in keys.items() if slot in table.slots]:
                raise RefusedError(
                    f"The optimizer finds {listing(kept)} by the name of {old_key!r}, so that key "
                    "cannot change. Leave the optimizer's state behind with --drop-slots."
                )
            return {}
        entries = {re.sub(r"[^./]*$", "", slot_key, count=1) for slot_key in keys.values()}
        if len(entries) == 1 and re.search(r"(^|[./])state[./]", entry := entries.pop()):
            keys = {s: entry + torch_optim.STATE_NAMES.get(s, s) for s in table.slots} | keys
        return {slot: keys[slot] for slot in table.slots if slot in keys}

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
                stack = f"{self._escaped(old.layout.stack)}.weight"
                if old.layout.topology and key.endswith(stack):
                    return f"{key.removesuffix(stack)}{name}.weight"
                match = TABLE_KEY.fullmatch(key)
                if match and match["name"] in map(self._escaped, (old.name, old.layout.stack)):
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


def _named_after(slot_key: str, table_key: str) -> bool:
    """Whether a slot's owner finds it by the table's name, as `get_state_dict` has it do."""
    ending = ".".join(re.split(r"[./]", table_key)[-2:])
    return ending in slot_key.replace("/", ".")
