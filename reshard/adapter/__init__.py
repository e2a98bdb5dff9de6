"""Reshards while a job restores. The only package that imports a framework, and only on use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reshard.adapter.tensorflow.standalone import TpuEmbeddingV3CheckpointAdapter

__all__ = ["TpuEmbeddingV3CheckpointAdapter"]
_FRAMEWORKS = ("jax", "keras_rs", "torchrec")


def __getattr__(name: str) -> object:
    if name in _FRAMEWORKS:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from reshard.adapter.tensorflow import standalone

    return getattr(standalone, name)
