"""Joins each container with the conventions that say what its dense tensors are.

A format's modules are imported only for a checkpoint of that format.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from reshard.containers.parsing import parsing
from reshard.conventions import torch_dense
from reshard.conventions.keras import dense as keras
from reshard.conventions.keras_rs.names import ITERATION
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.dense import MEAN, VARIANCE, Description, State, Weight, layer_path
from reshard.model.tensor import Chunk, Tensor

_NOT_LEARNED = ("total", "count", "seed_generator_state")
"""What Keras calls the variables of a metric and of Dropout."""


def describe(checkpoint: Checkpoint) -> Description:
    describers = {"tf": _tensorflow, "orbax": _orbax, "keras": _keras}
    return describers.get(checkpoint.format, _pytorch)(checkpoint)


def _numbers(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Returns the counts of steps that a PyTorch job saved as Python's integers, as tensors."""
    if checkpoint.format not in ("torch", "dcp"):
        return {}
    from reshard.containers.torch.archive import open_archives
    from reshard.containers.torch.numbers import as_tensor
    from reshard.formats.torch_save import TorchCheckpoint

    if isinstance(checkpoint, TorchCheckpoint):
        integers = checkpoint.saved[0].tree.integers().items()
        values = {key: holder[name] for key, (holder, name) in integers}
    else:
        saved = (t for t in checkpoint.others.values() if t.dtype == "bytes")
        extents = {t.key: t.chunks[0].extent for t in saved if torch_dense.counts_steps(t.key)}
        archives = open_archives(list(extents.values()))
        values = {key: archive.load() for key, archive in zip(extents, archives, strict=True)}
    counts = (as_tensor(k, value) for k, value in values.items() if torch_dense.counts_steps(k))
    return {tensor.key: tensor for tensor in counts if tensor}


def with_numbers(checkpoint: Checkpoint, keys: Container[str] | None = None) -> Checkpoint:
    """Returns a view in which PyTorch's integer counts, or those of `keys`, are `others`."""
    found = {key: t for key, t in _numbers(checkpoint).items() if keys is None or key in keys}
    return replace(checkpoint, others={**checkpoint.others, **found}) if found else checkpoint


def same_paths(
    host: Checkpoint, source: Checkpoint, tables: Sequence[tuple[Table, Table]]
) -> dict[str, str]:
    """Returns the source's key for each of the host's that their framework takes for the same.

    `tables` has each table of the source beside the host's that it replaces.
    """
    if host.format == source.format == "tf":
        from reshard.conventions.tensorflow import dense
        from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint

        assert isinstance(host, BundleCheckpoint)
        assert isinstance(source, BundleCheckpoint)
        if host.graph is not None or source.graph is not None:
            return dense.same_paths(dense.Objects(host), dense.Objects(source), tables)
    return {key: key for key in host.outside_stacks}


def with_stored_bytes(checkpoint: Checkpoint, tensor: Tensor) -> Tensor:
    """Gives an empty tensor of TensorFlow's strings the few bytes that are stored even for that."""
    if checkpoint.format != "tf" or tensor.chunks or tensor.itemsize:
        return tensor
    from reshard.containers.bundle.reader import index_key
    from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint

    assert isinstance(checkpoint, BundleCheckpoint)
    extent = checkpoint.bundle.extents[index_key(tensor.key)]
    return replace(tensor, chunks=(Chunk((0,) * len(tensor.shape), tensor.shape, extent),))


def _pytorch(checkpoint: Checkpoint) -> Description:
    from reshard.formats.keyed.reading import KeyedCheckpoint
    from reshard.formats.torch_save import TorchCheckpoint

    if not isinstance(checkpoint, TorchCheckpoint):
        tensors = checkpoint.tensors if isinstance(checkpoint, KeyedCheckpoint) else {}
        return torch_dense.describe(checkpoint, tensors, {}, in_order=False)
    groups = checkpoint.saved[0].tree.lists_named("param_groups").values()
    in_order = all(len(each) == 1 for each in groups)
    names = {entry: each.name for entry, each in checkpoint.parameters.items() if each.name}
    return torch_dense.describe(checkpoint, checkpoint.tensors, names, in_order)


def _tensorflow(checkpoint: Checkpoint) -> Description:
    from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint
    from reshard.conventions.tensorflow.dense import Objects

    assert isinstance(checkpoint, BundleCheckpoint)
    objects, optimizers = Objects(checkpoint), checkpoint.optimizer_state
    tensors, settings = checkpoint.outside_stacks, objects.settings()
    state: list[State] = []
    for key, tensor in tensors.items():
        for kept in optimizers.kept_for(tensor):
            keys = {name: each.key for each, name in kept.names.items()}
            state += keras.named_state(key, kept.kind, keys, objects.rate(kept.path))
    of_optimizers = settings.union(optimizers.in_graph, optimizers.in_lists, (s.key for s in state))
    paths = {
        k: own for k, own in objects.paths().items() if k in tensors and k not in of_optimizers
    }
    metrics = {key for key, own in paths.items() if own[-1][-1] in _NOT_LEARNED}
    return Description(
        framework="TensorFlow",
        defaults=keras.DEFAULTS,
        weights=keras.named_weights({key: own for key, own in paths.items() if key not in metrics}),
        state=state,
        counters=objects.counters(),
        settings=settings | metrics,
    )


def _orbax(checkpoint: Checkpoint) -> Description:
    from reshard.conventions.jax import dense as flax
    from reshard.conventions.keras_rs import orbax_trees
    from reshard.formats.orbax.reader import StepCheckpoint

    assert isinstance(checkpoint, StepCheckpoint)
    places, tensors = checkpoint.stored.places, checkpoint.outside_stacks
    places = {key: place for key, place in places.items() if key in tensors}
    item = next((item for item, path in places.values() if orbax_trees.is_keras(path[:1])), None)
    if item is None:
        # The state of a plain table is found by the path of its weights.
        plain = (table.tensors[PARAMETERS] for table in checkpoint.tables if table.plain)
        tensors |= {tensor.key: tensor for tensor in plain}
        stored = checkpoint.stored.places.items()
        return flax.describe(
            {
                (each.name, *path): tensors[key]
                for key, (each, path) in stored
                if path and key in tensors
            }
        )
    keys = {path: key for key, (each, path) in places.items() if each is item}
    counters = {path[1:-1]: key for path, key in keys.items() if path[-1] == ITERATION}
    rates = {
        path[-2]: key for path, key in keys.items() if path[1:] and path[-1] == "learning_rate"
    }
    weights = {k: [path[1:]] for path, k in keys.items() if orbax_trees.is_keras(path[:1])}
    state: list[State] = []
    for weight, by_optimizer in orbax_trees.find_state(item).items():
        for optimizer, paths in by_optimizer.items() if weight in keys else ():
            own = {name: keys[path] for name, path in paths.items() if path in keys}
            state += keras.named_state(keys[weight], optimizer, own, rates.get(optimizer))
    layers = {table: checkpoint.homes.get(table.embedding) for table in checkpoint.tables}
    return Description(
        framework="Keras",
        defaults=keras.DEFAULTS,
        weights=keras.named_weights({k: w for k, w in weights.items() if w[0][-1] != ITERATION}),
        state=state,
        counters=list(counters.values()),
        table_counters={
            table: counters[home.path[1:]]
            for table, home in layers.items()
            if home and home.path[1:] in counters
        },
        settings={
            *rates.values(),
            *(k for path, k in keys.items() if path[0] == "metrics_variables"),
        },
    )


def _keras(checkpoint: Checkpoint) -> Description:
    from reshard.formats.keras.reader import KerasCheckpoint

    assert isinstance(checkpoint, KerasCheckpoint)
    variables, tree = checkpoint.variables, checkpoint.stored.tree
    with parsing(checkpoint.path, "a whole Keras model"):
        positions = variables.config.positions
    weights: list[Weight] = []
    listed: list[keras.ListedLayer] = []
    metrics: set[str] = set()
    for path, own in variables.layers.items():
        words = path.split("/")
        if any(word.endswith("metrics") for word in words):
            metrics.update(tensor.key for tensor in own)
        elif path not in checkpoint.layers:
            names = [tree.layer_name("/".join(words[: n + 1])) for n in range(len(words))]
            # Keras calls a layer after its attribute or, in a list, after its class.
            in_list = [n > 0 and names[n - 1] is None for n in range(len(words))]
            by_attribute = [
                name if is_item else word
                for word, name, is_item in zip(words, names, in_list, strict=True)
                if name
            ]
            layers = [layer_path(by_attribute), layer_path(filter(None, names))]
            classes = [words[-1], names[-1] or "", *variables.config.classes_of(names[-1] or "")]
            described = keras.numbered_weights(
                own, layers if names[-1] else [".".join(words)], classes
            )
            weights += described
            roles = (weight.role for weight in described)
            trainable = [t for t, r in zip(own, roles, strict=True) if r not in (MEAN, VARIANCE)]
            name = names[-1] or ""
            listed.append(keras.ListedLayer(path, name, trainable, positions.get(name)))
    optimizers = [each for each in variables.optimizers.values() if each.variables]
    if checkpoint.is_legacy:
        keys = filter(variables.is_weight, checkpoint.outside_stacks)
        weights = keras.named_weights({k: [k.removesuffix(":0").split("/")[-2:]] for k in keys})
    counters = {t: f"{t.embedding}/{ITERATION}".lstrip("/") for t in checkpoint.tables}
    return Description(
        framework="Keras",
        defaults=keras.DEFAULTS,
        weights=weights,
        state=[state for each in optimizers for state in keras.numbered_state(each, listed)],
        counters=[*(each.variables[0].key for each in optimizers), *checkpoint.step_counters],
        table_counters={t: key for t, key in counters.items() if key in checkpoint.step_counters},
        settings=metrics.union(
            t.key for each in optimizers for t in each.variables[1:2] if not t.shape
        ),
    )
