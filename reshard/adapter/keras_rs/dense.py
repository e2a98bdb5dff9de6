"""Restores all of a Keras model but its tables, as Keras or Orbax itself would."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras.src.saving import saving_lib

from reshard.adapter.keras_rs.tables import LayerTables
from reshard.conventions.keras_rs.names import ITERATION
from reshard.engine.reader import Reader, flat
from reshard.errors import RefusedError, listing
from reshard.model.checkpoint import Checkpoint
from reshard.model.tensor import numpy_dtype
from reshard.restore.restoration import Restoration

Pairs = Sequence[tuple[LayerTables, Restoration]]
_OPTIMIZER, _METRICS = "optimizer_variables", "metrics_variables"


def stored_layer_names(source: Any) -> dict[str, str | None]:
    """The name that the job gave each embedding. Orbax has that at the end of its path."""
    homes = {table.embedding for table in source.tables}
    if source.format == "keras":
        return {home: source.stored.tree.layer_name(home) for home in homes}
    return {home: home.rpartition("/")[2] for home in homes}


class _Store(saving_lib.H5IOStore):  # type: ignore[misc]
    """What Keras loads variables from, served by byte ranges so that no table is touched."""

    def __init__(self, source: Any, reader: Reader) -> None:
        self._tree, self._tensors, self._reader = source.stored.tree, source.stored.tensors, reader
        self._by_group: dict[str, dict[str, str]] = {}
        for key in self._tensors:
            group, _, name = key.rpartition("/")
            self._by_group.setdefault(group, {})[name] = key
        self._own: Mapping[str, str] = {}

    def __bool__(self) -> bool:
        return True

    def has_path(self, path: str) -> bool:
        return path in self._tree.groups

    def get(self, path: str) -> _Store:
        self._own = self._by_group.get(f"{path}/vars".lstrip("/"), {})
        return self

    def keys(self) -> Any:
        return self._own.keys()

    def __len__(self) -> int:
        return len(self._own)

    def __contains__(self, name: str) -> bool:
        return name in self._own

    def __getitem__(self, name: str) -> Any:
        return self.read(self._own[name])

    def read(self, key: str) -> Any:
        dataset, tensor = self._tree.datasets[key], self._tensors[key]
        if not tensor.itemsize:
            return np.asarray(dataset.value)
        cells = np.empty(tensor.shape, numpy_dtype(tensor.dtype))
        if cells.size:
            self._reader.read([(dataset.data.extent, 0, flat(cells.reshape(-1)))])
        return cells


def restore_from_hdf5(model: Any, source: Any, pairs: Pairs, memory: int) -> list[str]:
    """Gives warnings, such as Keras's when it skips an optimizer of another kind."""
    if source.is_legacy:
        raise RefusedError(f"{source.path} is a Keras 2 file. Load it with model.load_weights.")
    ours = {id(inner) for each, _ in pairs for inner in each.layer._flatten_layers()}
    failures: dict[int, tuple[Any, Exception]] = {}
    with Reader() as reader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        store = _Store(source, reader)
        saving_lib._load_state(
            model,
            store,
            None,
            "",
            visited_saveables=ours,
            failed_saveables=set(),
            error_msgs=failures,
        )
        for owner, error in failures.values():
            raise RefusedError(
                f"{source.path} does not fit the model's {owner.name!r}: {error}"
            ) from error
        for each, restoration in pairs:
            home = _stored_home(restoration)
            # Unsharding leaves the count of steps under its own name.
            key = (
                source.layers[home].iteration.key
                if home in source.layers
                else f"{home}/{ITERATION}"
            )
            if each.stacks and key in source.stored.tensors:
                each.layer._iterations.assign(store.read(key))
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def _stored_home(restoration: Restoration) -> str | None:
    """The stored layer that the job's stacks come from."""
    stacked = (variable for variable in restoration.variables if variable.stack.topology)
    drawn = [table for variable in stacked for _, table in variable.draws if not table.plain]
    return drawn[0].embedding if drawn else None


def restore_from_orbax(model: Any, source: Any, pairs: Pairs, memory: int) -> list[str]:
    from reshard.adapter.jax.dense import restore_leaves

    item = _state_item(source)
    ours = {id(v) for each, _ in pairs for v in (*each.stacks.values(), *each.plain.values())}
    counters = {id(each.layer._iterations) for each, _ in pairs if each.stacks}
    optimizer = getattr(model, "optimizer", None)
    # These are the branches of `Model.get_state_tree`, which fails without an optimizer.
    branches = {
        "trainable_variables": model.trainable_variables,
        "non_trainable_variables": model.non_trainable_variables,
        _OPTIMIZER: optimizer.variables if optimizer else [],
        _METRICS: model.metrics_variables,
    }
    variables = {
        (branch, *variable.path.split("/")): variable
        for branch, group in branches.items()
        for variable in group
        if id(variable) not in ours
    }
    absent = [path for path in variables if path not in item.arrays and path[0] != _METRICS]
    needed = [at for at in absent if at[0] != _OPTIMIZER and id(variables[at]) not in counters]
    if needed:
        raise RefusedError(f"{source.path} lacks the model's {listing(map('/'.join, needed))}.")
    wanted = {path: variable for path, variable in variables.items() if path in item.arrays}
    for path, variable in wanted.items():
        if (stored := item.arrays[path].tensor.shape) != tuple(variable.shape):
            raise RefusedError(
                f"{source.path} does not fit the model: {'/'.join(path)} is stored with shape "
                f"{stored}, and the model's has {tuple(variable.shape)}."
            )
    values = {path: variable.value for path, variable in wanted.items()}
    for path, value in restore_leaves(source, item, values, memory).items():
        wanted[path].assign(value)
    fresh = listing(map("/".join, absent))
    return [f"{source.path} lacks {fresh}, which start afresh."] if absent else []


def _state_item(source: Checkpoint) -> Any:
    for item in getattr(source, "items", {}).values():
        if any(
            path[0] in ("trainable_variables", "non_trainable_variables") for path in item.arrays
        ):
            return item
    raise RefusedError(
        f"{source.path} does not hold a Keras model's state. To restore only the tables, use "
        "reshard.restore_tables(layer, path)."
    )
