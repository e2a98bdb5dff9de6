"""PyTorch's checkpoint formats, read and written without PyTorch."""
