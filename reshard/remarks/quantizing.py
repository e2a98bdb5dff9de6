"""Remarks on quantized tables."""

from reshard.remarks.core import assumption, change, warning

QUANTIZED = change("quantized", "Quantized table {table} from {old} to {quantizer}.")
WIDTH_ASSUMED = assumption(
    "quantized-width",
    "{tensor} does not show its width, so it is taken for {quantizer} rows of {width} values.",
)
NOT_TORCHREC = warning(
    "not-a-torchrec-table",
    "{tensor} now holds quantized rows that only TorchRec's inference modules can look up, and "
    "its key is not one of theirs. The model that saved it cannot use it.",
)
