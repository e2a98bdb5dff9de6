"""Chooses the keys of a table and of its slots in a new checkpoint, or in a rewritten one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

from reshard.conventions import torch_optim
from reshard.conventions.torchrec.names import FUSED_STATE, TABLE_KEY, no_such_optimizer, state_head
from reshard.errors import RefusedError, listing
from reshard.formats.keyed.reading import KeyedCheckpoint, state_keys
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.followers import Follower
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable
from reshard.remarks.torch import KEY_STAYS


@dataclass(frozen=True)
class Style:
    """How a format spells keys, and what it can store."""

    separator: str = "."
    """Between the levels of a nested state dict."""
    model: str = ""
    """The first level, if the format needs one."""
    optimizer: str = ""
    """The first level of TorchRec's optimizer state. Without one, slots lie beside their table."""
    shares_storage: bool = False
    """Whether tied tensors can be stored once."""
    nested: Container[str] | None = None
    """For `torch.save`: the keys in a dict within the saved one, such as {"model": ...}."""


class Naming:
    def __init__(self, request: WriteRequest, style: Style) -> None:
        self._request, self._style = request, style
        self._uses = Counter(stack.name for stack in request.stacks)
        tables = request.base.tables if request.base else ()
        self._state_heads = dict(filter(None, map(state_head, tables)))

    def keys_of(self, table: EditedTable) -> dict[str, str]:
        """Returns the keys of a table by slot, PARAMETERS included."""
        key, old = self._weight_key(table), table.replaces
        if not old or old.layout.topology:
            return {PARAMETERS: key} | self._slot_keys(table, key)
        old_key = old.tensors[PARAMETERS].key
        if old_key == key and old.name != table.name:
            self._request.remarks.add(KEY_STAYS(table=table.name, tensor=key))
        if old_key == key and old.slots == table.slots:
            return {slot: tensor.key for slot, tensor in old.tensors.items()}
        theirs = self._optimizer_keys(table, old, key)
        fresh = self._slot_keys(table, key) if theirs.keys() < set(table.slots) else {}
        return {PARAMETERS: key} | fresh | theirs

    def follower_key(self, table: EditedTable, key: str, follower: Follower) -> str:
        """Returns the key that a follower gets when its table gets `key`."""
        assert table.replaces
        stored, old_key = follower.tensor.key, table.replaces.tensors[PARAMETERS].key
        by_name = follower.role.is_state and torch_optim.is_found_by_name(stored, old_key)
        if key == old_key or not by_name:
            return stored
        entry = self._fused_entry(table, key) if state_head(table.replaces) else None
        if entry is None or stored not in self._request.put:
            raise _key_is_fixed([stored], old_key)
        return entry + torch_optim.name_of(follower.tensor)

    def _optimizer_keys(self, table: EditedTable, old: Table, key: str) -> dict[str, str]:
        """Returns the keys of the slots that torch.optim, or the owner of a `--slot`, will load."""
        if state_head(old):
            return {}
        old_key, state = old.tensors[PARAMETERS].key, state_keys(old)
        keys = {slot: old.tensors[slot].key for slot in sorted(old.external_slots)}
        if key != old_key and any(torch_optim.is_found_by_name(each, old_key) for each in state):
            if kept := [stored for slot, stored in keys.items() if slot in table.slots]:
                raise _key_is_fixed(kept, old_key)
            return {}
        entries = set(map(torch_optim.entry_of, state))
        if len(entries) == 1 and re.search(r"(^|[./])state[./]", entry := entries.pop()):
            keys = {s: entry + torch_optim.STATE_NAMES.get(s, s) for s in table.slots} | keys
        return {slot: keys[slot] for slot in table.slots if slot in keys}

    def _weight_key(self, table: EditedTable) -> str:
        source, template = self._request.source, self._request.key_for(table.name)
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
        """Returns the same place in a nested state dict, as this format spells it."""
        if self._request.base:
            return key
        if self._request.source.format == "torchsnapshot":
            return key.replace("/", ".")
        model = self._style.model
        return self._rooted(self._escaped(key.removeprefix(f"{model}."))) if model else key

    def _slot_keys(self, table: EditedTable, key: str) -> dict[str, str]:
        optimizer = optimizers.identify(table.slots)
        names, entry = FUSED_STATE.get(optimizer or ""), self._fused_entry(table, key)
        if names and entry:
            return {slot: entry + name for slot, name in names.items()}
        if table.slots and self._style.optimizer:
            raise no_such_optimizer(table)
        return {slot: f"{self._slot_prefix(table)}{key}.{slot}" for slot in table.slots}

    def _fused_entry(self, table: EditedTable, key: str) -> str | None:
        """Returns what precedes the name of each state of a fused optimizer, if there is one."""
        style, match = self._style, TABLE_KEY.fullmatch(key)
        if match and match["head"] in self._state_heads:
            parameter = self._state_heads[match["head"]] + key.removeprefix(match["head"])
        elif style.optimizer:
            inner = key.partition("/")[2] if style.model else key.removeprefix("model.")
            parameter = style.separator.join([style.optimizer, "state", inner])
        else:
            return None
        return f"{parameter}{style.separator}{self._escaped(table.name)}."

    def _slot_prefix(self, table: EditedTable) -> str:
        """Returns what keeps a table's slots out of a model's own state dict."""
        base, nested = self._request.base, self._style.nested
        if not isinstance(base, KeyedCheckpoint) or self._is_export:
            return ""
        if nested and any(old.tensors[PARAMETERS].key in nested for old in base.tables):
            return "slots."
        raise RefusedError(
            f"{base.path} is a model's own state dict, which would no longer load with keys for "
            f"the slots of table {table.name!r}. Leave --optimizer out, since a new optimizer "
            "makes its own state, or choose another --format, which takes just the tables.",
            code="no-place-for-slots",
        )

    @cached_property
    def _is_export(self) -> bool:
        """Whether the base is no model's state dict: it has only tables, or slots beside them."""
        base = self._request.base
        assert isinstance(base, KeyedCheckpoint)
        only_tables = not base.others and (bool(base.recorded) or self._style.nested is None)
        return only_tables or any(set(old.slots) - old.external_slots for old in base.tables)


def _key_is_fixed(state: list[str], key: str) -> RefusedError:
    # The optimizer has the old name in its step count and its groups as well.
    return RefusedError(
        f"The optimizer finds {listing(state)} by the name of {key!r}, so that key cannot change. "
        "Leave the optimizer's state behind with --drop-slots."
    )
