"""Devices, cores and the names of TPU slices."""

from __future__ import annotations

import re
from dataclasses import dataclass

from reshard import limits
from reshard.errors import RefusedError, suggestion


@dataclass(frozen=True)
class Topology:
    devices: int
    cores_per_device: int

    def __post_init__(self) -> None:
        if self.devices < 1 or self.cores_per_device < 1:
            raise RefusedError(f"A topology needs at least one device and one core, not {self}.")
        limits.require(self.cores, limits.CORES, "SparseCores")

    @property
    def cores(self) -> int:
        return self.devices * self.cores_per_device

    def __str__(self) -> str:
        return f"{self.devices} device{'s' * (self.devices != 1)} x {self.cores_per_device} cores"


@dataclass(frozen=True)
class _Generation:
    counted_per_chip: int
    devices_per_chip: int
    cores_per_device: int


_GENERATIONS = {
    "v5p": _Generation(counted_per_chip=2, devices_per_chip=1, cores_per_device=4),
    "v6e": _Generation(counted_per_chip=1, devices_per_chip=1, cores_per_device=2),
    "tpu7x": _Generation(counted_per_chip=2, devices_per_chip=2, cores_per_device=2),
}
CORES_PER_DEVICE = sorted({generation.cores_per_device for generation in _GENERATIONS.values()})
_ALIASES = {"7x": "tpu7x", "v7x": "tpu7x", "ironwood": "tpu7x", "trillium": "v6e"}
_UNSUPPORTED = {"v2", "v3", "v4", "v4i", "v5e", "v5lite", "v5litepod"}


def parse_slice(name: str) -> Topology:
    """The topology of a slice such as `v5p-128`, in any case and with `-`, `_` or a space."""
    match = re.fullmatch(r"(?:tpu[-_ ]?)?(\w*?[a-z]|v\d)[-_ ]*(\d{1,9})", name.strip().lower())
    if match is None or match[1] == "v":
        examples = [f"{family}-8" for family in _GENERATIONS]
        raise RefusedError(
            f"{name!r} is not a slice name. {suggestion(name, [*examples, 'unsharded'])}"
        )
    family, count = _ALIASES.get(match[1], match[1]), int(match[2])
    if family in _UNSUPPORTED:
        raise RefusedError(
            f"{name!r}: TPU {family} has no SparseCore support for these tables. "
            "Use a v5p, v6e or tpu7x slice, or --to unsharded."
        )
    if family not in _GENERATIONS:
        raise RefusedError(
            f"Unknown slice {name!r}. "
            f"{suggestion(f'{family}-{count}', [f'{known}-{count}' for known in _GENERATIONS])} "
            "--devices with --cores-per-device describes any other topology."
        )
    generation = _GENERATIONS[family]
    chips, odd = divmod(count, generation.counted_per_chip)
    if odd or not chips:
        raise RefusedError(
            f"There is no slice {name!r}: {family} names count "
            f"{generation.counted_per_chip} per chip."
        )
    return Topology(chips * generation.devices_per_chip, generation.cores_per_device)
