"""The JSON in which Orbax records how an array was spread over devices.

Only a restore that is given no target reads it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

from reshard.containers.orbax.stored import KIND, Json
from reshard.containers.parsing import parsing

FILE = "_sharding"


def count_devices(sharding: str | None) -> int | None:
    """Returns the number of devices that an array's rows were spread over, if it is recorded."""
    return next(iter(_count_parts(json.loads(sharding or "{}"))), None)


def count_mesh(sharding: str | None, axis: str) -> int | None:
    """Returns the number of devices in an array's mesh, if `axis` is the mesh's only axis."""
    stored = json.loads(sharding or "{}")
    return int(stored["shape"][0]) if stored.get("axis_names") == [axis] else None


def device_shape(shape: Sequence[int], sharding: str) -> list[int] | None:
    """Returns one device's share of an array, or None if the shape does not divide evenly."""
    with parsing(FILE, KIND):
        parts = [count or 1 for count in _count_parts(json.loads(sharding))]
    parts += [1] * (len(shape) - len(parts))
    if len(parts) > len(shape) or any(size % n for size, n in zip(shape, parts, strict=True)):
        return None
    return [size // count for size, count in zip(shape, parts, strict=True)]


def over_devices(devices: int, old: str | None) -> str:
    """Returns a sharding like `old` on that many devices. With no `old`, it spreads the rows."""
    with parsing(FILE, KIND):
        stored = json.loads(old or "{}")
        has_one_axis = len(stored.get("axis_names", ())) == 1
        if old and devices == (stored["shape"][0] if has_one_axis else count_devices(old)):
            return old
    if not has_one_axis:
        stored = {"axis_names": ["device"], "partition_spec": ["device", None]}
    stored["device_mesh"] = {"mesh": [{"id": device} for device in range(devices)]}
    return json.dumps({**stored, "sharding_type": "NamedSharding", "shape": [devices]})


def _count_parts(stored: Json) -> list[int | None]:
    """Counts the parts along each axis of the array. None stands for an axis that is not spread."""
    sizes = dict(zip(stored.get("axis_names", ()), stored.get("shape", ()), strict=True))
    spec = (
        [axes] if isinstance(axes, str) else axes for axes in stored.get("partition_spec") or ()
    )
    return [math.prod(int(sizes[axis]) for axis in axes) if axes else None for axes in spec]
