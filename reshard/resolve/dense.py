"""`--with-dense`: pairs the source's other tensors with those of the checkpoint of `--into`.

Weights pair by their layer's path and their role and, within one framework, by their own path.
Optimizer state pairs when its weights do. Nothing pairs by its position or its shape alone.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from reshard.errors import RefusedError, listing
from reshard.formats import dense as formats
from reshard.layout.optimizers import PARAMETERS
from reshard.model import dense
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.dense import Description, State, Weight
from reshard.model.followers import Follower, Role
from reshard.model.target import EditedTable
from reshard.model.tensor import FLOAT_DTYPES, Tensor
from reshard.remarks import Listed, Remarks
from reshard.remarks import dense as kinds
from reshard.resolve.counters import Counters
from reshard.resolve.dense_layers import Layers, draft_flags
from reshard.resolve.dense_moves import DenseMove, read_number, transposed
from reshard.resolve.request import Request

_COMMON_STATE = (dense.FIRST_MOMENT, dense.SECOND_MOMENT, dense.SUM_OF_SQUARES, dense.MOMENTUM)
_MATRICES = (dense.KERNEL, dense.EMBEDDING)
_TF_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


@dataclass(frozen=True)
class Brought:
    """What comes into the host beside the tables."""

    moves: Sequence[DenseMove] = ()
    followers: Mapping[Table, Mapping[str, Follower]] = field(default_factory=dict)
    """The dense tensors that `--follow` moves with a table, by the host's table and keys."""
    pairs: Mapping[str, str] = field(default_factory=dict)
    """The source's key for each of the host's."""
    counters: frozenset[str] = frozenset()
    """The keys of the source's counters that were read into the host's."""
    step: int | None = None
    """The source's step, if the whole job comes."""


def bring(
    source: Checkpoint,
    host: Checkpoint,
    tables: Sequence[EditedTable],
    request: Request,
    serves: bool,
    remarks: Remarks,
) -> Brought:
    """Returns the dense tensors that `--with-dense` asks for, and the counters of the `tables`."""
    if not (request.with_dense or any(table.slots for table in tables)):
        return Brought()
    source, host = formats.with_numbers(source), formats.with_numbers(host)
    ours, theirs = formats.describe(source), formats.describe(host)
    counters = Counters(source, ours, host, theirs, remarks)
    counters.follow_tables(tables, request.with_dense)
    if not request.with_dense:
        return Brought(counters.moves, counters=frozenset(counters.used))
    matcher = _Matcher(source, ours, host, theirs, tables)
    matcher.pair(request.dense)
    trains_on = not (serves or request.edits.drop_slots)
    if trains_on and not request.edits.optimizer:
        matcher.pair_state_of(tables)
    matcher.report(remarks, trains_on)
    if trains_on:
        counters.warn(theirs.schedules, "only the job can step a PyTorch scheduler")
    unset = [key for key in theirs.counters if key in matcher.unfilled]
    if matcher.fills_no_state:
        counters.warn(unset, "none of its optimizer's state comes from the source")
    elif ours.counters or theirs.state:
        counters.follow_job(unset)
    moves = [*matcher.moves, *counters.moves]
    step = counters.job_steps if source.step is None else source.step
    return Brought(moves, matcher.followers, matcher.pairs, frozenset(counters.used), step)


class _Matcher:
    """Fills the host's tensors one by one. `ours` describes the source, and `theirs` the host."""

    def __init__(
        self,
        source: Checkpoint,
        ours: Description,
        host: Checkpoint,
        theirs: Description,
        tables: Sequence[EditedTable],
    ) -> None:
        self._source, self._ours, self._host, self._theirs = source, ours, host, theirs
        self._is_one_framework = ours.framework == theirs.framework
        self._tables = [(t.source, t.replaces) for t in tables if t.source and t.replaces]
        self._leaders = {
            follower.tensor.key: (table, follower)
            for table in tables
            for follower in (table.source.followers if table.source else ())
            if follower.role is Role.WEIGHTS
        }
        self._spare = {**source.others, **{k: f.tensor for k, (_, f) in self._leaders.items()}}
        followers = (follower for _, table in self._tables for follower in table.followers)
        self._hosts = {
            **host.others,
            **{f.tensor.key: f.tensor for f in followers if f.role is Role.WEIGHTS},
        }
        apart = {*theirs.table_counters.values(), *theirs.schedules}
        self.unfilled = {key: t for key, t in self._hosts.items() if key not in apart}
        self.pairs: dict[str, str] = {}
        self.moves: list[DenseMove] = []
        self.followers: dict[Table, dict[str, Follower]] = {}
        self._transposed: list[str] = []
        self._by_order: dict[str, list[str]] = {}
        self._by_number: list[str] = []

    @property
    def fills_no_state(self) -> bool:
        """Whether the host's optimizer has state for the dense weights, and keeps all of it."""
        keys = {state.key for state in self._theirs.state}.difference(self._theirs.counters)
        return self.pairs.keys().isdisjoint(keys) and not keys.isdisjoint(self.unfilled)

    def pair(self, flags: Mapping[str, str]) -> None:
        layers = Layers(self._spare_weights(), self._unfilled_weights(), flags)
        same = formats.same_paths(self._host, self._source, self._tables)
        same = {k: old for k, old in same.items() if self._is_one_framework and old in self._spare}
        free = {key: old for key, old in same.items() if old not in layers.renamed}
        later = {state.key for state in self._theirs.state}
        numbered = {weight.key for weight in self._theirs.weights if weight.is_numbered}
        self._pair_weights(layers.pairs(flagged=True))
        self._pair_keys((k, old) for k, old in free.items() if k not in later and k not in numbered)
        self._pair_weights(layers.pairs(flagged=False))
        self._pair_keys((key, old) for key, old in free.items() if key in numbered)
        self._pair_state(same)

    def _spare_weights(self) -> list[Weight]:
        return [weight for weight in self._ours.weights if weight.key in self._spare]

    def _unfilled_weights(self) -> list[Weight]:
        return [weight for weight in self._theirs.weights if weight.key in self.unfilled]

    def _pair_keys(self, pairs: Iterable[tuple[str, str]]) -> None:
        for key, old in pairs:
            self._fill(key, old)

    def _pair_weights(self, pairs: Iterable[tuple[Weight, Weight]]) -> None:
        for ours, theirs in pairs:
            if self._can_cross(ours, theirs):
                self._fill(theirs.key, ours.key, _lie_differently(ours, theirs))

    def _can_cross(self, ours: Weight, theirs: Weight) -> bool:
        """Tells whether the roles agree, and show how the cells of the two weights correspond."""
        roles, rank = {ours.role, theirs.role}, len(self._hosts[theirs.key].shape)
        if self._is_one_framework:
            return len(roles) == 1
        if len(roles) > 1:
            roles.discard(dense.WEIGHT)
        return len(roles) == 1 and (rank == 2 if roles.issubset(_MATRICES) else rank < 2)

    def _pair_state(self, same: Mapping[str, str]) -> None:
        ours = {state.key: state for state in self._ours.state if state.key in self._spare}
        by_owner: dict[tuple[str | None, str], list[State]] = {}
        for state in ours.values():
            by_owner.setdefault((state.owner, state.name), []).append(state)
        # A position in an optimizer's list means the same only if no weight has changed places.
        in_place = all(same.get(key) == old for key, old in self.pairs.items())
        in_order = self._list_weights_alike()
        for theirs in self._theirs.state:
            owner, twin = self.pairs.get(theirs.owner or ""), ours.get(same.get(theirs.key, ""))
            found = by_owner.get((owner, theirs.name), []) if owner else []
            if twin in found and twin:
                found = [twin]
            if len(found) == 1 and (self._is_one_framework or theirs.name in _COMMON_STATE):
                self._fill_state(theirs, found[0])
            elif theirs.key in same and in_place and not (twin and self._differ(twin, theirs)):
                unlisted = [each.by_order and not each.owner for each in (twin or theirs, theirs)]
                if not any(unlisted):
                    self._fill(theirs.key, same[theirs.key])
                elif all(unlisted) and in_order and self._fill(theirs.key, same[theirs.key]):
                    self._by_number.append(theirs.key)

    def pair_state_of(self, tables: Iterable[EditedTable]) -> None:
        """Pairs the state that follows a plain table without being a slot, as momentum does."""
        ours, theirs = (
            {s.key: s.name for s in side.state if s.name in _COMMON_STATE and not s.rate}
            for side in (self._ours, self._theirs)
        )
        for table in tables:
            if not (table.source and table.replaces):
                continue
            for old, new in itertools.product(table.source.followers, table.replaces.followers):
                name = ours.get(old.tensor.key)
                is_same = name and name == theirs.get(new.tensor.key) and old.role is new.role
                if is_same and table.shape_of(old) == new.tensor.shape:
                    self.followers.setdefault(table.replaces, {})[new.tensor.key] = old

    def _list_weights_alike(self) -> bool:
        """Tells whether the weights that have paired come in the same order in both models."""
        theirs = [self.pairs[w.key] for w in self._theirs.weights if w.key in self.pairs]
        paired = set(theirs)
        return [weight.key for weight in self._ours.weights if weight.key in paired] == theirs

    def _differ(self, ours: State, theirs: State) -> bool:
        """Tells whether the files show that two pieces of state at one path are not the same."""
        if ours.owner and theirs.owner in self._hosts:
            return self.pairs.get(theirs.owner or "") != ours.owner or ours.name != theirs.name
        return ours.name != theirs.name and bool(ours.owner) == bool(theirs.owner)

    def _fill_state(self, theirs: State, ours: State) -> None:
        scale = 1.0
        if ours.rate and not theirs.rate:
            rate = read_number(self._source.others[ours.rate])
            scale = -1 / rate if rate else 0.0
        elif theirs.rate and not ours.rate:
            scale = -read_number(self._host.others[theirs.rate])
        if scale and self._fill(theirs.key, ours.key, theirs.owner in self._transposed, scale):
            for checkpoint, state in (self._source, ours), (self._host, theirs):
                if state.by_order:
                    self._by_order.setdefault(checkpoint.path, []).append(state.key)

    def _fill(self, key: str, old: str, transpose: bool = False, scale: float = 1.0) -> bool:
        """Gives the host's tensor the cells of the source's `old`, if both are free and fit."""
        if key not in self.unfilled or old not in self._spare:
            return False
        if not self._fits(key, old, transpose):
            self._refuse_changed_model(key, old)
            return False
        tensor = formats.with_stored_bytes(self._source, self._spare.pop(old))
        tensor, dtype = transposed(tensor) if transpose else tensor, self.unfilled.pop(key).dtype
        self.pairs[key] = old
        self._transposed += [key] if transpose else []
        if old not in self._leaders:
            self.moves.append(DenseMove(key, tensor, dtype, scale))
            return True
        table, follower = self._leaders[old]
        assert table.replaces
        axis = 1 - (follower.axis or 0) if transpose else follower.axis
        moved = replace(follower, tensor=tensor, axis=axis)
        self.followers.setdefault(table.replaces, {})[key] = moved
        return True

    def _fits(self, key: str, old: str, transpose: bool) -> bool:
        ours, theirs = self._spare[old], self.unfilled[key]
        shape, can_cast = ours.shape, {ours.dtype, theirs.dtype}.issubset(FLOAT_DTYPES)
        if old in self._leaders:
            table, follower = self._leaders[old]
            shape, can_cast = table.shape_of(follower), False
        if self._is_within_tensorflow:
            # A variable has one shape for good, but a lookup table takes any number of entries.
            is_variable = key.endswith(_TF_VALUE) or "/.ATTRIBUTES/" not in key
            can_copy = ours.itemsize or len(ours.chunks) < 2
            is_alike = ours.dtype == theirs.dtype and (shape == theirs.shape or not is_variable)
            return bool(can_copy) and is_alike
        same_shape = (shape[::-1] if transpose else shape) == theirs.shape
        return bool(ours.itemsize) and same_shape and (can_cast or ours.dtype == theirs.dtype)

    @property
    def _is_within_tensorflow(self) -> bool:
        return self._source.format == self._host.format == "tf"

    def _refuse_changed_model(self, key: str, old: str) -> None:
        """Raises where TensorFlow's own restore would."""
        ours, theirs = self._spare[old], self.unfilled[key]
        if self._is_within_tensorflow and ours.itemsize | theirs.itemsize:
            raise RefusedError(
                f"--with-dense: {_labels(self._theirs, [key])[0]!r} is {_kind(theirs)} in "
                f"{self._host.path}, and {_kind(ours)} in the source. The model has changed, so "
                "export it again with TensorFlow.",
                code="model-changed",
            )

    def report(self, remarks: Remarks, wants_state: bool) -> None:
        ours, theirs, path = self._ours, self._theirs, self._host.path
        left = [key for key in self.unfilled if key not in theirs.counters]
        settings = [key for key in left if self._is_setting(key)]
        of_optimizer = {state.key for state in theirs.state}
        state = [key for key in left if key in of_optimizer]
        if weights := [
            key for key in left if key not in of_optimizer and not self._is_setting(key)
        ]:
            self._report_unfilled(weights, remarks)
        self._warn_of_two_models(remarks)
        remarks.add(kinds.TAKEN(count=len(self.pairs), path=self._source.path))
        with_state = {self.pairs.get(each.owner or "") for each in theirs.state}
        stateless = set(self.pairs.values()) - with_state if wants_state and not state else set()
        for kind, keys in (
            (kinds.TRANSPOSED, self._transposed),
            (kinds.CAST, [move.key for move in self.moves if move.dtype != move.source.dtype]),
            (kinds.RESCALED, [move.key for move in self.moves if move.scale != 1]),
            (kinds.SAME_ORDER, self._by_number),
            (kinds.SETTINGS_KEPT, settings),
            (kinds.STATE_UNFILLED, state),
            (
                kinds.STATE_LEFT_BEHIND,
                [s.key for s in ours.state if s.owner in stateless and s.key in self._spare],
            ),
        ):
            if keys:
                remarks.add(kind(tensors=keys, path=path))
        remarks.extend(
            kinds.ORDER(path=each, tensors=keys) for each, keys in self._by_order.items()
        )
        if ours.defaults != theirs.defaults:
            remarks.add(
                kinds.DEFAULTS_DIFFER(
                    ours=ours.framework,
                    our_defaults=ours.defaults,
                    theirs=theirs.framework,
                    their_defaults=theirs.defaults,
                )
            )

    def _warn_of_two_models(self, remarks: Remarks) -> None:
        """Warns where a table comes from one copy of the model, and dense weights from another."""
        state = {each.key for each in self._theirs.state}
        taken = [old for key, old in self.pairs.items() if key not in state]
        stored = self._source.outside_stacks
        for table in (table for table, _ in self._tables if table.plain):
            own = table.tensors[PARAMETERS]
            for twin in (key for key, tensor in stored.items() if tensor.shape == own.shape):
                here, there = _without_common_ending(own.key, twin)
                theirs = (key for key in taken if key.startswith(there))
                if mixed := [k for k in theirs if here + k.removeprefix(there) in self._spare]:
                    remarks.add(
                        kinds.TWO_MODELS(table=table.name, key=own.key, tensors=mixed, twin=twin)
                    )
                    return

    def _is_setting(self, key: str) -> bool:
        """Tells whether a tensor of the host is none that training could have given the source."""
        tensor = self.unfilled[key]
        if key in self._theirs.settings:
            return True
        if self._is_one_framework:
            return not (tensor.itemsize or self._is_within_tensorflow)
        return tensor.dtype not in FLOAT_DTYPES

    def _report_unfilled(self, keys: Sequence[str], remarks: Remarks) -> None:
        def fits(ours: Weight, theirs: Weight) -> bool:
            transpose = _lie_differently(ours, theirs)
            return self._can_cross(ours, theirs) and self._fits(theirs.key, ours.key, transpose)

        spare = [w for w in self._spare_weights() if self._spare[w.key].dtype in FLOAT_DTYPES]
        wanted = set(keys)
        flags = draft_flags(spare, (w for w in self._theirs.weights if w.key in wanted), fits)
        advice = ""
        if spare:
            names = _labels(self._ours, [weight.key for weight in spare])
            advice += f" Of the source's weights, {listing(names)} went nowhere."
        if flags:
            lines = ["These layers fit by their shapes alone:", *flags, "Check them before use."]
            advice += " " + "\n".join(lines)
        if not self.pairs and (self._is_within_tensorflow or not flags):
            raise RefusedError(
                f"--with-dense: no tensor of {self._source.path} has the path of one in "
                f"{self._host.path}. Leave the flag out to keep the old dense weights.{advice}",
                code="no-dense-match",
            )
        labels = Listed(_labels(self._theirs, keys), most=None)
        remarks.add(kinds.UNFILLED(tensors=keys, names=labels, path=self._host.path, advice=advice))


def _without_common_ending(first: str, second: str) -> tuple[str, str]:
    """Returns `ema.` and `model.` for `ema.emb.weight` and `model.emb.weight`."""
    ours, theirs = (re.split(r"(?<=[./])", key) for key in (first, second))
    while ours and theirs and ours[-1] == theirs[-1]:
        del ours[-1], theirs[-1]
    return "".join(ours), "".join(theirs)


def _lie_differently(ours: Weight, theirs: Weight) -> bool:
    return {ours.role, theirs.role} == {dense.WEIGHT, dense.KERNEL}


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _labels(description: Description, keys: Iterable[str]) -> list[str]:
    """Returns the keys for a message, each with its layer and role if it does not show them."""
    names = {
        weight.key: f" ({weight.layers[0]} {weight.role})".replace("( ", "(")
        for weight in description.weights
        if weight.role not in weight.key
    }
    return [key.removesuffix(_TF_VALUE) + names.get(key, "") for key in keys]
