"""A TensorFlow checkpoint with all that its reader found out, which a rewrite needs again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from reshard.containers.bundle.reader import Bundle
from reshard.conventions.tensorflow.embeddings import EmbeddingObject
from reshard.conventions.tensorflow.graph import Graph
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

    @cached_property
    def variable_names(self) -> Mapping[str, str]:
        """What its program called each variable, by key."""
        graph = Graph(self.graph or b"", self.path)
        return {key: graph.full_name(node) for key, node in graph.variables().items()}
