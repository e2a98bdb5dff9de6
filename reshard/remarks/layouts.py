"""Remarks about where the layouts of a checkpoint's stacks come from."""

from reshard.remarks.core import assumption, warning

TYPED_LAYOUTS_IGNORED = warning(
    "typed-layouts-ignored",
    "{flag} contradicts {record} in {path}, by which {embedding!r} was saved on {topology}. "
    "The stored layouts are used. Leave the flag out.",
)
TYPED_LAYOUTS = assumption(
    "typed-layouts",
    "{path} was saved on {topology}, with its tables in the stacks and the order that {flag} "
    "gives. Other layouts can have the same shapes, and only {rows:,} rows of padding could be "
    "checked against these.",
)
TRAINED_PADDING = warning(
    "trained-padding",
    "{flag} is probably wrong for {path}, which would scramble the rows: what it calls the padding "
    "of {tables} holds {rows:,} trained rows. Check the topology, and the sizes and the order of "
    "the tables.",
)
