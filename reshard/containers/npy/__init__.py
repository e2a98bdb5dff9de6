"""NumPy's `.npy` files."""
