"""Remarks about tables that go by keys: managed collisions, Parquet and `--tokens`."""

from reshard.remarks.core import assumption, change, warning

IDS_DEALT = change(
    "ids-dealt",
    "Dealt the {ids:,} ids of table {table} over {ranks}, with {rows:,} rows in all. The rows that "
    "have no id start afresh.",
)
UNKNOWN_ROWS_COPIED = change(
    "unknown-id-rows",
    "Each shard's row for unknown ids in table {table} is a copy of that of the old shard which "
    "had most of its ids.",
)
UNKNOWN_ROWS_FRESH = change(
    "unknown-id-rows", "Each shard's row for unknown ids in table {table} starts afresh."
)
UNKNOWN_ROWS_DROPPED = change(
    "unknown-id-rows",
    "Left out the eviction counts of table {table}, and each shard's row for unknown ids.",
)
EVICTION_DIFFERS = warning(
    "eviction-state-differs",
    "Only one side has {buffers} for table {table}. What the source lacks starts at zero, and what "
    "the target lacks is left out.",
)
HASH_SIZE = assumption(
    "hash-size",
    "The job's input_hash_size for table {table} is {size}, {reason}. If it is not, give "
    "--hash-size.",
)
HASH_SIZE_UNPROVEN = warning(
    "hash-size-unproven",
    "Nothing stored shows the input_hash_size of table {table}. A job with another than TorchRec's "
    "default may look for ids on other ranks, and lose their vectors. Give --hash-size.",
)
KEYS_MAPPED = change(
    "rows-mapped",
    "Mapped table {table} by its ids: {kept:,} kept, {new:,} new and {dropped:,} dropped.",
)
FEW_KEYS_KEPT = warning(
    "few-rows-kept", "{kept:,} of the {old:,} ids of table {table} are kept. Check its --tokens."
)
IDS_ARE_ROWS = assumption(
    "ids-are-rows",
    "The ids of table {table} are row numbers of the target. If they are not, give --tokens.",
)
VOCABULARY_WRITTEN = change(
    "vocabulary-written", "The ids of table {table} are in {file}, in the order of its rows."
)
TARGET_KEEPS_IDS = warning(
    "ids-remapped",
    "The target gives raw ids the rows of table {table} by {scheme}, and keeps its own map. If the "
    "source's rows go by a vocabulary, give it with --tokens.",
)
ONLY_CHANGED = change(
    "only-changed-rows",
    "{changed:,} of the {rows:,} rows of table {table} differ from those of {path}, and only they "
    "are written.",
)
IDS_GONE = warning(
    "ids-gone",
    "{count:,} ids of table {table} in {path} are gone, which an export of changed rows cannot "
    "show.",
)
HAS_ONLY_CHANGED = warning(
    "partial-table",
    "Table {table} has only the rows that changed since {path}. Nothing fills in the others.",
)
COLUMNS_CHOSEN = assumption(
    "columns-chosen", "Table {table} has its ids in column {ids!r}, and its rows in {vectors!r}."
)
COLUMNS_UNREAD = change("columns-unread", "The columns {columns} of {path} are not read.")
FILES_UNREAD = warning("files-unread", "{files} in {folder} are not Parquet, and are not read.")
