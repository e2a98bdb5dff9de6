"""The tables of a live model, and the parts of them that this rank holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from reshard.adapter.torchrec.collisions import LiveCollisions, find_collisions
from reshard.containers.dcp.reading import not_understood
from reshard.conventions.torchrec import marker, sparsecore
from reshard.conventions.torchrec.names import FUSED_STATE
from reshard.errors import RefusedError
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.job import JobTable
from reshard.model.tensor import FLOAT_DTYPES, Array

_SHARDED = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)
_ORDINARY = (*_SHARDED, EmbeddingBagCollection, EmbeddingCollection)
_ROWWISE = "momentum1"
_WRAPPERS = ("_dmp_wrapped_module", "_fsdp_wrapped_module", "_orig_mod", "module")


@dataclass(frozen=True)
class Box:
    """A rank's part of a matrix."""

    row: int
    column: int
    cells: Any


@dataclass
class LiveTable:
    layout: TableLayout
    boxes: Mapping[str, list[Box]]
    """This rank's parts of its stack, for PARAMETERS and each slot."""
    dtype: str
    first_accumulator: float = 0.0
    rowwise: Any = None
    """Row-wise Adagrad's state, which has a value for each row of each column shard."""
    other_state: list[str] = field(default_factory=list)
    """The names of any other state of its fused optimizer that is no slot."""
    collisions: LiveCollisions | None = None

    def local_cells(self) -> list[Any]:
        """Returns every tensor of this rank that a restore fills."""
        state = [] if self.rowwise is None else [cells for _, cells in local_parts(self.rowwise)]
        return [*(box.cells for boxes in self.boxes.values() for box in boxes), *state]

    def job_table(self) -> JobTable:
        slots = {
            slot: self.first_accumulator if slot == ACCUMULATORS else 0.0
            for slot in sorted(set(self.boxes) - {PARAMETERS})
        }
        initializers = {PARAMETERS: _already_initialized}
        rowwise = self.rowwise is not None
        shards = self.collisions.shards if self.collisions else None
        return JobTable(
            self.layout,
            slots,
            initializers,
            self.dtype,
            has_epsilon=True,
            rowwise=rowwise,
            shards=shards,
        )


def _already_initialized(rows: range) -> Array:
    """Stands for the job's initializer, which has already filled the table. It is never run."""
    raise AssertionError(rows)


@dataclass
class LiveCollection:
    path: str
    module: Any
    on_sparsecore: bool
    tables: dict[str, LiveTable] = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)
    """The keys of its tables and slots, in its own state dict and in its fused optimizer's."""
    rowwise_keys: set[str] = field(default_factory=set)
    """The keys of its row-wise Adagrad state."""

    def forget_cached_rows(self) -> None:
        for lookup in self.module._lookups if isinstance(self.module, _SHARDED) else ():
            while isinstance(lookup, DistributedDataParallel):
                lookup = lookup.module
            lookup.purge()


def find_collections(model: Any) -> list[LiveCollection]:
    found = []
    for name, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        path = ".".join(word for word in name.split(".") if word not in _WRAPPERS)
        # Importing the SparseCore classes would need the TPU's libraries.
        if hasattr(module, "stacked_configs") and hasattr(module, "table_weights"):
            found.append(_on_sparsecore(path, module))
        elif isinstance(module, _ORDINARY):
            found.append(_ordinary(path, module))
    if not found:
        raise RefusedError(
            f"This {type(model).__name__} has no EmbeddingBagCollection or EmbeddingCollection of "
            "TorchRec's, on SparseCore or off it."
        )
    by_module = {collection.module: collection for collection in found}
    for module, collisions in find_collisions(model):
        by_module[module].tables[collisions.table].collisions = collisions
    return found


def is_on_host(cells: Any) -> bool:
    return bool(cells.device.type == "cpu")


def local_parts(tensor: Any) -> list[tuple[Sequence[int], Any]]:
    """Returns each part of a tensor that this rank holds, after its offsets in the whole."""
    if isinstance(tensor, ShardedTensor):
        parts = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    elif isinstance(tensor, DTensor):
        local = tensor.detach().to_local()
        if hasattr(local, "local_shards"):
            parts = list(zip(local.local_offsets(), local.local_shards(), strict=True))
        else:
            parts = [(tensor.__create_chunk_list__()[0].offsets, local)]
    else:
        parts = [((0,) * tensor.dim(), tensor)]
    for _, cells in parts:
        if not isinstance(cells, torch.Tensor) or cells.is_meta:
            raise RefusedError(
                "A table's rows are not in a tensor that can be filled: it is on the meta device, "
                "or in a key-value store. Shard or materialize the model before restoring it."
            )
    return [(offsets, cells.detach()) for offsets, cells in parts if cells.numel()]


def _boxes(matrix: Any) -> list[Box]:
    return [Box(row, column, cells) for (row, column), cells in local_parts(matrix)]


def _dtype(name: str, tensor: Any) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in FLOAT_DTYPES:
        raise RefusedError(f"The job's table {name!r} holds {dtype}, and only floats are restored.")
    return dtype


def _on_sparsecore(path: str, module: Any) -> LiveCollection:
    found, unknown = LiveCollection(path, module, on_sparsecore=True), list[str]()
    described = {
        "world_size": module._global_device_count,
        "num_sc_per_device": module._num_sc_per_device,
        "stacked_configs": [config.to_dict() for config in module.stacked_configs],
    }
    stacks = marker.parse(described, unknown).stacks
    if unknown:
        raise RefusedError(not_understood("The collection", unknown))
    naming = sparsecore.Collection("", module._weight_dict_name)
    first = float(module.optimizer_kwargs().get("initial_accumulator_value", 0.0))
    for stack, members in stacks.items():
        tensors = {PARAMETERS: module.table_weights[stack]}
        for slot, (attribute, _) in sparsecore.SLOT_NAMES.items():
            if stack in getattr(module, attribute):
                tensors[slot] = getattr(module, attribute)[stack]
                found.keys.add(".".join(sparsecore.fused_name(stack, slot)))
        found.keys |= {naming.key(stack, slot) for slot in tensors}
        if tuple(tensors[PARAMETERS].shape) != members[0][0].stack_shape:
            raise RefusedError(
                f"Stack {stack!r} is not spread over its {module._global_device_count} devices. "
                "Call init_process_group before building the collection."
            )
        boxes = {slot: _boxes(tensor) for slot, tensor in tensors.items()}
        for layout, _ in members:
            dtype = _dtype(layout.name, tensors[PARAMETERS])
            found.tables[layout.name] = LiveTable(layout, boxes, dtype, first)
    return found


def _ordinary(path: str, module: Any) -> LiveCollection:
    found = LiveCollection(path, module, on_sparsecore=False)
    fused = module.fused_optimizer.state_dict()["state"] if isinstance(module, _SHARDED) else {}
    for key, weight in module.state_dict().items():
        match = sparsecore.STACK_KEY.fullmatch(key)
        if not match or match["path"]:
            continue
        name, shape = match["stack"], tuple(weight.size())
        state = {
            full.removeprefix(f"{name}."): tensor for full, tensor in fused.get(key, {}).items()
        }
        per_row = {part: t for part, t in state.items() if t.size()[:1] != (1,) or shape[0] == 1}
        slots = next((names for names in FUSED_STATE.values() if _has(per_row, names, shape)), {})
        tensors = {PARAMETERS: weight} | {slot: state[part] for slot, part in slots.items()}
        rowwise = per_row[_ROWWISE] if not slots and list(per_row) == [_ROWWISE] else None
        if rowwise is not None:
            found.rowwise_keys.add(f"{key}.{name}.{_ROWWISE}")
        found.keys |= {key, *(f"{key}.{name}.{part}" for part in slots.values())}
        found.tables[name] = LiveTable(
            TableLayout.unsharded(name, (shape[0], shape[1])),
            {slot: _boxes(tensor) for slot, tensor in tensors.items()},
            _dtype(name, weight),
            rowwise=rowwise,
            other_state=[] if slots or rowwise is not None else list(per_row),
        )
    return found


def _has(state: Mapping[str, Any], names: Mapping[str, str], shape: tuple[int, ...]) -> bool:
    """Returns whether the state is just these slots."""
    return set(state) == set(names.values()) and all(t.size() == shape for t in state.values())
