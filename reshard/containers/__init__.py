"""File formats as stores of tensors. A container knows no table, and writes no remark."""
