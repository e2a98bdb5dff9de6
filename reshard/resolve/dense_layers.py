"""Pairs the weights of two models by their layers' paths, and drafts `--dense` for the rest."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from reshard.errors import RefusedError, suggestion
from reshard.model.dense import EMBEDDING, KERNEL, SCALE, WEIGHT, Weight
from reshard.model.names import expand_stars

_NUMBER = re.compile(r"(^|_)\d+$")


class Layers:
    """The weights of the source, which are `ours`, and of the host, with `--dense` applied."""

    def __init__(
        self, ours: Sequence[Weight], theirs: Sequence[Weight], flags: Mapping[str, str]
    ) -> None:
        self._flags, self._theirs = flags, theirs
        self._original = {weight.key: weight for weight in ours}
        self._new_names = _checked(flags, ours, theirs)
        self._ours = [replace(w, layers=self._renamed(w) or w.layers) for w in ours]
        self.renamed = {
            w.key for w in self._ours if not set(w.layers) <= set(self._original[w.key].layers)
        }
        """The keys of the source's weights that a flag sends to another path."""
        self._series = [_series(self._ours), _series(theirs)]

    def _renamed(self, weight: Weight) -> list[str]:
        found = []
        for layer in weight.layers:
            olds = [old for old in _prefixes(layer) if old in self._new_names]
            found += [self._new_names[old] + layer.removeprefix(old) for old in olds[-1:]]
        return found

    def pairs(self, flagged: bool) -> Iterator[tuple[Weight, Weight]]:
        """Yields the pairs that `--dense` makes, or else those that need no flag."""
        by_place: dict[tuple[str, str], list[Weight]] = {}
        for weight in self._theirs:
            for layer in set(weight.layers):
                by_place.setdefault((layer, _place(weight)), []).append(weight)
        found = {
            (ours.key, theirs.key): (ours, theirs)
            for ours in self._ours
            if bool(self._renamed(self._original[ours.key])) == flagged
            for layer in ours.layers
            for theirs in by_place.get((layer, _place(ours)), ())
            if flagged or not (ours.is_guess or theirs.is_guess)
            if self._is_named_exactly(ours) or self._is_numbered_alike(layer)
        }
        our_uses, their_uses = (Counter(keys[side] for keys in found) for side in (0, 1))
        for ours, theirs in found.values():
            if our_uses[ours.key] == their_uses[theirs.key] == 1:
                yield ours, theirs

    def _is_named_exactly(self, weight: Weight) -> bool:
        return not self._flags.keys().isdisjoint(self._original[weight.key].layers)

    def _is_numbered_alike(self, layer: str) -> bool:
        """Tells whether each number in a path, as in `mlp.2` or `dense_1`, means the same twice.

        It may not if the two models use other numbers, as when only one counts its activations.
        """
        ours, theirs = self._series
        return all(ours[stem] == theirs[stem] for stem in map(_stem, _prefixes(layer)))


def draft_flags(
    ours: Iterable[Weight], theirs: Iterable[Weight], fits: Callable[[Weight, Weight], bool]
) -> list[str]:
    """Returns a flag for each layer of the host that one of the source's would fill."""
    spare, wanted = _by_layer(ours), _by_layer(theirs)
    # An equal name counts for more than the order, unless it is only an equal number.
    same = {layer for layer in spare if _stem(layer)[1] == layer.rpartition(".")[2]}
    flags = []
    for new in sorted(wanted, key=lambda layer: layer not in same):
        for old in sorted(spare, key=lambda layer: layer != new or layer not in same):
            places = spare[old].keys()
            if places == wanted[new].keys() and all(
                fits(spare[old][place], wanted[new][place]) for place in places
            ):
                flags.append(f"--dense {shlex.quote(f'{old}={new}')}")
                del spare[old]
                break
    return flags


def _by_layer(weights: Iterable[Weight]) -> dict[str, dict[str, Weight]]:
    """Groups weights by layer, in natural order. No flag can name a path that two layers share."""
    found: dict[str, dict[str, Weight]] = {}
    unusable = {""}
    for weight in sorted(weights, key=lambda w: re.sub(r"\d+", _padded, w.layers[0])):
        layer = weight.layers[0]
        if found.setdefault(layer, {}).setdefault(_place(weight), weight) is not weight:
            unusable.add(layer)
    return {layer: own for layer, own in found.items() if layer not in unusable}


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(9)


def _place(weight: Weight) -> str:
    """Returns the weight's role, as far as every framework tells roles apart."""
    return WEIGHT if weight.role in (KERNEL, EMBEDDING, SCALE) else weight.role


def _prefixes(layer: str) -> list[str]:
    words = layer.split(".")
    return [".".join(words[: count + 1]) for count in range(len(words))]


def _paths(weights: Iterable[Weight]) -> set[str]:
    """Returns the paths of the layers, and of all that holds them."""
    return {path for weight in weights for layer in weight.layers for path in _prefixes(layer)}


def _stem(path: str) -> tuple[str, str]:
    parent, _, name = path.rpartition(".")
    return parent, _NUMBER.sub("", name)


def _series(weights: Iterable[Weight]) -> dict[tuple[str, str], set[str]]:
    """Groups the paths that differ only in a number at their end."""
    found: dict[tuple[str, str], set[str]] = {}
    for path in _paths(weights):
        found.setdefault(_stem(path), set()).add(path)
    return found


def _checked(
    flags: Mapping[str, str], our_weights: Sequence[Weight], their_weights: Sequence[Weight]
) -> dict[str, str]:
    """Returns the flags with each `*` expanded. Refuses an unknown layer, or one filled twice."""
    ours, theirs = _paths(our_weights), _paths(their_weights)
    layers = {weight.layers[0] for weight in our_weights}
    for old, new in flags.items():
        pairs = expand_stars({old: new}, ours)
        for side, name, names, known in (
            ("the source", old, pairs.keys(), ours),
            ("the checkpoint of --into", new, pairs.values(), theirs),
        ):
            if known.isdisjoint(names):
                raise RefusedError(
                    f"--dense {old}={new}: {side} has no layer {name!r}. "
                    + suggestion(name, sorted(known - {""})),
                    code="unknown-layer",
                )
    expanded, old_names = expand_stars(flags, sorted(ours)), dict[str, str]()
    for old, new in ((old, new) for old, new in expanded.items() if old in layers):
        if old_names.setdefault(new, old) != old:
            raise RefusedError(
                f"--dense sends both {old_names[new]!r} and {old!r} to {new!r}. Keep just one."
            )
    return expanded
