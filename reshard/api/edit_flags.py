"""Reads the edit keywords as people type them."""

from __future__ import annotations

import math
import re

import numpy as np

from reshard.api.options import Count, VerifyOptions, as_list, as_mapping
from reshard.api.row_maps import load_row_map
from reshard.errors import RefusedError, suggestion
from reshard.layout.optimizers import parse_optimizer
from reshard.layout.table import Shape
from reshard.resolve.edits import Edits
from reshard.storage.base import FileInfo
from reshard.units import parse_count

_DTYPES = {"float32": ("fp32", "f32"), "float16": ("fp16", "f16", "half"), "bfloat16": ("bf16",)}


def parse_edits(options: VerifyOptions) -> tuple[Edits, dict[str, FileInfo]]:
    """Also gives the files of the row maps."""
    optimizer, dtype = options.get("optimizer"), options.get("dtype")
    init, deviation = _parse_init(options.get("init"))
    files: dict[str, FileInfo] = {}
    row_maps = as_mapping(options.get("row_map"), "--row-map T=FILE.npy")
    resizes = as_mapping(options.get("resize"), "--resize T=ROWS", name_may_have_equals=True)
    additions = as_mapping(options.get("add"), "--add T=ROWSxWIDTH", name_may_have_equals=True)
    slot_values = as_mapping(options.get("slot_init"), "--slot-init SLOT=VALUE")
    edits = Edits(
        drop=as_list(options.get("drop")),
        row_map={name: load_row_map(name, rows, files) for name, rows in row_maps.items()},
        resize={name: parse_count(rows, f"--resize {name}") for name, rows in resizes.items()},
        rename=as_mapping(options.get("rename"), "--rename OLD=NEW"),
        add={name: _parse_shape(shape, f"--add {name}") for name, shape in additions.items()},
        optimizer=parse_optimizer(optimizer) if optimizer else None,
        drop_slots=bool(options.get("drop_slots")),
        dtype=_parse_dtype(dtype) if dtype else None,
        init=init,
        init_deviation=deviation,
        seed=parse_count(options.get("seed") or 0, "--seed", least=0),
        slot_init={s: _parse_number(v, f"--slot-init {s}") for s, v in slot_values.items()},
    )
    return edits, files


def _parse_shape(shape: tuple[Count, Count] | str, flag: str) -> Shape:
    sizes = re.split(r"[xX*\N{MULTIPLICATION SIGN}]", shape) if isinstance(shape, str) else shape
    if len(sizes) != 2:
        raise RefusedError(f"{flag}: {shape!r} is not ROWSxWIDTH, such as 2Mx64.")
    return parse_count(sizes[0], flag), parse_count(sizes[1], flag)


def _parse_dtype(dtype: object) -> str:
    text = str(getattr(dtype, "__name__", dtype)).strip().lower()
    for name, aliases in _DTYPES.items():
        if text in (name, *aliases):
            return name
    raise RefusedError(f"--dtype: unknown dtype {text!r}. {suggestion(text, _DTYPES)}")


def _parse_init(text: str | None) -> tuple[str | None, float | None]:
    if text is None:
        return None, None
    kind, colon, deviation = text.strip().lower().partition(":")
    if kind not in ("zeros", "mean", "normal") or (colon and kind != "normal"):
        raise RefusedError(f"--init: {text!r} is none of zeros, mean, normal and normal:STD.")
    if colon and _parse_number(deviation, "--init normal") < 0:
        raise RefusedError("--init normal: a standard deviation cannot be negative.")
    return kind, float(deviation) if colon else None


def _parse_number(value: float | str, flag: str) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not abs(number) <= float(np.finfo(np.float32).max):
        raise RefusedError(f"{flag}: {value!r} is not a finite number, such as 0.1.")
    return number
