"""Safetensors files, and sets of them."""
