"""A TensorFlow checkpoint with all that its reader found out, which a rewrite needs again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from reshard.containers.bundle.reader import Bundle
from reshard.conventions.tensorflow.embeddings import EmbeddingObject
from reshard.conventions.tensorflow.slots import OptimizerState
from reshard.model.checkpoint import Checkpoint


@dataclass(frozen=True, eq=False, kw_only=True)
class BundleCheckpoint(Checkpoint):
    bundle: Bundle
    graph: bytes | None
    """The serialized object graph. None in a name-based checkpoint."""
    embeddings: Mapping[str, EmbeddingObject]
    not_understood: Mapping[str, str]
    """Why an embedding is stored in no known way, by its path."""
    optimizer_state: OptimizerState
