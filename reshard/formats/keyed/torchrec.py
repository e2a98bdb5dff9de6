"""How TorchRec and torch.optim name tables and their optimizer state."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from reshard.errors import DamagedError
from reshard.layout.optimizers import ACCUMULATORS
from reshard.model.tensor import Tensor

TABLE_KEY = re.compile(
    r"(?P<head>(?:.*[./])?)(?P<kind>embedding_bags|embeddings)\.(?P<name>[^./]+)\.weight", re.DOTALL
)
FUSED_STATE = {
    "adagrad": {ACCUMULATORS: "momentum1"},
    "adam": {"momenta": "momentum1", "velocities": "exp_avg_sq"},
}
"""The fused optimizers' name for each slot. Other optimizers have no counterpart."""

_DENSE_STATE = [{ACCUMULATORS: "sum"}, {"momenta": "exp_avg", "velocities": "exp_avg_sq"}]
_STATE_KEY = re.compile(
    r"(?:.*?[./])??state[./](?P<parameter>(?:.*[./])?weight)[./](?:[^./]+\.)?(?P<state>[^./]+)",
    re.DOTALL,
)
_COUNTERS = (".step", "/step", ".iter")
_TABLE_WORDS = 3
_LONGEST_KEY = 1000


def _words(key: str) -> tuple[str, ...]:
    return tuple(re.split(r"[./]", key))


def collected(tensors: Mapping[str, Tensor]) -> dict[str, re.Match[str]]:
    """The keys of the tables of TorchRec's collections."""
    matches = {key: match for key in tensors if (match := TABLE_KEY.fullmatch(key))}
    matrices = {key: match for key, match in matches.items() if len(tensors[key].shape) == 2}
    # BERT's `embeddings` has a LayerNorm beside its tables. A collection has nothing else.
    modules = {match.group("head", "kind") for key, match in matches.items() if key not in matrices}
    return {key: m for key, m in matrices.items() if m.group("head", "kind") not in modules}


def state_owners(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each key of optimizer state, the parameters that it may belong to. Usually one.

    The model and its optimizer put different prefixes before a parameter's name, so the longest
    common ending decides.
    """
    keys = [key for key in tensors if len(key) < _LONGEST_KEY]
    states = {key: match for key in keys if (match := _STATE_KEY.fullmatch(key))}
    by_ending: dict[tuple[str, ...], list[str]] = {}
    for key in keys if states else ():
        words = _words(key)
        for start in range(len(words) if words[-1] == "weight" else 0):
            by_ending.setdefault(words[start:], []).append(key)
    owners = {}
    for key, match in states.items():
        words = _words(match["parameter"])
        endings = (words[start:] for start in range(max(1, len(words) - _TABLE_WORDS + 1)))
        found = next((by_ending[ending] for ending in endings if ending in by_ending), [])
        # A running average of the model has the same names, and no optimizer.
        in_model = [owner for owner in found if _words(owner)[0] == "model"]
        owners[key] = in_model or found
    return owners


def sort_state(
    table: Tensor, stored: Iterable[Tensor], certain: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A table's state as slots, or else as foreign state. Step counters are neither."""
    rows, width = table.shape
    state = [tensor for tensor in stored if tensor.shape and not tensor.key.endswith(_COUNTERS)]
    by_name = {_words(tensor.key)[-1]: tensor for tensor in state}
    for tensor in filter(_is_moment, state):
        if len(tensor.shape) == 2 and tensor.shape not in ((rows, width), (rows, 1)):
            raise DamagedError(
                f"{table.key!r} has shape {table.shape}, but its optimizer state {tensor.key!r} "
                f"has {tensor.shape}: a shard is missing. Use another copy of the checkpoint."
            )
    if certain and len(by_name) == len(state) and all(t.shape == table.shape for t in state):
        for names in (*FUSED_STATE.values(), *_DENSE_STATE):
            if set(names.values()) == set(by_name):
                return {slot: by_name[name] for slot, name in names.items()}, {}
    row_wise = list(by_name) == ["momentum1"] and state[0].shape != table.shape
    kind = "row-wise Adagrad state" if row_wise else "optimizer state"
    return {}, {f"{kind} {tensor.key!r}": tensor for tensor in state}


def _is_moment(tensor: Tensor) -> bool:
    return tensor.key.endswith(("momentum1", "momentum2", "exp_avg", "exp_avg_sq", "sum"))
