"""Remarks about what the edits do to tables and their slots."""

from reshard.remarks.core import assumption, change, warning

TABLE_DROPPED = change("table-dropped", "Dropped table {table} and its slots.")
TABLE_ADDED = change("table-added", "Added table {table} of {rows:,} x {width}.")
TABLE_RENAMED = change("table-renamed", "Renamed table {table} to {new!r}.")
TABLE_KEPT = change("table-kept", "Table {table} keeps its values from {path}.")
ROWS_ADDED = change("rows-added", "Added {more:,} rows of table {table}: {old:,} to {new:,}.")
ROWS_DROPPED = change(
    "rows-dropped", "Dropped the last {fewer:,} rows of table {table}: {old:,} to {new:,}."
)
ROWS_MAPPED = change(
    "rows-mapped",
    "Mapped the {old:,} rows of table {table} to {rows:,}: {kept:,} kept, {new:,} new and "
    "{dropped:,} dropped.",
)
FEW_ROWS_KEPT = warning(
    "few-rows-kept",
    "{kept:,} of the {old:,} rows of table {table} are kept. Check its map or vocabularies.",
)
WIDENED = change("table-widened", "Widened table {table} from {old} to {new} columns.")
CAST = change("cast", "Cast table {table} from {old} to {new}.")
SLOT_CAST = change("cast", "Cast slot {slot!r} of table {table} from {old} to {new}.")
SLOT_DROPPED = change("slot-dropped", "Dropped slot {slot!r} of table {table}.")
SLOT_ADDED = change("slot-added", "Added slot {slot!r} to table {table}, filled with {value:g}.")
FLOOR = change(
    "accumulator-floor",
    "Raised any zero accumulators of table {table} to a floor of {floor:g}, since SparseCore "
    "would divide by them.",
)
UNKNOWN_OPTIMIZER = warning(
    "unknown-optimizer",
    "Table {table} has the slots {slots}, which are those of no SparseCore optimizer, so the job "
    "may leave them unread. --optimizer NAME gives it the job's.",
)
OPTIMIZER_OF_PEER = assumption(
    "optimizer-assumed", "New table {table} has the optimizer of {peer!r} (--optimizer)."
)
NOT_IN_OPTIMIZER = warning(
    "new-optimizer-needed",
    "The stored optimizer does not list {tables}, so its state will not load into one that does. "
    "Load the model, and start a new optimizer.",
)
DEFAULT_INITIALIZER = assumption(
    "default-initializer",
    "New {cells} of table {table} come from a truncated normal distribution, with seed {seed} "
    "(--init, --seed).",
)
SLOT_INITIAL_VALUE = assumption(
    "slot-initial-value",
    "New {cells} of table {table} start slot {slot!r} at {value:g} (--slot-init).",
)
NO_MEAN_OF_COLUMNS = warning(
    "no-mean", "New columns of table {table} have no mean, and start at 0."
)
NO_MEAN_OF_TABLE = warning(
    "no-mean",
    "New table {table} has no rows to average, so it gets the default initializer instead of "
    "--init mean.",
)
DISPLACED = warning(
    "table-displaced",
    "Table {table} is no longer at {tensor}, but in embedding {embedding!r}, so the model that "
    "saved it will not find it. To keep it in that model, use --into with a checkpoint of the new "
    "job.",
)
LEFT_BEHIND = change("left-behind", "Left behind, in the source only: {names}.")

EDIT_CODES = {
    kind.code
    for kind in (
        TABLE_DROPPED,
        TABLE_ADDED,
        TABLE_RENAMED,
        ROWS_ADDED,
        ROWS_DROPPED,
        ROWS_MAPPED,
        WIDENED,
        CAST,
        SLOT_DROPPED,
        SLOT_ADDED,
    )
}
"""Those that a result's history lists."""
