"""The entry points for JAX jobs. We reshard the stacks, and Orbax restores everything else."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx
from jax_tpu_embedding.sparsecore.lib.flax.nnx import embed
from jax_tpu_embedding.sparsecore.lib.nn.embedding import EmbeddingVariables
from typing_extensions import Unpack

from reshard.adapter.jax import dense
from reshard.adapter.jax.stacks import Embedding, make_array, unpack
from reshard.adapter.keywords import NnxKeywords, RestoreKeywords, naming_keywords, restore_request
from reshard.containers.orbax.items import Item
from reshard.containers.orbax.stored import TreePath
from reshard.conventions.jax.optimizer_state import is_optimizer_state
from reshard.conventions.jax.trees import NNX_TAIL
from reshard.errors import RefusedError, listing, suggestion
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.layout.table import TableLayout
from reshard.resolve.request import Request
from reshard.restore.restoration import Restoration, Restored, read_source
from reshard.restore.variables import Variable
from reshard.storage import PathLike

Stacks = Mapping[str, Any]
"""`EmbeddingVariables`, by the name of their stack."""


@naming_keywords(NnxKeywords)
def restore_checkpoint(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    model_key: str = "model",
    optimizer_key: str = "optimizer",
    **keywords: Unpack[NnxKeywords],
) -> Restored:
    """Restores an NNX model and its optimizer in place, whatever topology saved them.

    Args:
        path: A manager's folder or one step, as jax-tpu-embedding's `save_checkpoint` writes it.
        model_key: The item that holds the model, as `optimizer_key` holds the optimizer.

    The other keywords are those of `reshard.restore_tables`.
    """
    if isinstance(optimizer, str):
        raise RefusedError(
            "Here optimizer= is the job's NNX optimizer. The tables get the slots that their specs "
            "ask for, so there is no need to name their optimizer."
        )
    restore = _WholeRestore(path, restore_request(keywords))
    layers = {
        (*map(str, place), *NNX_TAIL): node
        for place, node in nnx.iter_graph(model)
        if isinstance(node, embed.SparseCoreEmbed)
    }
    if not layers:
        raise RefusedError(f"This {type(model).__name__} has no SparseCoreEmbed layer.")

    def embedding_at(holder: TreePath, _: Stacks) -> Embedding:
        for place, layer in layers.items():
            if holder[-len(place) :] == place:
                return _embedding_of(layer)
        raise RefusedError(f"The stacks at {'.'.join(holder)} belong to no layer of the model.")

    model_item = restore.item(model_key)
    # The layers' own stacks are left out here, and are replaced one variable at a time below.
    parts = [(model, model_item, embed.is_non_embedding_variables)]
    if optimizer is not None:
        parts.append((optimizer, restore.item(optimizer_key), nnx.OptState))
    for node, item, chosen in parts:
        restore.add_tree(item, nnx.state(node, chosen), embedding_at)
    for place, layer in layers.items():
        restore.add_stacks(model_item, place, _embedding_of(layer))
    restore.begin()
    for node, item, chosen in parts:
        nnx.update(node, restore.placeholders(item, nnx.state(node, chosen)))
        nnx.update(node, restore.tree(item, nnx.state(node, chosen)))
    for place, layer in layers.items():
        restore.stacks[model_item.name, place].fill(layer)
    return restore.restoration.finish()


@naming_keywords(RestoreKeywords)
def restore_state(
    path: PathLike,
    state: Any,
    feature_specs: Any,
    *,
    item: str | None = None,
    cores_per_device: int | None = None,
    **keywords: Unpack[RestoreKeywords],
) -> Any:
    """Returns a tree like `state`, such as a Linen job's, from a checkpoint of any topology.

    Args:
        state: Its leaves give shapes and shardings. As `jax.ShapeDtypeStruct`s they take no
            device memory beside the result.
        feature_specs: Those of all its stacks, prepared for training.
        item: The item that holds the tree, if the step has several trees.
        cores_per_device: By default, that of the devices' kind of TPU.

    The other keywords are those of `reshard.restore_tables`.
    """

    def embedding_at(holder: TreePath, stacks: Stacks) -> Embedding:
        sharding = next(iter(stacks.values())).table.sharding
        found = Embedding.of(feature_specs, sharding, cores_per_device).only(stacks)
        shapes = {name: stack.table.shape for name, stack in stacks.items()}
        if {layout.stack: layout.stack_shape for layout in found.layouts()} != shapes:
            raise RefusedError(f"The feature specs do not give the stacks at {'.'.join(holder)}.")
        return found

    restore = _WholeRestore(path, restore_request(keywords))
    stored = restore.item(item)
    restore.add_tree(stored, state, embedding_at)
    restore.begin()
    restored = restore.tree(stored, state)
    restore.restoration.finish()
    return restored


@naming_keywords(RestoreKeywords)
def load_tables(
    feature_specs: Any,
    path: PathLike,
    mesh: Any,
    *,
    cores_per_device: int | None = None,
    **keywords: Unpack[RestoreKeywords],
) -> dict[str, Any]:
    """Returns the `EmbeddingVariables` of each stack, from a checkpoint of any format and topology.

    Args:
        feature_specs: Stacked and prepared for training, as for `init_embedding_variables`.
        mesh: The job's `Mesh`, or the `NamedSharding` of its stacks.
        cores_per_device: By default, that of the mesh's kind of TPU.

    The other keywords are those of `reshard.restore_tables`.
    """
    request = restore_request(keywords)
    stacks = _begin_alone(Embedding.of(feature_specs, mesh, cores_per_device), path, request)
    made = stacks.make({})
    stacks.restoration.finish()
    return made


def restore_tables(layer: Any, path: str, request: Request) -> Restored:
    embedding = _embedding_of(layer)
    if not isinstance(layer, nnx.Module):
        raise RefusedError(
            "A Linen layer holds no tables. reshard.adapter.jax.load_tables(layer.feature_specs, "
            "path, layer.mesh) returns them."
        )
    stacks = _begin_alone(embedding, path, request)
    stacks.fill(layer)
    return stacks.restoration.finish()


def layouts_of(layer: Any) -> list[TableLayout]:
    return _embedding_of(layer).layouts()


def _embedding_of(layer: Any) -> Embedding:
    if not hasattr(layer, "embedding_table_partition"):
        raise RefusedError(
            f"This is a {type(layer).__name__}. Give the SparseCoreEmbed layer itself, or pass "
            "feature specs to reshard.adapter.jax.load_tables."
        )
    sharding = jax.sharding.NamedSharding(layer.mesh, layer.embedding_table_partition)
    return Embedding.of(layer.feature_specs, sharding, layer.num_sc_per_device)


@dataclass(frozen=True)
class _ResolvedStacks:
    """The stacks of one embedding, ready to be made."""

    restoration: Restoration
    embedding: Embedding
    variables: Sequence[Variable]

    def make(self, present: Stacks) -> dict[str, Any]:
        """Returns new stacks. A table that is left alone has its rows from `present`, if there."""
        arrays, sharding = unpack(present), self.embedding.sharding
        for variable in self.variables:
            place = variable.stack.name, variable.slot
            old = functools.partial(arrays.get, place)
            arrays[place] = make_array(self.restoration, variable, sharding, old)
        return self.embedding.pack(arrays)

    def fill(self, layer: Any) -> None:
        """Replaces an NNX layer's variables one at a time, so that none is on a device twice."""

        def get(variable: Variable) -> Any:
            return unpack(layer.embedding_table.get_value())[variable.stack.name, variable.slot]

        def put(variable: Variable, array: Any) -> None:
            arrays = unpack(layer.embedding_table.get_value())
            arrays[variable.stack.name, variable.slot] = array
            layer.embedding_table.set_value(self.embedding.pack(arrays))

        sharding = self.embedding.sharding
        for variable in self.variables:
            present, release = functools.partial(get, variable), functools.partial(put, variable)
            put(variable, make_array(self.restoration, variable, sharding, present, release))


def _begin_alone(embedding: Embedding, path: PathLike, request: Request) -> _ResolvedStacks:
    """Begins a restore of just one embedding's tables."""
    restoration = Restoration(read_source(path, request), request)
    variables = restoration.resolve(embedding.job_tables())
    restoration.begin(checks=embedding.sharding.is_fully_addressable)
    return _ResolvedStacks(restoration, embedding, variables)


class _WholeRestore:
    """Restores trees from the items of an Orbax step. Add each, `begin`, and then ask for each."""

    def __init__(self, path: PathLike, request: Request) -> None:
        source = read_source(path, request)
        if not isinstance(source, StepCheckpoint):
            raise RefusedError(
                f"{source.path} is in the {source.format} format, and only its tables can be "
                "restored here. Use reshard.restore_tables or reshard.adapter.jax.load_tables."
            )
        source.require_readable()
        self._source, self.restoration = source, Restoration(source, request)
        self._leaves: list[tuple[Item, dict[TreePath, Any]]] = []
        self._embeddings: list[tuple[Item, TreePath, Embedding]] = []
        self.stacks: dict[tuple[str, TreePath], _ResolvedStacks] = {}
        """By the name of their item and their place in its tree."""

    def item(self, name: str | None) -> Item:
        path, items = self._source.path, self._source.items
        if "" in items or (name is None and len(items) == 1):
            return next(iter(items.values()))
        if name is None:
            raise RefusedError(f"Choose a tree of {path} with item=: {listing(items)}.")
        if name not in items:
            raise RefusedError(f"{path} has no item {name!r}. {suggestion(name, items)}")
        return items[name]

    def add_tree(
        self, item: Item, state: Any, embedding_at: Callable[[TreePath, Stacks], Embedding]
    ) -> None:
        leaves, holders = _split(state)
        self._leaves.append((item, leaves))
        for holder, stacks in holders.items():
            self.add_stacks(item, holder, embedding_at(holder, stacks))

    def add_stacks(self, item: Item, holder: TreePath, embedding: Embedding) -> None:
        self._embeddings.append((item, holder, embedding))

    def begin(self) -> None:
        """Makes every refusal."""
        loads = {key for item, leaves in self._leaves for key in dense.keys_of(item, leaves)}
        for item, holder, embedding in self._embeddings:
            self.stacks[item.name, holder] = self._resolve(item, holder, embedding, loads)
        for item, leaves in self._leaves:
            dense.check_leaves(self.restoration, item, leaves)
        # These are the job's old values, which it must be able to free.
        self._leaves.clear()
        shardings = (embedding.sharding for _, _, embedding in self._embeddings)
        self.restoration.begin(checks=all(each.is_fully_addressable for each in shardings))

    def _resolve(
        self, item: Item, holder: TreePath, embedding: Embedding, loads: Collection[str]
    ) -> _ResolvedStacks:
        job = embedding.job_tables()
        # Where several embeddings have the same tables, each takes those stored at its place.
        homes = {(home.item.name, home.path): name for name, home in self._source.homes.items()}
        home = homes.get((item.name, holder)) if self.restoration.has_namesakes else None
        stored = self.restoration.stored_for(job, home)
        init = "zeros" if is_optimizer_state((item.name, *holder)) else None
        variables = self.restoration.resolve(job, stored, loads, init)
        return _ResolvedStacks(self.restoration, embedding, variables)

    def placeholders(self, item: Item, state: Any) -> Any:
        def placeholder(keys: Any, leaf: Any) -> Any:
            return dense.placeholder(self.restoration, item, dense.path_of(keys), leaf)

        return jax.tree.map_with_path(placeholder, state)

    def tree(self, item: Item, state: Any) -> Any:
        """Returns a tree that was added, with the stored values."""
        leaves, holders = _split(state)
        values = dense.restore_leaves(self.restoration, item, leaves)
        for holder, stacks in holders.items():
            made = self.stacks[item.name, holder].make(stacks)
            values |= {(*holder, name): variables for name, variables in made.items()}
        return jax.tree.map_with_path(
            lambda keys, leaf: values.get(dense.path_of(keys), leaf), state, is_leaf=_is_stack
        )


def _is_stack(node: Any) -> bool:
    return isinstance(node, EmbeddingVariables)


def _split(state: Any) -> tuple[dict[TreePath, Any], dict[TreePath, dict[str, Any]]]:
    """Returns a tree's other leaves, and its stacks by the mapping that holds them."""
    leaves, holders = {}, dict[TreePath, dict[str, Any]]()
    for keys, leaf in jax.tree.leaves_with_path(state, is_leaf=_is_stack):
        path = dense.path_of(keys)
        if not _is_stack(leaf):
            leaves[path] = leaf
        # An Optax state that masks the tables out has stacks with no arrays in them.
        elif jax.tree.leaves(leaf):
            holders.setdefault(path[:-1], {})[path[-1]] = leaf
    return leaves, holders
