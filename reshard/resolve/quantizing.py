"""Decides which tables are quantized and how, and refuses what could not be."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import replace

from reshard.errors import RefusedError
from reshard.formats.base import Format
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.followers import Role
from reshard.model.quantizers import BITS, Coding, TorchRec
from reshard.model.target import EditedTable

_FOR_TORCHREC = (
    "For TorchRec, write --to unsharded with --format torch, safetensors, dcp or torchsnapshot."
)
_FOR_KERAS = (
    'For Keras, save the model after model.quantize("int8"), and pass that as --into with '
    "--dtype int8."
)


def require_floats(tables: Iterable[EditedTable]) -> None:
    """Refuses a source that is quantized, since its rows are no longer those that were trained."""
    for old in (table.source for table in tables):
        if old and old.quantizer:
            raise RefusedError(
                f"Table {old.name!r} is stored in {old.quantizer}, which can be compared, but "
                "neither converted nor restored. Use the checkpoint that it was made from.",
                code="source-is-quantized",
            )


def require_place(
    table: EditedTable, dtype: str | None, format: Format, sharded: bool, theirs: Table | None
) -> None:
    """Refuses a `--dtype` that does not suit the target. `theirs` is the table of `--into`."""
    if theirs and theirs.quantizer:
        if dtype != theirs.dtype:
            raise RefusedError(
                f"--into holds table {theirs.name!r} in {theirs.quantizer}. "
                f"--dtype {theirs.dtype} quantizes the source's rows to that.",
                code="tables-differ",
            )
    elif dtype in BITS and (sharded or not format.holds_quantized or (theirs and theirs.slots)):
        target = "a SparseCore table" if sharded else f"the {format.name} format"
        if theirs and not sharded:
            target = "the table of --into, which is not quantized,"
        raise RefusedError(
            f"--dtype {dtype}: {target} cannot take quantized rows. {_FOR_TORCHREC} {_FOR_KERAS}",
            code="no-place-for-quantized",
        )
    width = table.shape[1]
    if dtype in BITS and (not width or width * BITS[dtype] % 8):
        advice = "--dtype int8 takes any width." if width else "--drop leaves it out."
        raise RefusedError(
            f"--dtype {dtype}: table {table.name!r} is {width} wide, and its rows would not fill "
            f"whole bytes. {advice}",
            code="no-place-for-quantized",
        )


def quantized(table: EditedTable, dtype: str | None) -> EditedTable:
    """Returns a placed table with the coding that `--dtype` calls for, if any."""
    if dtype is None or dtype not in BITS:
        return table
    for key, follower in table.followers.items():
        if follower.role is Role.COPY:
            raise RefusedError(
                f"Table {table.name!r} cannot be quantized, since {key!r} is tied to it. "
                f"--keep {shlex.quote(key)} leaves that as it is.",
                code="follower-has-no-place",
            )
    quantizer = (table.replaces and table.replaces.quantizer) or TorchRec(dtype)
    weights = replace(table.contents[PARAMETERS], coding=Coding(quantizer))
    return replace(table, contents={PARAMETERS: weights})
