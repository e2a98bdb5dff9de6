"""Restores the tables of a jax-tpu-embedding job, or the whole job, on any topology."""

from reshard.adapter.jax.jobs import (
    layouts_of,
    load_tables,
    restore_checkpoint,
    restore_state,
    restore_tables,
)

__all__ = ["layouts_of", "load_tables", "restore_checkpoint", "restore_state", "restore_tables"]
