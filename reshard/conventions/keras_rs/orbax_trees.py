"""Where a Keras state tree keeps the tables of keras-rs, and the model's config beside it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from reshard.containers.orbax.items import STRINGS, Item
from reshard.containers.orbax.shardings import count_devices, count_mesh
from reshard.containers.orbax.stored import Leaves, TreePath
from reshard.conventions.keras_rs.names import parse_variable, variable_name
from reshard.layout.optimizers import PARAMETERS

CONFIG_FILE, CONFIG_KEY = f"model_config/{STRINGS}", "config"
RECORD_KEY = "reshard_layouts"
"""Where our callback records the layouts in a step's custom metadata, by the layer's name."""
MESH_AXIS = "sparsecore"
PLAIN = "embeddings"
"""The weight of an `Embedding` layer, which is what keras-rs makes of a table off SparseCore."""
STATE = "optimizer_variables"
_WEIGHTS = ("trainable_variables", "non_trainable_variables")


def is_keras(path: Sequence[str]) -> bool:
    return any(key in _WEIGHTS for key in path)


def below_layer(stack: str, slot: str, sharded: bool) -> TreePath:
    """Returns the keys that lead from a layer to a stack or a slot.

    Keras ignores the slots of a plain table, since its optimizer has others.
    """
    name = variable_name(stack, slot)
    if sharded:
        return (name,)
    return stack, PLAIN + name.removeprefix(variable_name(stack, PARAMETERS))


def find_stacks(item: Item) -> dict[TreePath, Leaves]:
    """Returns the leaves of the stacks, by the path of their layer."""
    found: dict[TreePath, Leaves] = {}
    for path in item.arrays:
        if path and (parsed := parse_variable(path[-1])):
            found.setdefault(path[:-1], {}).setdefault(parsed[0], {})[parsed[1]] = path
    return found


def find_plain(item: Item, layer: TreePath, tables: Iterable[str]) -> Leaves:
    """Returns the leaves of the tables that we stored below a layer unsharded."""
    found: Leaves = {name: {} for name in tables}
    for path in item.arrays:
        if path[:-2] == layer and path[-2] in found and path[-1].startswith(PLAIN):
            name = variable_name(path[-2], PARAMETERS) + path[-1].removeprefix(PLAIN)
            if parsed := parse_variable(name):
                found[path[-2]][parsed[1]] = path
    return found if all(found.values()) else {}


def count_job_devices(item: Item, table: TreePath) -> int | None:
    """Counts the job's devices. A stack lies on all of them, whatever its partitioning says."""
    sharding = item.sharding(table)
    if sharding:
        return count_mesh(sharding, MESH_AXIS) or count_devices(sharding)
    rows = item.arrays[table].tensor.shape[0]
    share = next(iter(item.leaves[table]["value_metadata"].get("write_shape") or ()), 0)
    return rows // share if 0 < share < rows and rows % share == 0 else None


def layer_of_plain_table(weight: TreePath) -> TreePath:
    """Returns the `DistributedEmbedding` that holds a plain table off SparseCore, or would."""
    return weight[:-2] if weight[3:] else (weight[0], "embedding")


def find_state(item: Item) -> dict[TreePath, Leaves]:
    """Returns the optimizers' variables by their weight, their optimizer and their name's ending.

    Keras names each after its weight's path, with an ending such as `momentum`.
    """
    weights = {"_".join(path[1:]).replace(":", "_"): path for path in item.arrays if is_keras(path)}
    found: dict[TreePath, Leaves] = {}
    for path in (path for path in item.arrays if path[:1] == (STATE,)):
        name, ending = path[-1], ""
        # The longest name wins, since one weight's name may begin with another's.
        while name and not (ending and name in weights):
            name = name.rpartition("_")[0]
            ending = path[-1][len(name) + 1 :]
        if name:
            found.setdefault(weights[name], {}).setdefault(path[-2], {})[ending] = path
    return found
