"""Reshards while TensorFlow restores."""
