"""How TorchRec names tables, and how optimizer state is found by its parameter's name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from reshard.conventions import torch_optim
from reshard.errors import DamagedError
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.tensor import FLOAT_DTYPES, Tensor

TABLE_KEY = re.compile(
    r"(?P<head>(?:.*[./])?)(?P<kind>embedding_bags|embeddings)\.(?P<name>[^./]+)\.weight", re.DOTALL
)
FUSED_STATE = {
    "adagrad": {ACCUMULATORS: "momentum1"},
    "adam": {"momenta": "momentum1", "velocities": "exp_avg_sq"},
}
"""The fused optimizers' name for each slot. Other optimizers have no counterpart."""

_REMAPPED = re.compile(
    r"(?P<head>.*?)_managed_collision_collection\._managed_collision_modules\.(?P<name>[^./]+)\..*"
    r"|(?P<pruner>.*?)_itep_module\.(?P<pruned>[^./]+)_itp_address_lookup",
    re.DOTALL,
)
_STATE_KEY = re.compile(
    r"(?:.*?[./])??state[./](?P<parameter>(?:.*[./])?weight)[./](?:[^./]+\.)?(?P<state>[^./]+)",
    re.DOTALL,
)
_STACK_SIGNS = ("learning_rates", "accumulators", "momentums", "velocities")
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


def sparsecore_stacks(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Why each of SparseCore's stacks is no plain table."""
    found = {}
    for key in tensors:
        match = TABLE_KEY.fullmatch(key)
        signs = [f"{match['head']}{kind}.{match['name']}" for kind in _STACK_SIGNS] if match else []
        if sign := next((sign for sign in signs if sign in tensors), None):
            found[key] = (
                f"{key!r} is a stack of TorchRec on SparseCore, as {sign!r} shows. Its rows are "
                "dealt over the cores, and this file does not say how. Save the model with "
                "dcp.save and SparseCoreSavePlanner, and convert that folder."
            )
    return found


def id_maps(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each table whose ids are remapped before the lookup, one key of the map.

    Managed collisions and in-training pruning keep such a map in a module beside the collection.
    """
    maps = {
        (match["head"] or match["pruner"] or "", match["name"] or match["pruned"]): key
        for key in tensors
        if ("_managed_collision" in key or "_itep" in key) and (match := _REMAPPED.fullmatch(key))
    }
    return {
        key: map_key
        for key in (tensors if maps else ())
        if (table := TABLE_KEY.fullmatch(key))
        for (head, name), map_key in maps.items()
        if name == table["name"] and key.startswith(head)
    }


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
        # An optimizer of one submodule has short names, which any other module may have too.
        fitting = [owner for owner in found if _may_own(tensors[owner], tensors[key])]
        found = fitting if fitting or len(words) < _TABLE_WORDS else found
        # A running average of the model has the same names, and no optimizer.
        in_model = [owner for owner in found if _words(owner)[0] == "model"]
        owners[key] = in_model or found
    return owners


def _may_own(parameter: Tensor, state: Tensor) -> bool:
    """Row-wise state has a value for each row, or for each row of each column shard."""
    rows = parameter.shape[0] if parameter.shape else 0
    if len(state.shape) == 1 and len(parameter.shape) == 2:
        return bool(rows) and state.shape[0] % rows == 0
    return state.shape in (parameter.shape, (rows, 1))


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
    if certain and len(by_name) == len(state) and all(_fits(t, table) for t in state):
        for names in (*FUSED_STATE.values(), torch_optim.slot_names(by_name)):
            if set(names.values()) == set(by_name):
                return {slot: by_name[name] for slot, name in names.items()}, {}
    row_wise = list(by_name) in (["momentum1"], ["sum"]) and state[0].shape != table.shape
    kind = "row-wise Adagrad state" if row_wise else "optimizer state"
    return {}, {f"{kind} {tensor.key!r}": tensor for tensor in state}


def _fits(state: Tensor, table: Tensor) -> bool:
    return state.shape == table.shape and state.dtype in FLOAT_DTYPES


def _is_moment(tensor: Tensor) -> bool:
    return tensor.key.endswith(("momentum1", "momentum2", "exp_avg", "exp_avg_sq", "sum"))


def state_head(table: Table) -> tuple[str, str] | None:
    """What precedes `embedding_bags` in a table's key, and in those of its optimizer state."""
    match = TABLE_KEY.fullmatch(table.tensors[PARAMETERS].key)
    for tensor in table.all_tensors if match else ():
        assert match
        head, found, rest = tensor.key.partition(match[0].removeprefix(match["head"]))
        if found and rest[1:].startswith(f"{match['name']}."):
            return match["head"], head
    return None
