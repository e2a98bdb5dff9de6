"""Remarks that only a restore makes."""

from reshard.remarks.core import change, warning

# These are the edits that the job's tables imply, and that nobody asked for. Each stands for all
# the tables that it applies to, and `cases` has a clause for the first few.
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

EDITS_PASSED = change(
    "edits-passed",
    "The edits are not applied, since {path} is of step {step} and edits_until is {until}.",
)
EDIT_MAY_REPEAT = warning(
    "edit-may-repeat",
    "{edits} would be applied again if the job saves and then restarts with this line. Pass "
    "edits_until={step}, and let the job number its own checkpoints higher than that.",
)
EDIT_MAY_REPEAT_WITHOUT_STEP = warning(
    "edit-may-repeat",
    "{edits} would be applied again if the job saves and then restarts with this line. "
    "edits_until=STEP prevents that, once each checkpoint has its step in its name.",
)
LAYOUTS_MAY_BE_OLD = warning(
    "layouts-may-be-old",
    "{path} is later than edits_until, so this job probably saved it, but source_layouts= places "
    "the rows of {tables} otherwise than the job does. If that file describes the older "
    "checkpoint, the rows are scrambled. Record the layouts with each save.",
)
UNKNOWN_TABLE = warning("unknown-table", "{reason} That edit is not applied.")
THROUGH_COORDINATOR = warning(
    "through-coordinator",
    "Rows of {path} pass through the coordinator, since {cause}. On a large pod it is faster to "
    "convert the checkpoint first.",
)
READ_BY_TENSORFLOW = warning(
    "read-by-tensorflow", "TensorFlow will read {path}, with more memory. {reason}"
)
TENSORS_UNREAD = warning("tensors-unread", "The job has no {tensors}, so that is left unread.")
TENSORS_NOT_STORED = warning("tensors-not-stored", "{path} lacks {tensors}, which start afresh.")
KERAS_SKIPPED = warning("tensors-unread", "{message}")
ROWWISE_NOT_RESTORED = warning(
    "slot-fresh",
    "Restoring from {path}: the row-wise Adagrad state of {tables} is not stored, and stays as it "
    "is.",
)
STATE_NOT_RESTORED = warning(
    "slot-fresh",
    "The optimizer state of {tables} is not a slot, and stays as it is. From a distributed "
    "checkpoint, reshard.adapter.torchrec.load restores it too.",
)
COLUMN_SHARDS_DIFFER = warning(
    "column-shards-differ",
    "Table {table} was stored in {old} column shards and now has {new}, each with row-wise Adagrad "
    "state of its own. A new shard takes that of the stored shard with its first columns, so later "
    "updates differ from the old job's.",
)
