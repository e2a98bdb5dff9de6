"""Remarks about Orbax checkpoints and the specs of jax-tpu-embedding."""

from reshard.remarks.core import assumption, change, warning

LATEST_STEP_CHOSEN = warning("latest-chosen", "Using {path}, the latest step in {folder}.")
UNFINISHED_STEP = warning(
    "unfinished-step", "{path} is passed over: it is still being saved, or its job stopped."
)
LATER_STEP = warning(
    "later-step",
    "{folder} holds the later step {later}, so a job would resume from that and not from {name}. "
    "--step chooses the number.",
)
ITEM_MISSING = warning(
    "item-missing", "{path} was saved with the item {items}, which is missing now."
)
CHUNKS_NOT_STORED = warning(
    "chunks-not-stored",
    "{count:,} chunks, such as {chunk}, are not stored and read as zeros. Older Orbax leaves out "
    "chunks of zeros, so a lost one would look the same.",
)
UNKNOWN_SPEC_FIELDS = warning(
    "unknown-fields",
    "{path} is damaged, or from a newer jax-tpu-embedding. Its unknown fields are ignored, and a "
    "rewritten spec lacks them: {cause}",
)
DEVICES_NOT_RECORDED = warning(
    "devices-unknown",
    "{path} does not record over how many devices the {cores} cores of {embedding!r} were spread, "
    "so they count as one device. Name the target of a conversion, as with --to.",
)
DEVICES_OF_SPEC = assumption(
    "devices-assumed",
    "{path} gives {cores} cores but no devices, so they count as {topology}. The rows lie alike "
    "either way, but TensorFlow, TorchRec and Keras need the right number of devices (--to, "
    "beside the spec).",
)
STAYS_AT_KEY = change("key-stays", "Table {table} stays at its key, {tensor}.")
STALE_CONFIG = warning(
    "config-stale",
    "The model's config still describes {tables} as before. Build the model in code and call "
    "load_weights, since load_model would build the old one.",
)
