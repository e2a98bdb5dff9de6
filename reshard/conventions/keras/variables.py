"""Finds embedding layers, and what goes by their ids, among a model's numbered variables."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from reshard.containers.hdf5.tree import Tree, join, layer_of
from reshard.conventions.keras import optimizers
from reshard.conventions.keras.config import ModelConfig
from reshard.conventions.keras.optimizers import Optimizer
from reshard.errors import RefusedError
from reshard.model import quantizers
from reshard.model.checkpoint import Table
from reshard.model.followers import Claim, Evidence, Follower, Role, Slot
from reshard.model.tensor import Array, Tensor

_LEGACY_STATE = "optimizer_weights"
_LEGACY_WEIGHT = re.compile(rf"(?!{_LEGACY_STATE}/).*?([^/]+)/([^/:]+)(?::0)?", re.DOTALL)


class ModelVariables:
    """The variables of one file, sorted into the layers' and the optimizers'."""

    def __init__(
        self,
        tree: Tree,
        tensors: Mapping[str, Tensor],
        lists: Mapping[str, list[Tensor]],
        config: ModelConfig,
    ) -> None:
        """`lists` has the numbered variables of each layer and optimizer, by its path."""
        self._tree, self._tensors, self.config = tree, tensors, config
        self.layers = {path: own for path, own in lists.items() if not _counts_steps(own)}
        self.optimizers = self._legacy_optimizer()
        for path in sorted(lists.keys() - self.layers.keys()):
            optimizer = self._optimizer(tree.layer_name(path) or "", lists[path])
            if optimizer.is_built_in or "optimizer" in f"{path} {optimizer.kind}":
                self.optimizers[path] = optimizer
        self._state_keys = {t.key for each in self.optimizers.values() for t in each.variables}
        self._weights_by_shape: dict[tuple[int, ...], list[Tensor]] = {}
        for tensor in tensors.values():
            if self.is_weight(tensor.key):
                self._weights_by_shape.setdefault(tensor.shape, []).append(tensor)
        self._reversible = set(config.layers_of_class(["ReversibleEmbedding"]))

    def _optimizer(self, name: str, variables: Sequence[Tensor]) -> Optimizer:
        configured = [each for each in self.config.optimizers() if each[1].get("name") == name]
        kind, settings = configured[0] if len(configured) == 1 else (name, None)
        return Optimizer(kind, variables, settings)

    def _legacy_optimizer(self) -> dict[str, Optimizer]:
        """Finds the optimizer of a whole model in the legacy form, where it has its own config."""
        keys = [join(_LEGACY_STATE, key) for key in self._tree.texts(_LEGACY_STATE, "weight_names")]
        configured = ModelConfig(self._tree.attribute("", "training_config")).optimizers()
        if not (keys and configured and self._tensors.keys() >= set(keys)):
            return {}
        kind, settings = configured[0]
        return {_LEGACY_STATE: Optimizer(kind, [self._tensors[key] for key in keys], settings)}

    def is_weight(self, key: str) -> bool:
        """Tells whether a tensor is the model's own, and not an optimizer's."""
        return key not in self._state_keys

    def layer_name(self, key: str) -> str:
        """Returns the name of the layer that owns a tensor, or "" if the file does not store it."""
        if "/vars/" not in f"/{key}":
            return match[1] if (match := _LEGACY_WEIGHT.fullmatch(key)) else ""
        return self._tree.layer_name(layer_of(key)) or ""

    def table_hints(self) -> dict[str, str]:
        """Returns the key of each embedding layer's table, by the layer's name."""
        found = [own[0] for path, own in self.layers.items() if self._is_embedding(path, own)]
        for key, tensor in self._tensors.items():
            if (match := _LEGACY_WEIGHT.fullmatch(key)) and match[2] == "embeddings":
                found.append(tensor)
        names = {t: self.layer_name(t.key) or layer_of(t.key).rpartition("/")[2] for t in found}
        uses = Counter(names.values())
        return {
            name if uses[name] == 1 else tensor.key.removesuffix("/vars/0"): tensor.key
            for tensor, name in names.items()
            if tensor.is_float_matrix or (len(tensor.shape), tensor.dtype) == (2, "int8")
        }

    def table(self, name: str, weights: Tensor) -> Table:
        """Returns the plain table that a tensor holds, with its scales if it is quantized."""
        if weights.dtype != "int8" or len(weights.shape) != 2:
            return Table.from_tensor(name, weights)
        quantizer, own = quantizers.Keras("int8"), self.layers.get(layer_of(weights.key), [])
        # Keras packs two 4-bit codes into an int8, so the config knows better than the shapes.
        is_packed = not self.config.may_have_width(self.layer_name(weights.key), weights.shape[1])
        if own[:1] != [weights] or not quantizer.fits(weights.shape[1], own) or is_packed:
            raise RefusedError(
                f"{weights.key!r} is quantized, but its layer is not an Embedding in int8, with "
                "just the codes and a float32 scale for each row. Put the table into the model "
                "before it is quantized, and let Keras quantize that.",
                code="no-place-for-quantized",
            )
        return Table.quantized(name, weights.shape[1], quantizer, own)

    def _is_embedding(self, path: str, own: Sequence[Tensor]) -> bool:
        name = self.layer_name(own[0].key)
        named_so = "emb" in f"{path.rpartition('/')[2]} {name}".lower()
        is_quantized = own[0].dtype == "int8"
        alone = len(own) == 1 or is_quantized or self._output_matrix(own[0]) is not None
        return alone and (named_so or self.config.is_embedding(name))

    def _output_matrix(self, weights: Tensor) -> Tensor | None:
        """Finds the second matrix of an untied `ReversibleEmbedding`, with a column for each id."""
        path = layer_of(weights.key)
        own = self.layers.get(path, [])
        by_class = path.rpartition("/")[2].startswith("reversible_embedding")
        reversible = by_class or self.layer_name(weights.key) in self._reversible
        untied = len(own) == 2 and own[0] is weights and own[1].shape == weights.shape[::-1]
        return own[1] if reversible and untied else None

    def claims(self, weights: Tensor, first_rows: Callable[[Tensor], Array]) -> list[Claim]:
        """Claims for a plain table what can only go by its ids."""
        parts = self._state(weights, first_rows, slots=True)
        if output := self._output_matrix(weights):
            parts.append(Follower(output, Role.WEIGHTS, axis=1))
            parts += map(_by_columns, self._state(output, first_rows, slots=False))
        # A table that is taken out of its model is of use without any of these.
        return [Claim(weights, replace(part, may_stay_behind=True)) for part in parts]

    def _state(
        self, weights: Tensor, first_rows: Callable[[Tensor], Array], slots: bool
    ) -> list[Slot | Follower]:
        """Finds the optimizers' variables of a weight's shape, if no other weight has it."""
        if self._weights_by_shape.get(weights.shape) != [weights]:
            return []
        found: list[Slot | Follower] = []
        keepers = {p: each for p, each in self.optimizers.items() if weights.shape in each.by_shape}
        for path, optimizer in keepers.items():
            # A wrapper, as for loss scaling, lists the state of the optimizer inside it again.
            inner = next((each for p, each in keepers.items() if p.startswith(f"{path}/")), None)
            own = Optimizer(inner.name, optimizer.variables, inner.settings) if inner else optimizer
            state = optimizers.name_state(weights, own, first_rows)
            claims = optimizers.claims(weights, own, state, slots=slots and not inner)
            found += [claim.part for claim in claims]
            slots = slots and not any(isinstance(part, Slot) for part in found)
        return found

    def stack_claims(self, stacks: Collection[Tensor], matrices: set[Tensor]) -> list[Claim]:
        """Offers the state that has the shape of a stack, such as accumulated gradients.

        `matrices` are all the stacks and their slots. The file does not show which one it is for.
        """
        return [
            Claim(stack, Slot(state, "gradients"), Evidence.LIKELY)
            for optimizer in self.optimizers.values()
            for stack in stacks
            for state in optimizer.by_shape.get(stack.shape, ())
            if matrices.issuperset(self._weights_by_shape[stack.shape])
        ]


def _counts_steps(variables: Sequence[Tensor]) -> bool:
    """Tells whether a list begins with a count of steps, as that of every Keras optimizer does."""
    return variables[0].shape == () and variables[0].dtype.startswith("int")


def _by_columns(part: Slot | Follower) -> Follower:
    """Turns the state of a matrix whose columns go by id into a follower of the table."""
    assert isinstance(part, Follower)
    if len(part.tensor.shape) == 1:
        return Follower(part.tensor, part.role, 0 if part.axis is None else None)
    role = Role.WEIGHTS if part.role is Role.AVERAGE else part.role
    return Follower(part.tensor, role, 1, part.initial)
