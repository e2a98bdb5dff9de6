"""Remarks about Keras files, and about the config that a whole Keras model stores."""

from reshard.remarks.core import assumption, change, warning

INTO_ADVICE = "Save the weights of the new model once, and pass that file as --into."
_BUILD_IN_CODE = "Build the model in code and call load_weights"
_ONLY_TF_CHECKPOINTS = "Only a tf.train.Checkpoint of the layer holds them."

WHOLE_SET_READ = warning("whole-set-read", "{path} is one shard, so its whole set is read.")
TABLES_NOT_SAVED = warning(
    "tables-not-saved",
    "{path} holds no SparseCore tables for {layers}: keras-rs leaves them out on the TensorFlow "
    f"backend, and before the layer is built. {_ONLY_TF_CHECKPOINTS}",
)
TABLES_NOT_IN_LEGACY_FILE = warning(
    "tables-not-saved",
    "{path} is a Keras 2 file, which never holds SparseCore tables such as those of {layers}. "
    f"{_ONLY_TF_CHECKPOINTS}",
)

ONLY_TABLES_WRITTEN = warning(
    "only-tables",
    "{path} holds only the tables, so a model with other weights cannot load it as it is. --into "
    "puts them among the weights that a model saved.",
)
FILES_NEED_ARCHIVE = change("files-left-out", "Left out, since only a .keras has room: {files}.")
KEY_STAYS = change("key-stays", "Table {table} stays at {tensor}, and its layer keeps its name.")
POSITIONS_STAY = warning(
    "positions-stay",
    "The other tables of {layer!r} keep their positions in the file, so a layer without {table} "
    f"may not find them. {INTO_ADVICE}",
)
SLOTS_NOT_LOADED = warning(
    "slots-not-loaded",
    "The slots are stored beside their tables, where Keras does not load them: off SparseCore, "
    "the model's optimizer has them. --drop-slots leaves them out.",
)
STEPS_FROM_ZERO = assumption(
    "step-assumed",
    "The layer {layer!r} counts its steps from 0, for Adam and for schedules of the learning rate "
    "(--step).",
)
FEATURE_ORDER = assumption(
    "feature-order-assumed",
    "The features of {layer!r}, sorted by their keys, look up one table each, in the order "
    "{tables}. Keras finds tables by that order alone (--into).",
)

CONFIG_UPDATED = change("config-updated", "Updated the model's config.")
CONFIG_OUT_OF_DATE = warning(
    "config-stale",
    "The config of layer {layer!r} is out of date: {causes}. "
    f"{_BUILD_IN_CODE}, since load_model would build the old one.",
)
CONFIG_LACKS_SIZES = warning(
    "config-stale",
    "The model's config does not list {names}. If it gives their sizes in a way of its own, build "
    "the model in code and call load_weights.",
)
LATER_LAYERS_KEEP_WIDTH = warning(
    "config-stale",
    "The layers after {tables} keep their weights, which are for the old width. If they depend on "
    "it, put the tables --into a file of the new model.",
)
LOOKUP_REPLACED = change(
    "vocabulary-replaced", "Gave lookup layer {layer!r} the new vocabulary of table {table}."
)
RESERVED_DIFFERS = warning(
    "stale-vocabulary",
    "Lookup layer {layer!r} gives the first token the id {rows}, and --reserved says otherwise of "
    "table {table}. If that table takes those ids as they are, pass --reserved {flag}.",
)
ALSO_ENCODED = warning(
    "shared-vocabulary",
    "Lookup layer {layer!r} gets other tokens, and it also feeds {layers}. The weights that read "
    "those keep their old order, unless --follow moves them.",
)
FIELDS_STAY = warning(
    "stale-vocabulary",
    "The config's {fields} keeps the old tokens of table {table}, so load_model may give tokens "
    f"the wrong rows. {_BUILD_IN_CODE}, with the new vocabulary.",
)
LOOKUPS_STAY = warning(
    "stale-vocabulary",
    "The ids of {tables} change, but the model's lookup layers {layers} keep their old "
    "vocabularies, which no --vocab names as OLD, so load_model may give tokens the wrong rows. "
    f"{_BUILD_IN_CODE}, with the new vocabulary.",
)
