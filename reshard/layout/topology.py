"""Devices, cores and the names of TPU slices."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from reshard import limits
from reshard.errors import RefusedError, suggestion


@dataclass(frozen=True)
class Generation:
    """One kind of TPU."""

    name: str
    counted_per_chip: int
    """What a chip adds to the number in a slice's name."""
    devices_per_chip: int
    cores_per_device: int
    hbm_bytes: int
    """Of one device, as JAX lists it."""
    axes: int
    """How many numbers give the shape of a slice."""
    usual_chips: tuple[int, ...]
    """The sizes of its slices that are a power of two, as the libraries need them."""

    def slice_of(self, chips: int) -> Topology:
        return Topology(chips * self.devices_per_chip, self.cores_per_device, self)


def _doubling(first: int, last: int) -> tuple[int, ...]:
    return tuple(first << step for step in range((last // first).bit_length()))


GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v5p", 2, 1, 4, 103_000_000_000, 3, _doubling(4, 4096)),
        Generation("v6e", 1, 1, 2, 34_400_000_000, 2, (1, *_doubling(4, 256))),
        Generation("tpu7x", 2, 2, 2, 103_000_000_000, 3, _doubling(4, 8192)),
    )
}


@dataclass(frozen=True)
class Topology:
    devices: int
    cores_per_device: int
    generation: Generation | None = field(default=None, compare=False, repr=False)
    """Known only where a slice was named. It moves no row."""

    def __post_init__(self) -> None:
        if self.devices < 1 or self.cores_per_device < 1:
            raise RefusedError(f"A topology needs at least one device and one core, not {self}.")
        limits.require(self.cores, limits.CORES, "SparseCores")

    @property
    def cores(self) -> int:
        return self.devices * self.cores_per_device

    @property
    def name(self) -> str:
        """The name of its slice if that is known, and else its devices and cores."""
        if self.generation is None:
            return str(self)
        chips = self.devices // self.generation.devices_per_chip
        return f"{self.generation.name}-{chips * self.generation.counted_per_chip}"

    def __str__(self) -> str:
        noun = "device" if self.devices == 1 else "devices"
        return f"{self.devices} {noun} x {self.cores_per_device} cores"


CORES_PER_DEVICE = sorted({generation.cores_per_device for generation in GENERATIONS.values()})
_ALIASES = {"7x": "tpu7x", "v7x": "tpu7x", "ironwood": "tpu7x", "trillium": "v6e"}
_SLICE = re.compile(r"(?:tpu[-_ ]?)?(\w*?[a-z]|v\d)[-_: ]*(\d{1,9}(?: ?x ?\d{1,9}){0,9})")
_UNSUPPORTED = {"v2", "v3", "v4", "v4i", "v5e", "v5lite", "v5litepod"}


def parse_slice(name: str) -> Topology:
    """Reads `v5p-128` or a shape such as `v6e-4x4`, in any case and with `-`, `_` or a space."""
    match = _SLICE.fullmatch(name.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x"))
    if match is None or match[1] == "v":
        examples = [f"{family}-8" for family in GENERATIONS]
        raise RefusedError(
            f"{name!r} is not a slice name. {suggestion(name, [*examples, 'unsharded'])}"
        )
    family, size = _ALIASES.get(match[1], match[1]), match[2]
    if family in _UNSUPPORTED:
        raise RefusedError(
            f"{name!r}: TPU {family} has no SparseCore support for these tables. "
            "Use a v5p, v6e or tpu7x slice, or --to unsharded."
        )
    if family not in GENERATIONS:
        raise RefusedError(
            f"Unknown slice {name!r}. "
            f"{suggestion(f'{family}-{size}', [f'{known}-{size}' for known in GENERATIONS])} "
            "--devices with --cores-per-device describes any other topology."
        )
    generation = GENERATIONS[family]
    return generation.slice_of(_chips(name, generation, [int(n) for n in size.split("x")]))


def _chips(name: str, generation: Generation, numbers: list[int]) -> int:
    if len(numbers) > 1:
        if len(numbers) != generation.axes or 0 in numbers:
            example = "x".join("4" * generation.axes)
            raise RefusedError(
                f"There is no slice {name!r}: the shape of a {generation.name} slice counts chips "
                f"along {generation.axes} axes, as in {generation.name}-{example}."
            )
        return math.prod(numbers)
    chips, odd = divmod(numbers[0], generation.counted_per_chip)
    if odd or not chips:
        raise RefusedError(
            f"There is no slice {name!r}: {generation.name} names count "
            f"{generation.counted_per_chip} per chip."
        )
    return chips
