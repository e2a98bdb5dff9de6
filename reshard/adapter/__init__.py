"""Reshards while a job restores. The only package that imports a framework, and only on use."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reshard.adapter.tensorflow.standalone import TpuEmbeddingV3CheckpointAdapter

__all__ = ["TpuEmbeddingV3CheckpointAdapter"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from reshard.adapter.tensorflow import standalone

    return getattr(standalone, name)
