"""Remarks about where the tables go, and what a prediction of their layouts assumes."""

from reshard.remarks.core import assumption, warning

SAME_TOPOLOGY = assumption("topology-assumed", "The target is {topology}, as the source is (--to).")
NOTE_ON_LIKE = assumption("like-checkpoint", "{note} (--like)")

PREDICTED_FOR_TENSORFLOW = warning(
    "layouts-predicted",
    "These layouts are predicted. If the job's differ at all, even in batch size, stock TensorFlow "
    "resets the optimizer slots or restores nothing, with no error. To be exact, use --layouts or "
    "--like, pin TableConfig(layout=...) from reshard.load_layouts, or call reshard.register().",
)
PREDICTED = warning(
    "layouts-predicted",
    "These layouts are predicted, and {loader} does not check them: if the job's differ, it fails "
    "or, with the same shapes, misplaces rows. --into, --like and --layouts are exact.",
)
PREDICTED_FOR_KERAS = warning(
    "layouts-predicted",
    "These layouts are predicted, and Keras checks only shapes: if the job stacks its tables in "
    "another order, it loads misplaced rows. --into, --like and --layouts are exact.",
)

STACKING_OFF = assumption(
    "stacking-assumed",
    "The job has stacking off: no tables of the source share a stack, though some could have "
    "(--stack).",
)
GROUP = assumption(
    "stacking-assumed",
    "Tables may share a stack (same optimizer, hyperparameters and padded width) in this group: "
    "{tables} (--stack, --no-stacking).",
)
AUTO_STACKING = assumption(
    "stacking-assumed", "The job {how} in the order {tables} (--stack, --no-stacking)."
)
STACKS_BY_HAND = assumption(
    "stacking-assumed",
    "The source's stacks are not those of auto_stack_tables, so they stay as they are (--stack, "
    "--no-stacking).",
)
STACKS_AS_BEFORE = assumption(
    "stacking-assumed", "The job stacks its tables as the source did (--stack, --batch-size)."
)
STAYS_PLAIN = assumption(
    "stacking-assumed",
    "{embedding!r} is an ordinary collection beside one on SparseCore, and stays so (--stack, "
    "--key).",
)
STACK_SPLIT = warning(
    "stack-split",
    "TensorFlow's limits split --stack {names}. A job that pins its layouts can keep them "
    "together; pass those with --layouts.",
)

TABLE_ORDER = assumption(
    "feature-order-assumed", "The job lists its tables in the order {tables} (--stack)."
)
FIRST_TABLE = assumption(
    "feature-order-assumed",
    "The job's first feature looks up table {table}, {reason} (--first-table).",
)

SMALL_BATCH = assumption("batch-assumed", "The batch is too small to split a stack (--batch-size).")
SMALL_FIRST_BATCH = assumption(
    "batch-assumed", "The first feature's batch is too small to split a stack (--batch-size)."
)
SAME_BATCH_PER_DEVICE = assumption(
    "batch-assumed", "The first feature has {samples} samples per device, as before (--batch-size)."
)
SAME_BATCH = assumption(
    "batch-assumed",
    "The first feature has {samples} samples on all devices together, as the source implies "
    "(--batch-size, which is per device).",
)
BATCH_OF_CONFIG = assumption(
    "batch-assumed",
    "The batch of all devices together stays as the config has it (--batch-size, which is per "
    "device).",
)
BATCH_WITHOUT_EFFECT = assumption(
    "batch-assumed", "The batch neither splits nor joins any stack (--batch-size)."
)
BATCH_UNKNOWN = warning(
    "batch-unknown",
    "The job's batch size is unknown. Stock TensorFlow 2.21 and later will reset the optimizer "
    "slots unless you pass --batch-size.",
)
STORES_BATCH = assumption(
    "version-assumed",
    "The job runs TensorFlow 2.21 or later, which stores its batch (--tf-version).",
)
STORES_NO_BATCH = assumption(
    "version-assumed",
    "No batch size is stored, as up to TensorFlow 2.20 (--tf-version, --batch-size).",
)

DEFAULT_ROTATION = assumption(
    "rotation-assumed", "The job leaves rotation at its default, the cores per device (--layouts)."
)
SAME_ROTATION = assumption(
    "rotation-assumed", "The job stacks {stack!r} with rotation={step}, as the source (--layouts)."
)
CUSTOM_ROTATION = warning(
    "custom-stack",
    "Stack {stack!r} has {rotation} on {cores} cores, which the target keeps. If its job rotates "
    "otherwise, pass --like or --layouts.",
)
CUSTOM_STACK_LOST = warning(
    "custom-stack",
    "Stack {stack!r} has a custom name, order or rotation, which the prediction does not keep. If "
    "the target job pins its layouts too, pass --layouts.",
)
