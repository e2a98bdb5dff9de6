"""Restores all of a Keras model but its tables, as Keras or Orbax itself would."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from keras.src.saving import saving_lib

from reshard.adapter.keras_rs.tables import LayerTables
from reshard.conventions.keras_rs.names import ITERATION
from reshard.engine.reader import Reader, flat
from reshard.errors import RefusedError, listing
from reshard.model.checkpoint import Checkpoint
from reshard.model.followers import Role
from reshard.model.tensor import numpy_dtype
from reshard.remarks.restores import KERAS_SKIPPED, TENSORS_NOT_STORED
from reshard.restore.restoration import Restoration
from reshard.restore.variables import Variable

_OPTIMIZER, _METRICS = "optimizer_variables", "metrics_variables"

Resolved = Mapping[LayerTables, Sequence[Variable]]


class _Store(saving_lib.H5IOStore):  # type: ignore[misc]
    """Serves variables to Keras's loader by byte ranges, so that no table is touched."""

    def __init__(self, restoration: Restoration, reader: Reader) -> None:
        source: Any = restoration.source
        self._restoration = restoration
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
        if key in self._restoration.followers:
            return self._restoration.follower_value(key)
        if key in self._restoration.withheld:
            return self._fresh_state(key)
        dataset, tensor = self._tree.datasets[key], self._tensors[key]
        if not tensor.itemsize:
            return np.asarray(dataset.value)
        cells = np.empty(tensor.shape, numpy_dtype(tensor.dtype))
        if cells.size:
            self._reader.read([(dataset.data.extent, 0, flat(cells.reshape(-1)))])
        return cells

    def _fresh_state(self, key: str) -> Any:
        """Returns the initial value of dropped state. Keras loads an optimizer only as a whole."""
        for variable in self._restoration.variables:
            for table, _ in variable.stack.members:
                for follower in table.source.followers if table.source else ():
                    if follower.tensor.key == key and follower.role is not Role.UNKNOWN_STATE:
                        return np.full(table.shape_of(follower), follower.initial, np.float32)
        raise RefusedError(
            f"the stored optimizer's {key!r} does not fit the job's tables. Restore the model "
            "before you compile it, and its optimizer starts afresh."
        )


@contextlib.contextmanager
def _rehearsal(model: Any) -> Iterator[None]:
    """Lets Keras check each assignment to the model's variables, without making it."""
    optimizer = getattr(model, "optimizer", None)
    variables = [*model.variables, *(optimizer.variables if optimizer else ())]
    for variable in variables:
        vars(variable)["_direct_assign"] = lambda _: None
    try:
        yield
    finally:
        for variable in variables:
            vars(variable).pop("_direct_assign", None)


class Hdf5Weights:
    """The rest of a model in a Keras file. Keras's own loader reads it."""

    def __init__(self, model: Any, layers: Sequence[LayerTables], restoration: Restoration) -> None:
        self._model, self._layers, self._restoration = model, layers, restoration
        self._source = cast(Any, restoration.source)
        if self._source.is_legacy:
            raise RefusedError(
                f"{self._source.path} is a Keras 2 file. Load it with model.load_weights."
            )
        has_optimizer = getattr(model, "optimizer", None) is not None
        self.keys = {
            key
            for key in self._source.stored.tensors
            if has_optimizer or not key.startswith("optimizer/")
        }
        """Those of the tensors that the model may load."""

    def layer_name(self, home: str) -> str | None:
        """Returns the name that the job gave the layer at this path."""
        name: str | None = self._source.stored.tree.layer_name(home)
        return name

    def check(self) -> None:
        """Raises if the file does not fit, and notes what Keras would skip. Changes nothing."""
        with _rehearsal(self._model), Reader() as reader:
            for message in self._run_loader(_Store(self._restoration, reader)):
                self._restoration.remarks.add(KERAS_SKIPPED(message=message))

    def load(self, resolved: Resolved) -> None:
        with Reader() as reader:
            store = _Store(self._restoration, reader)
            self._run_loader(store)
            for each, variables in resolved.items():
                key = self._iteration_key(variables)
                if each.stacks and key in self._source.stored.tensors:
                    each.layer._iterations.assign(store.read(key))

    def _run_loader(self, store: _Store) -> list[str]:
        """Returns Keras's warnings, such as that it skips an optimizer of another kind."""
        ours = {id(inner) for each in self._layers for inner in each.layer._flatten_layers()}
        failures: dict[int, tuple[Any, Exception]] = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            saving_lib._load_state(
                self._model,
                store,
                None,
                "",
                visited_saveables=ours,
                failed_saveables=set(),
                error_msgs=failures,
            )
        if failures:
            owner, error = next(iter(failures.values()))
            raise RefusedError(
                f"{self._source.path} does not fit the model's {owner.name!r}: {error}"
            ) from error
        return [str(warning.message) for warning in caught if warning.category is UserWarning]

    def _iteration_key(self, variables: Sequence[Variable]) -> str:
        """Returns the key of the step count of the stored layer that these stacks come from."""
        stacked = (variable for variable in variables if variable.stack.topology)
        homes = [t.embedding for variable in stacked for _, t in variable.draws if not t.plain]
        home = homes[0] if homes else None
        if home in self._source.layers:
            return str(self._source.layers[home].iteration.key)
        # Unsharding leaves the count of steps under its own name.
        return f"{home}/{ITERATION}"


class OrbaxWeights:
    """The rest of a model in an Orbax step. Orbax's partial restore reads it."""

    def __init__(self, model: Any, layers: Sequence[LayerTables], restoration: Restoration) -> None:
        self._restoration, self._item = restoration, _state_item(restoration.source)
        ours = {id(variable) for each in layers for variable in each.variables}
        self._counters = {id(each.layer._iterations) for each in layers if each.stacks}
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
        arrays = self._item.arrays
        self._stored = {path: each for path, each in variables.items() if path in arrays}
        self._absent = {
            path: each
            for path, each in variables.items()
            if path not in arrays and path[0] != _METRICS
        }
        self.keys = {arrays[path].tensor.key for path in self._stored}
        """Those of the tensors that the model loads."""

    def layer_name(self, home: str) -> str:
        """Returns the name that the job gave the layer at this path."""
        return home.rpartition("/")[2]

    def check(self) -> None:
        """Raises if the step does not fit, and notes what starts afresh. Changes nothing."""
        from reshard.adapter.jax.dense import require_same_shapes

        source = self._restoration.source
        needed = [
            "/".join(path)
            for path, variable in self._absent.items()
            if path[0] != _OPTIMIZER and id(variable) not in self._counters
        ]
        if needed:
            raise RefusedError(f"{source.path} lacks the model's {listing(needed)}.")
        require_same_shapes(self._restoration, self._item, self._stored)
        if fresh := list(map("/".join, self._absent)):
            self._restoration.remarks.add(TENSORS_NOT_STORED(path=source.path, tensors=fresh))

    def load(self, resolved: Resolved) -> None:
        from reshard.adapter.jax.dense import placeholder, restore_leaves

        for path, variable in self._stored.items():
            variable._value = placeholder(self._restoration, self._item, path, variable._value)
        values = {path: variable._value for path, variable in self._stored.items()}
        for path, value in restore_leaves(self._restoration, self._item, values).items():
            self._stored[path].assign(value)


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
