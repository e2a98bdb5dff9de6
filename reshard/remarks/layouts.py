"""Remarks about where the layouts of a checkpoint's stacks come from."""

from reshard.remarks.core import warning

TYPED_LAYOUTS_IGNORED = warning(
    "typed-layouts-ignored",
    "{flag} contradicts {record} in {path}, by which {embedding!r} was saved on {topology}. "
    "The stored layouts are used. Leave the flag out.",
)
