"""Warns of flags that do nothing for this request, since the user expected something of them."""

from __future__ import annotations

from collections.abc import Mapping

from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint
from reshard.resolve.request import Request
from reshard.resolve.target import Target


def idle_warnings(request: Request, reasons: Mapping[str, str | bool]) -> list[str]:
    """`reasons` says why each flag would be idle, or is false where it is not."""
    idle = [flag for flag, reason in reasons.items() if reason and flag in request.given]
    return [f"{flag} has no effect here: {reasons[flag]}." for flag in idle]


def for_source(source: Checkpoint) -> dict[str, str | bool]:
    return {"--source-layouts": not source.used_given_layouts and f"{source.path} needs none"}


def for_target(request: Request, target: Target) -> dict[str, str | bool]:
    tables = [table for stack in target.stacks for table, _ in stack.members]
    growing = [table for table in tables if table.may_have_new_rows or table.is_widened]
    kinds = {table.contents[PARAMETERS].new_rows.kind for table in growing}
    expands = any(c.repeats_column for table in tables for c in table.contents.values())
    dtypes = {table.contents[PARAMETERS].dtype for table in tables}
    host = target.base if request.into else target.like
    return {
        **for_source(target.source),
        "--init": not kinds and "no table gets new rows",
        "--expand-rowwise": not expands and "no row-wise Adagrad state is carried",
        "--seed": kinds <= {"constant", "row"} and "no row gets random values",
        "--dtype": request.edits.dtype not in dtypes
        and f"the checkpoint of --into holds {', '.join(sorted(dtypes))}, and so does the result",
        "--layouts": bool(host and not host.used_given_layouts)
        and "the checkpoint of --into or --like describes itself",
    }
