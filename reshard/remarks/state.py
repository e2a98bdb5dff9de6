"""Remarks about the tensors that go by a table's ids, or that may."""

from reshard.remarks.core import assumption, change, warning

FOLLOWED = change("follower-moved", "Moved {tensors} with the rows of table {table}.")
COPY_WRITTEN = change("copy-written", "Wrote table {table} to {tensors} too, which is tied to it.")
STATE_DROPPED = change("state-dropped", "Dropped the {role} {tensor} of table {table}.")
EXPANDED = change(
    "rowwise-expanded", "Expanded the {role} {tensor} of table {table} to a full accumulator."
)
EXPANSION_DIFFERS = warning(
    "rowwise-expanded",
    "Row-wise Adagrad state becomes a full accumulator. Each column then gathers its own "
    "gradients, so later updates differ from the old job's.",
)
HOST_STATE_KEPT = warning(
    "stale-state",
    "Table {table} takes the source's values, but its {role} {tensor} is kept as the checkpoint "
    "of --into has it.",
)
STALE_STATE = warning(
    "stale-state",
    "Table {table} {fate}, but {tensors} is copied as it is, since the file does not show whose "
    "optimizer state that is. If it is this table's, start a new optimizer. If not, --keep KEY "
    "says so.",
)
STATE_LEFT_BEHIND = warning(
    "state-left-behind",
    "Table {table} has no slots, and {tensors} is left behind. If that is its optimizer state, "
    "name it with --slot {label}:SLOT=KEY, or do without it with --drop-slots.",
)
STATE_STAYS = warning(
    "state-left-behind",
    "Table {table} leaves its optimizer state {tensors} behind, since the target has no place for "
    "it.",
)
STATE_IN_LIST = warning(
    "state-not-dropped",
    "Table {table} keeps its optimizer state {tensors}, since Keras finds that by its position in "
    "a list. To start without it, pass load_model compile=False.",
)
SAME_SHAPE = warning(
    "may-follow",
    "The rows of table {tables} move, but not those of {tensors}, with as many rows. If that is "
    "its optimizer state, name it with --slot {label}:SLOT=KEY.{follow} If not, --keep KEY "
    "says so.",
)
SAME_LENGTH = warning(
    "may-follow",
    "The ids of table {tables} change, but {tensors}, with an axis of {rows:,}, stays as it is. "
    "If it goes by those ids, as a bias, an output layer or their optimizer state does, move it "
    "with --follow {label}=KEY[:AXIS]. If not, --keep KEY says so.",
)
NEARLY_SAME_LENGTH = warning(
    "may-follow",
    "The ids of table {tables} change, but {tensors}, with an axis just short of its {rows:,} "
    "rows, stays as it is. If it goes by those ids without the reserved ones, it must be changed "
    "in the job. If not, --keep KEY says so.",
)
IN_OLD_ORDER = warning(
    "may-follow",
    "The model of --into gets another vocabulary for table {table}, but {tensors}, with an axis of "
    "{rows:,}, keeps that model's values. If it goes by those ids, bring the source's with "
    "--with-dense, or with --follow {label}=KEY if that has the same key. If not, --keep KEY says "
    "so.",
)
LIKE_PARTITIONS = warning(
    "may-follow",
    "The rows of table {table} move, but not those of {tensors}, which are shaped like its "
    "partitions. If an optimizer keeps them, restore without that optimizer. If not, --keep KEY "
    "says so.",
)
HASH_TABLE = warning(
    "stale-vocabulary",
    "The ids of {tables} change, but the hash table {tensors} is copied as it is. If it holds "
    "those ids, fill it anew after restoring. If not, --keep KEY says so.",
)
STATE_AS_TABLE = warning(
    "state-as-table",
    "{tensor} looks like optimizer state, but as a table it gets random new values, and a "
    "negative second moment makes training give NaN. Name it with --slot TABLE:SLOT=KEY instead "
    "of --table.",
)
SAME_SLOT_IN_HOST = assumption(
    "slot-in-host",
    "In {path} too, {tensors} is the state that --slot says, as it is if both optimizers list "
    "their parameters alike (--into).",
)
