"""Remarks about the tensors that `--with-dense` brings, and about counts of steps."""

from reshard.remarks.core import assumption, change, warning

TAKEN = change("dense-taken", "Took {count:,} other tensors from {path}.")
TRANSPOSED = change(
    "dense-transposed", "Transposed {tensors}, since PyTorch's Linear has a row for each output."
)
CAST = change("dense-cast", "Cast {tensors} to the dtype that the target has.")
RESCALED = change(
    "momentum-rescaled",
    "Rescaled {tensors}, since Keras keeps SGD's momentum times minus the learning rate.",
)
SETTINGS_KEPT = change("settings-kept", "These stay as {path} has them: {tensors}.")
COUNTED = change("counter-moved", "Set the count of steps {tensors} to the source's {steps:,}.")
DEFAULTS_DIFFER = assumption(
    "defaults-differ",
    "Both jobs have the same activations, learning rates and other settings, which the files do "
    "not show. By default, epsilon in {ours} is {our_defaults}, and in {theirs} it is "
    "{their_defaults}. BatchNorm's momentum is 0.99 in Keras and Flax, where PyTorch's 0.1 means "
    "0.9.",
)
ORDER = assumption(
    "optimizer-order",
    "The optimizer of {path} lists the weights in the model's order, as it does by default. "
    "Nothing else shows whose state {tensors} is.",
)
SAME_ORDER = assumption(
    "optimizer-order",
    "The optimizers of the source and of {path} have the same parameters in the same groups. "
    "Nothing shows whose state {tensors} is, as it would if they were given named_parameters().",
)
UNFILLED = warning(
    "dense-unfilled",
    "These have no match in the source, and keep their values from {path}: {names}.{advice}",
)
TWO_MODELS = warning(
    "two-models",
    "Table {table} comes from {key!r}, but {tensors} from the copy of the model that has "
    "{twin!r}. If one copy is a moving average, the result mixes it with the trained weights.",
)
STATE_UNFILLED = warning(
    "dense-state-unfilled",
    "The optimizer state {tensors} has no match in the source, and keeps its values from {path}. "
    "It crosses with weights that pair, where both jobs use Adam, Adagrad or momentum, and both "
    "files show whose state is whose, as Keras's OrbaxCheckpoint and PyTorch's get_state_dict do.",
)
STATE_LEFT_BEHIND = warning(
    "state-left-behind",
    "The optimizer state {tensors} is left behind, since {path} has none for those weights. For a "
    "job that trains on, save that checkpoint after its optimizer has taken a step.",
)
COUNTER_STAYED = warning(
    "counter-stayed",
    "The count of steps {tensors} stays as {path} has it, since {reason}. Adam's bias correction "
    "and schedules read it, so the next updates may differ from the old job's.",
)
