"""Compares checkpoints, with index arithmetic of its own so as not to repeat the mover's."""
