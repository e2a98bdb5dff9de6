"""Remarks about TensorFlow checkpoints and SavedModels."""

from reshard.remarks.core import assumption, change, warning

UNKNOWN_LAYOUT_FIELDS = warning(
    "unknown-fields",
    "The layouts of {embedding!r} in {path} have fields that TensorFlow 2.21 does not write. They "
    "are kept, and are taken not to move any row.",
)
MODEL_IS_ROOT = warning(
    "root-assumed",
    "The SavedModel is taken to be the source's {model!r}, so that {path!r} is its {inner!r} "
    "(--key).",
)
FROM_SAVER = warning(
    "row-order-assumed",
    "{tensor} belongs to no variable, and may come from the saver {saver!r}. Its rows are taken to "
    "be in the order of their ids (--row-map {name}=FILE).",
)
PARTITIONED = warning(
    "row-order-assumed",
    "{tensor} is stored in {count} partitions, which are taken to hold consecutive ids, as with "
    'partition_strategy="div". The file cannot tell. If the job used "mod", the default of '
    "tf.compat.v1.nn.embedding_lookup, put the rows in the order of their ids with "
    "--row-map {name}=mod.npy, after: numpy.save('mod.npy', "
    "(numpy.arange({rows}) % {count}).argsort(kind='stable').argsort())",
)
KEY_STAYS = change("key-stays", "Table {table} stays at its key, {tensor}.")
SLOT_TO_EMBEDDING = change(
    "slot-owner-changed",
    "Slot {slot!r} of {tables} now belongs to embedding {embedding!r}, since its optimizer cannot "
    "follow it there.",
)
SAME_KERAS_OPTIMIZER = assumption(
    "optimizer-assumed",
    "The job gives its embedding the Keras optimizer at {path!r}, which keeps the tables' slots as "
    "before (--into).",
)
NEW_KERAS_OPTIMIZER = assumption(
    "optimizer-assumed",
    "The job's new optimizer is a legacy Keras one at {path!r}, as the old one was, and keeps the "
    "tables' slots (--into).",
)
STATE_BY_POSITION = warning(
    "state-by-position",
    "Optimizer {path!r} finds its state by position, and the new model's variables are at other "
    "positions. Restore without that optimizer.",
)
OUTSIDE_GRAPH = warning(
    "not-restorable",
    "{count} tensors, such as {example!r}, belong to no object of the new checkpoint. They are "
    "copied, and tf.train.load_variable reads them by key, but tf.train.Checkpoint.restore will "
    "not.",
)
ITERATORS_COPIED = warning(
    "iterators-copied",
    "Saved input iterators, such as {example!r}, are copied as they are. They may not fit a job "
    "with another number of hosts or another batch size.",
)
SEVERAL_EMBEDDINGS = warning(
    "several-embeddings",
    "The result has several SparseCore embeddings, and stock TensorFlow holds each to the layouts "
    "of the first. Call reshard.register() before restoring it.",
)
NO_STATE_FILE = warning("not-set-latest", "{path} is no state file, and is left as it is.")
NOT_LATEST = warning(
    "not-set-latest",
    "{path} still names {latest!r}, so a job would resume from that and not from {name!r}. "
    "--set-latest changes it.",
)
ASSETS_NEED_MODEL = change(
    "files-left-out",
    "The result is a checkpoint, which leaves out the new {files}. For a whole model, pass "
    "--format savedmodel and --into with the old export.",
)
SAME_INPUTS = assumption(
    "vocabulary-assumed",
    "The model still turns its inputs into ids as {path} does, with the same vocabulary files "
    "(--into).",
)
VOCABULARIES_STAY = warning(
    "stale-vocabulary",
    "The ids of {tables} change, but not the vocabularies of {path}. Unless it already has the "
    "new ones, replace them with --asset NAME=FILE, or export the model again with them.",
)
