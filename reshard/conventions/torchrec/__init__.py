"""How TorchRec names tables and their state, and stacks them on SparseCore."""
