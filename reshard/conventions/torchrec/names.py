"""TorchRec's optimizers, and how it names its tables and their state."""

from __future__ import annotations

import re
from collections.abc import Mapping

from reshard.errors import RefusedError, listing
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS, alternatives, identify
from reshard.model.checkpoint import Table
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor

TABLE_KEY = re.compile(
    r"(?P<head>(?:.*[./])?)(?P<kind>embedding_bags|embeddings)\.(?P<name>[^./]+)\.weight", re.DOTALL
)
FUSED_STATE = {
    "adagrad": {ACCUMULATORS: "momentum1"},
    "adam": {"momenta": "momentum1", "velocities": "exp_avg_sq"},
}
"""The fused optimizers' name for each slot. Other optimizers have no counterpart."""
SPARSECORE_OPTIMIZERS = ("sgd", "adagrad", "adam")
STACK_SLOTS = {ACCUMULATORS: "accumulators", "momenta": "momentums", "velocities": "velocities"}
"""The attribute in which a SparseCore collection keeps each slot of those optimizers."""

_FUSED_KEY = re.compile(r"(.+?)\.state\.((?:.*\.)?([^.]+)\.weight)\.(\3\.[^.]+)", re.DOTALL)
_REMAPPED = re.compile(
    r"(?P<head>.*?)_managed_collision_collection\._managed_collision_modules\.(?P<name>[^./]+)\..*"
    r"|(?P<pruner>.*?)_itep_module\.(?P<pruned>[^./]+)_itp_address_lookup",
    re.DOTALL,
)
_STACK_SIGNS = ("learning_rates", *STACK_SLOTS.values())


def collected(tensors: Mapping[str, Tensor]) -> dict[str, re.Match[str]]:
    """Returns the keys of the tables of TorchRec's collections."""
    matches = {key: match for key in tensors if (match := TABLE_KEY.fullmatch(key))}
    matrices = {key: match for key, match in matches.items() if len(tensors[key].shape) == 2}
    # BERT's `embeddings` has a LayerNorm beside its tables. A collection has nothing else.
    modules = {match.group("head", "kind") for key, match in matches.items() if key not in matrices}
    return {key: m for key, m in matrices.items() if m.group("head", "kind") not in modules}


def sparsecore_stacks(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Returns the keys of SparseCore's stacks, each with a refusal to read it as a plain table."""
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
    """Returns one key of the map of each table whose ids are remapped before the lookup.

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


def split_fused_key(key: str) -> tuple[str, str, str] | None:
    """Splits a key of fused state into the optimizer's key, the parameter and the state's name."""
    match = _FUSED_KEY.fullmatch(key)
    return (match[1], match[2], match[4]) if match else None


def state_head(table: Table) -> tuple[str, str] | None:
    """Returns what precedes `embedding_bags` in a table's key and in those of its fused state."""
    if not (match := TABLE_KEY.fullmatch(table.tensors[PARAMETERS].key)):
        return None
    for tensor in table.all_tensors:
        head, found, rest = tensor.key.partition(match[0].removeprefix(match["head"]))
        if found and rest[1:].startswith(f"{match['name']}."):
            return match["head"], head
    return None


def no_such_optimizer(table: EditedTable) -> RefusedError:
    flags = alternatives(f"--optimizer {name}" for name in FUSED_STATE)
    return RefusedError(
        f"Table {table.name!r} has the slots of {identify(table.slots) or listing(table.slots)}, "
        "and TorchRec has no such optimizer. Leave them behind with --drop-slots, or choose "
        f"{flags}."
    )
