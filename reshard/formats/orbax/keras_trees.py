"""Where a Keras state tree keeps the tables of keras-rs, and the model's config beside it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from reshard.containers.orbax.items import STRINGS, Item, count_devices, count_mesh
from reshard.containers.orbax.stored import Path, parsing, read_json
from reshard.conventions.keras_rs.names import parse_variable, variable_name
from reshard.layout.optimizers import PARAMETERS
from reshard.storage.base import FileInfo

CONFIG_FILE, CONFIG_KEY = f"model_config/{STRINGS}", "config"
MESH_AXIS = "sparsecore"
PLAIN = "embeddings"
"""The weight of an `Embedding` layer, which is what keras-rs makes of a table off SparseCore."""
_WEIGHTS = ("trainable_variables", "non_trainable_variables")

Leaves = dict[str, dict[str, Path]]
"""By stack, and then by slot."""


def is_keras(path: Sequence[str]) -> bool:
    return any(key in _WEIGHTS for key in path)


def leaf(stack: str, slot: str, sharded: bool) -> Path:
    """Below the layer. Keras ignores the slots of a plain table, since its optimizer has others."""
    name = variable_name(stack, slot)
    if sharded:
        return (name,)
    return stack, PLAIN + name.removeprefix(variable_name(stack, PARAMETERS))


def find_stacks(item: Item) -> dict[Path, Leaves]:
    """By the path of each layer."""
    found: dict[Path, Leaves] = {}
    for path in item.arrays:
        if path and (parsed := parse_variable(path[-1])):
            found.setdefault(path[:-1], {}).setdefault(parsed[0], {})[parsed[1]] = path
    return found


def find_plain(item: Item, layer: Path, tables: Iterable[str]) -> Leaves:
    """The tables that `leaf` put below a layer unsharded."""
    found: Leaves = {name: {} for name in tables}
    for path in item.arrays:
        if path[:-2] == layer and path[-2] in found and path[-1].startswith(PLAIN):
            name = variable_name(path[-2], PARAMETERS) + path[-1].removeprefix(PLAIN)
            if parsed := parse_variable(name):
                found[path[-2]][parsed[1]] = path
    return found if all(found.values()) else {}


def count_job_devices(item: Item, table: Path) -> int | None:
    """keras-rs spreads a stack over a mesh of all devices, whatever its recorded partitioning."""
    sharding = item.sharding(table)
    if sharding:
        return count_mesh(sharding, MESH_AXIS) or count_devices(sharding)
    rows = item.arrays[table].tensor.shape[0]
    share = next(iter(item.leaves[table]["value_metadata"].get("write_shape") or ()), 0)
    return rows // share if 0 < share < rows and rows % share == 0 else None


def read_config(step: str, files: Mapping[str, FileInfo]) -> str | None:
    if CONFIG_FILE not in files:
        return None
    with parsing(f"{step}/{CONFIG_FILE}"):
        config = read_json(f"{step}/{CONFIG_FILE}").get(CONFIG_KEY)
    return config if isinstance(config, str) else None
