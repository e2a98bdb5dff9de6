"""TensorFlow's embeddings, and the layers that hold one."""

from __future__ import annotations

from typing import Any

from reshard.adapter.tensorflow import job
from reshard.layout.table import TableLayout


def layouts_of(layer: Any) -> list[TableLayout]:
    return job.from_messages(layer.embedding_layouts.values()) if job.is_sharded(layer) else []
