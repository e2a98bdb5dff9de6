"""Warnings about the edits that a running job's tables imply, and that nobody asked for.

Each stands for all the tables that it applies to, and `cases` has a clause for the first few.
"""

from reshard.remarks.core import warning

TABLE_FRESH = warning("table-fresh", "Restoring from {path}: {cases}. Nothing was restored there.")
TABLE_GROWN = warning(
    "table-grown", "Restoring from {path}: {cases}. New rows come from the initializer."
)
TABLE_SHRUNK = warning("table-shrunk", "Restoring from {path}: {cases}. The rest is lost.")
SLOT_FRESH = warning("slot-fresh", "Restoring from {path}: {cases}. No stored slot fits.")
SLOT_UNREAD = warning(
    "slot-unread", "Restoring from {path}: {cases}. The job's optimizer has no use for it."
)
TABLE_UNREAD = warning(
    "table-unread",
    "Restoring from {path}: the job has no table {tables}, so what is stored for it is left "
    "unread. If it has a new name, say so with rename={{OLD: NEW}}.",
)
RENAME_SKIPPED = warning(
    "rename-skipped",
    "The rename of {tables} is not applied: the shapes show that the checkpoint was saved "
    "after it.",
)
