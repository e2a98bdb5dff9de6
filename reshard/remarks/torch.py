"""Remarks about PyTorch's formats, safetensors and NumPy, and about the conventions in them."""

from reshard.remarks.core import change, warning

# Files

WHOLE_SET = warning("whole-set-read", "{path} is one shard, so its whole set is read.")
ALL_RANKS = warning(
    "whole-set-read", "{path} is one rank's file, so those of all {ranks} ranks are read."
)
TWO_SAVES = warning(
    "two-saves",
    "{folder} has both {index}, which is read, and {single}, which transformers would load. "
    "One may be left from an earlier save: name the file that you mean.",
)
NAMED_LIKE_PART = warning(
    "may-be-partial",
    "{path} is named like one rank's or shard's file. Its tensors are taken to be whole, which is "
    "wrong if the job split them.",
)
RANKS_UNCOUNTED = warning(
    "may-be-partial",
    "Joined the files of {ranks} ranks in {folder}. They do not say how many ranks the job had: "
    "if it had more, the last rows are missing.",
)
WRITTEN_BY_RANK = warning(
    "may-be-partial",
    "{path} has DCP_SHARDING_INFO, so a rank of a job wrote it. If there were other ranks, it has "
    "only the first rows: use their files, under their own names.",
)
RANKS_REPEAT = warning(
    "first-rank-used", "Each rank saved a copy of {tensor}. The first rank's is used."
)
RANKS_DIFFER = warning(
    "ranks-differ",
    "The ranks of {folder} hold different values for {tensors}. Only the first rank's are read, "
    "and only those are carried over.",
)
RANKS_JOINED = change(
    "ranks-joined", "Joined the files of {ranks} ranks into one, with whole tables."
)
SLOTS_UNCLAIMED = warning(
    "slots-unclaimed",
    "{tensors} is no slot of any table here, since only a file slots/TABLE.SLOT.npy with the "
    "table's shape is. --slot TABLE:SLOT=KEY names another.",
)

# Tables and their keys

NOT_FLOAT = warning("not-a-table", "{tensor} holds {dtype}, so it is not taken for a table.")
IDS_REMAPPED = warning(
    "ids-remapped",
    "The rows of table {table} are not in the order of its raw ids: {tensor} remaps them, and "
    "whatever uses the table needs that map too.",
)
PUT_IN_ID_ORDER = change("put-in-id-order", "Put table {table} in id order, and dropped {tensor}.")
KEY_STAYS = change("key-stays", "Table {table} keeps its key, {tensor}. --key gives it another.")
UNTIED = warning(
    "untied",
    "{tensors} were tied, but are stored apart, and any new rows of theirs differ. {advice}",
)
VIEW_STAYS = warning(
    "view-stays",
    "{tensors} is a view of {key!r}, and keeps the old values in a storage of its own.",
)

# Optimizers

COUNTER_STAYS = warning(
    "new-optimizer-needed",
    "{tensors} stays, but the optimizer state beside it has gone. Load the model, and start a new "
    "optimizer.",
)
STATE_BY_POSITION = warning(
    "state-by-position",
    "Table {table} moves to {tensor}, but its optimizer finds state by position. The job must "
    "give it that parameter where it gave {old_key!r}, or the table gets another's state. "
    "Otherwise start a new optimizer.",
)
OTHER_INITIAL_SUM = warning(
    "slot-init-differs",
    "New rows start their accumulators at 0, but the job's Adagrad starts them at {value:g}. "
    "--slot-init accumulators={value} does too.",
)
SNAPSHOT_SLOTS = warning(
    "slots-not-restorable",
    "The slots are stored, but torchsnapshot cannot restore TorchRec's fused optimizer state: "
    "restore the model alone. --drop-slots leaves them out.",
)

# TorchRec on SparseCore

FUSED_STATE_DIFFERS = warning(
    "slot-copies-differ",
    "The fused optimizer's {tensors} differ from the collection's own slots, which are the ones "
    "that train. The collection's are used.",
)
RATES_DROPPED = change(
    "learning-rate-dropped",
    "Dropped the SparseCore collection's learning rates. A plain one has none.",
)
DEFAULT_RATE = warning(
    "learning-rate-default",
    "The stacks get TorchRec's default learning rate, {rate}, and dcp.load puts that in the job. "
    "Call the collection's set_learning_rate after loading, or use --into with a checkpoint of "
    "the job.",
)
RATES_DIFFER = warning(
    "learning-rates-differ", "The source's learning rates differ. Stack {stack!r} gets {tensor}."
)
GROUPS_STALE = warning(
    "param-groups-stale",
    "{tensor} is copied as it is, and still names the old stacks, so the optimizer's "
    "load_state_dict would fail. Load it with save_param_groups(False), and set its learning "
    "rate again.",
)

# Hugging Face folders

FILES_LEFT_OUT = change("files-left-out", "Not copied from {folder}: {files}.")
TRAINER_STATE_LEFT_OUT = warning(
    "new-optimizer-needed",
    "{files} is not copied, since its state is for the old rows. A Trainer that resumes from the "
    "result starts its optimizer afresh, and its learning-rate schedule from the beginning too.",
)
TRAINER_STATE_STALE = warning(
    "stale-state", "{files} is copied as it is, with the old tables' state."
)
CONFIG_STALE = warning("config-stale", "{file} is copied as it is. Update its {fields}.")
TOKENIZER_STALE = warning(
    "stale-vocabulary",
    "The ids of {tables} change, but the tokenizer's {files} is copied as it is, and still gives "
    "the old ids. Save the new tokenizer into the result, and correct any token ids in its "
    "configs.",
)
