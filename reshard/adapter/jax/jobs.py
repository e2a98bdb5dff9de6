"""Restores a whole job: its stacks are resharded, and Orbax restores everything else."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
from flax import nnx
from jax_tpu_embedding.sparsecore.lib.flax.nnx import embed
from jax_tpu_embedding.sparsecore.lib.nn.embedding import EmbeddingVariables

from reshard.adapter.jax import dense
from reshard.adapter.jax.tables import Embedding, fill_layer
from reshard.adapter.layers import restore_request
from reshard.containers.orbax.items import Item
from reshard.containers.orbax.stored import Path
from reshard.conventions.jax.optimizer_state import is_optimizer_state
from reshard.conventions.jax.trees import NNX_TAIL
from reshard.errors import RefusedError, listing, suggestion
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.model.report import warn
from reshard.remarks import Remarks
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint
from reshard.restore.restoration import Restored
from reshard.storage import PathLike

Stacks = Mapping[str, Any]


def restore_checkpoint(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    model_key: str = "model",
    optimizer_key: str = "optimizer",
    **edits: Any,
) -> Restored:
    """Restores an NNX model and its optimizer in place, whatever topology saved them.

    Args:
        path: A manager's folder or one step, as jax-tpu-embedding's `save_checkpoint` writes it.
        model_key: The item that holds the model, as `optimizer_key` holds the optimizer.
        **edits: The keywords of `reshard.restore_tables`.
    """
    restore = _Restore(path, edits)
    layers = {
        (*map(str, at), *NNX_TAIL): node
        for at, node in nnx.iter_graph(model)
        if isinstance(node, embed.SparseCoreEmbed)
    }
    if not layers:
        raise RefusedError(f"This {type(model).__name__} has no SparseCoreEmbed layer.")

    def embedding_at(holder: Path, _: Stacks) -> Embedding:
        for at, layer in layers.items():
            if holder[-len(at) :] == at:
                return Embedding.of_layer(layer)
        raise RefusedError(f"The stacks at {'.'.join(holder)} belong to no layer of the model.")

    # The layers' own stacks are left out here, so that each can be let go when it is replaced.
    parts = [(model, restore.item(model_key), nnx.state(model, embed.is_non_embedding_variables))]
    if optimizer is not None:
        parts.append((optimizer, restore.item(optimizer_key), nnx.state(optimizer, nnx.OptState)))
    for _, item, state in parts:
        restore.check(item, state)
    for at, layer in layers.items():
        request = restore.request_for(parts[0][1], at)
        restore.reports.append(fill_layer(layer, restore.source, request))
    for node, item, state in parts:
        nnx.update(node, restore.tree(item, state, embedding_at))
    return restore.finish()


def restore_state(
    path: PathLike,
    state: Any,
    feature_specs: Any,
    *,
    item: str | None = None,
    cores_per_device: int | None = None,
    **edits: Any,
) -> Any:
    """A tree like `state`, such as a Linen job's, with the values of a checkpoint of any topology.

    Args:
        state: Its leaves give shapes and shardings, and may be `jax.ShapeDtypeStruct`s.
        feature_specs: Those of all its stacks, prepared for training.
        item: The item that holds the tree, if the step has several trees.
        cores_per_device: By default, that of the devices' kind of TPU.
        **edits: The keywords of `reshard.restore_tables`.
    """

    def embedding_at(holder: Path, stacks: Stacks) -> Embedding:
        sharding = next(iter(stacks.values())).table.sharding
        found = Embedding.of(feature_specs, sharding, cores_per_device).only(stacks)
        shapes = {name: stack.table.shape for name, stack in stacks.items()}
        if {layout.stack: layout.stack_shape for layout in found.layouts()} != shapes:
            raise RefusedError(f"The feature specs do not give the stacks at {'.'.join(holder)}.")
        return found

    restore = _Restore(path, edits)
    stored = restore.item(item)
    restore.check(stored, state)
    return restore.tree(stored, state, embedding_at)


class _Restore:
    def __init__(self, path: PathLike, edits: Mapping[str, Any]) -> None:
        self._started, self._request = time.monotonic(), restore_request(edits)
        source = read_checkpoint(path, self._request.reading)
        if not isinstance(source, StepCheckpoint):
            raise RefusedError(
                f"{source.path} is in the {source.format} format, and only its tables can be "
                "restored here. Use reshard.restore_tables or reshard.adapter.jax.load_tables."
            )
        source.require_readable()
        self.source = source
        self.reports: list[Restored] = []
        self._warnings: list[str] = []

    def item(self, name: str | None) -> Item:
        items = self.source.items
        if "" in items or (name is None and len(items) == 1):
            return next(iter(items.values()))
        if name is None:
            raise RefusedError(f"Choose a tree of {self.source.path} with item=: {listing(items)}.")
        if name not in items:
            raise RefusedError(
                f"{self.source.path} has no item {name!r}. {suggestion(name, items)}"
            )
        return items[name]

    def check(self, item: Item, state: Any) -> None:
        """Refuses before anything of the job is changed."""
        warnings = dense.check_leaves(self.source, item, _split(state)[0])
        warn(warnings)
        self._warnings += warnings

    def request_for(self, item: Item, holder: Path) -> Request:
        """Where several embeddings have the same tables, each takes those stored at its place."""
        request, tables = self._request, self.source.tables
        if is_optimizer_state((item.name, *holder)):
            zeros = replace(request.edits, init="zeros")
            request = replace(request, edits=zeros, given=request.given | {"--init"})
        if len({table.name for table in tables}) < len(tables):
            for name, home in self.source.homes.items():
                if (home.item, home.path) == (item, holder):
                    return replace(request, embedding=name)
        return request

    def tree(
        self, item: Item, state: Any, embedding_at: Callable[[Path, Stacks], Embedding]
    ) -> Any:
        leaves, holders = _split(state)
        values = dense.restore_leaves(self.source, item, leaves, self._request.running.memory)
        for holder, stacks in holders.items():
            made: dict[str, Any] = {}
            job, request = embedding_at(holder, stacks), self.request_for(item, holder)
            self.reports.append(job.restore(self.source, request, made.__setitem__))
            values |= {(*holder, name): variables for name, variables in made.items()}
        return jax.tree.map_with_path(
            lambda keys, leaf: values.get(dense.path_of(keys), leaf), state, is_leaf=_is_stack
        )

    def finish(self) -> Restored:
        remarks = [at for report in self.reports for at in report.remarks]
        return replace(
            self.reports[0],
            tables=sorted({name for report in self.reports for name in report.tables}),
            seconds=round(time.monotonic() - self._started, 3),
            remarks=list(Remarks([*remarks, *self._warnings])),
        )


def _is_stack(node: Any) -> bool:
    return isinstance(node, EmbeddingVariables)


def _split(state: Any) -> tuple[dict[Path, Any], dict[Path, dict[str, Any]]]:
    """Its other leaves, and its stacks by the mapping that holds them."""
    leaves, holders = {}, dict[Path, dict[str, Any]]()
    for keys, leaf in jax.tree.leaves_with_path(state, is_leaf=_is_stack):
        path = dense.path_of(keys)
        if not _is_stack(leaf):
            leaves[path] = leaf
        # An Optax state that masks the tables out has stacks with no arrays in them.
        elif jax.tree.leaves(leaf):
            holders.setdefault(path[:-1], {})[path[-1]] = leaf
    return leaves, holders
