"""Remarks about whether a job will run on a slice, and about the health of a checkpoint."""

from reshard.remarks.core import assumption, warning

DOES_NOT_FIT = warning(
    "does-not-fit",
    "The tables do not fit on {slice}: with their slots they take {needed} of each device, and a "
    "{generation} device has {hbm} of HBM. {advice}",
)
STACK_TOO_LONG = warning(
    "too-many-rows",
    "The stack of {tables} has {rows:,} rows. The job numbers a stack's rows in int32, so from "
    "2,147,483,648 on it looks up wrong rows or stops. Split the tables into smaller groups: in "
    "the job, {advice}; here, give each group with --stack A,B, or use --no-stacking.",
)
TABLE_TOO_LONG = warning(
    "too-many-rows",
    "Table {table} has {rows:,} rows with its padding. The job numbers them in int32, so it needs "
    "fewer than 2,147,483,648. Split it into several tables, or hash its ids to fewer rows.",
)
CORES_REFUSED = warning(
    "cores-refused",
    "{slice} has {cores:,} SparseCores, and the input preprocessing of TensorFlow and JAX refuses "
    "a number that is not a power of two.",
)
RETUNE_LIMITS = warning(
    "retune-limits",
    "The job's id limits (max_ids_per_partition and the like) need retuning, since {reason}. With "
    "limits that are too low it drops ids or stops. {stored}`reshard-checkpoint fit --ids FILE` "
    "computes them from a sample of ids.",
)
IDS_MISSING = warning(
    "ids-missing",
    "--ids: {path} has no ids for {names}. A stack with no ids gets no limits, and one with only "
    "some of its ids gets limits that are too low.",
)
COLUMNS_NOT_COUNTED = warning(
    "ids-not-counted",
    "--ids: no table or stored feature is named {names}, so those columns are not counted. To say "
    "that a feature looks up table T, name it T/FEATURE.",
)
FILES_NOT_COUNTED = warning(
    "ids-not-counted",
    "--ids: these files in {folder} are not Parquet, so any ids in them are not counted: {files}.",
)
LIMITS_MIXED = warning(
    "limits-mixed",
    "{folder} also holds the statistics of a job's other processes, which an FDO client mixes "
    "with these. Use an empty folder for --write-limits.",
)
FRAMEWORK_ASSUMED = assumption("framework-assumed", "The job is TensorFlow's (--format).")
GENERATION_ASSUMED = assumption(
    "generation-assumed",
    "The devices are {generation}'s: no TPU with {cores} cores per device has more memory (--to).",
)
BATCH_IMPLIED = assumption(
    "batch-assumed",
    "On {slice} a batch has {samples:,} samples on all devices together, as the stored batch "
    "implies (--batch-size, which is per device).",
)
LENGTH_ASSUMED = assumption(
    "length-assumed",
    "Table {table} is in a sequence collection with max_seq_len={length}, as the shape of its ids "
    "implies (--ids). A greater length needs higher limits.",
)
HEADROOM = assumption(
    "headroom",
    "The suggested limits add {percent:g}% to what the sample needs, so they are {factor:g} times "
    "as large (--headroom).",
)

NOT_FINITE = warning("not-finite", "{subject} has {cells}, first in {rows}.")
NOT_FINITE_IN = warning("not-finite", "{subject} has {cells} in {path}.")
NOT_FINITE_TENSOR = warning("not-finite", "Tensor {tensor} has {cells}.")
NOT_FINITE_AFTER_CAST = warning(
    "not-finite",
    "After the cast, {subject} has {values} not finite (NaN or infinite). "
    "`reshard-checkpoint inspect --stats` finds the rows.",
)
SLOT_NOT_COMPARED = warning(
    "not-compared",
    "Slot {slot!r} of {tables} is only in the {which} checkpoint, so it is not compared.",
)
TENSORS_NOT_COMPARED = warning(
    "not-compared",
    "These tensors are not compared, since only one checkpoint has them or their shapes do not "
    "match: {tensors}.",
)
ONLY_DENSE_DIFFERS = warning(
    "dense-differs", "The tables are equal, but these other tensors differ: {tensors}."
)
UNREADABLE = warning("tables-unreadable", "{reason}")
UNTOUCHED_IS_A_BOUND = assumption(
    "untouched-bound",
    "The count of untouched rows is an upper bound, since a small gradient leaves no trace in a "
    "slot. Do not prune by it: `reshard-checkpoint diff` against an early checkpoint counts the "
    "rows that changed.",
)
JUMP = warning(
    "jump",
    "Table {table} jumped at step {step}: its relative change is {change:.3g}, and its median over "
    "the run is {usual:.3g}.",
)
STEP_SKIPPED = warning("step-skipped", "{path} cannot be read, so it is left out. {reason}")
