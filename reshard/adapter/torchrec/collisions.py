"""The collision modules of a live model, which give raw ids their rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from reshard.conventions.torchrec.collisions import EDGES, MODULES, STEP
from reshard.model.keys import Shards
from reshard.model.tensor import Array


@dataclass(frozen=True)
class LiveCollisions:
    """This rank's `MCHManagedCollisionModule` for one table."""

    table: str
    module: Any

    @property
    def shards(self) -> Shards:
        buffers = self.module.state_dict()
        edges = tuple(edge for edge in buffers[EDGES].tolist() if edge >= 0)
        return Shards(edges, frozenset(buffers), self.module.input_size())

    @property
    def keys(self) -> set[str]:
        """How the keys of its buffers end, in the model's state dict."""
        return {f"{MODULES}{self.table}.{name}" for name in self.module.state_dict()}

    def fill(self, buffers: Mapping[str, Array]) -> None:
        """Takes this rank's part of the buffers of all ranks."""
        first = self.module._output_global_offset
        for name, cells in self.module.state_dict().items():
            start = 0 if name in (EDGES, STEP) else first
            cells.copy_(torch.tensor(buffers[name][start : start + len(cells)]))


def find_collisions(model: Any) -> Iterator[tuple[Any, LiveCollisions]]:
    """Yields each collision module that we know, after the collection that has its table."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if hasattr(module, "_managed_collision_collection"):
            by_table = module._managed_collision_collection._managed_collision_modules
            for table, each in by_table.items():
                if isinstance(each, MCHManagedCollisionModule):
                    yield module._embedding_module, LiveCollisions(table, each)
