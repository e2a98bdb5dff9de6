"""Writes a job's layouts to a file, and gives a job those of a file or a checkpoint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reshard import formats, storage
from reshard.adapter.layers import adapter_for
from reshard.errors import RefusedError, suggestion
from reshard.layout import messages
from reshard.layout.file import ANY_EMBEDDING, format_layouts
from reshard.layout.table import TableLayout
from reshard.resolve.sources import read_checkpoint, read_layouts_file
from reshard.storage import PathLike

_KINDS = {"json": "json", "pb": "binary", "binpb": "binary"}


def export_layouts(embedding: Any, path: PathLike) -> None:
    """Writes the layouts of any framework's SparseCore layer as a file for `--layouts`.

    `embedding` may also map the paths of several embeddings in a checkpoint to them. The file is
    JSON if its name ends in .json, binary for .pb and .binpb, and otherwise text.
    """
    layers = (
        embedding if isinstance(embedding, Mapping) and embedding else {ANY_EMBEDDING: embedding}
    )
    layouts = {place: adapter_for(layer).layouts_of(layer) for place, layer in layers.items()}
    for place, group in layouts.items():
        if not any(layout.topology for layout in group):
            raise RefusedError(
                f"This {type(layers[place]).__name__} has no SparseCore layouts, as a "
                "TPUEmbeddingV2 has. For a model with plain tables, convert --to unsharded."
            )
    file = storage.normalize(path)
    kind = _KINDS.get(file.rpartition(".")[2].lower(), "text")
    storage.put(file, format_layouts(layouts, kind, _optimizers(layers.values())))
    storage.remove_old_drafts(file.rpartition("/")[0])


def _optimizers(layers: Iterable[Any]) -> dict[str, str]:
    """Returns each table's optimizer, where its adapter tells it. A Keras file does not."""
    found: dict[str, str] = {}
    for layer in layers:
        if optimizers_of := getattr(adapter_for(layer), "optimizers_of", None):
            for table, name in optimizers_of(layer).items():
                # The file cannot tell two tables of one name apart.
                found[table] = name if found.get(table, name) == name else ""
    return found


def load_layouts(path: PathLike, embedding: str | None = None) -> dict[str, Any]:
    """Returns the layouts in a checkpoint or a file, by table, for `TableConfig(layout=...)`.

    `embedding` selects one of several. Without it, a name that two of them have is `PATH:table`.
    """
    from reshard.adapter.tensorflow.internals import LayoutMessage

    found = _read(storage.normalize(path))
    if embedding is not None and list(found) != [ANY_EMBEDDING]:
        if embedding not in found:
            raise RefusedError(
                f"{path} has no sharded embedding {embedding!r}. {suggestion(embedding, found)}"
            )
        found = {embedding: found[embedding]}
    uses = Counter(layout.name for layouts in found.values() for layout in layouts)
    return {
        layout.name
        if uses[layout.name] == 1
        else f"{place}:{layout.name}": LayoutMessage.FromString(
            messages.to_message(layout).SerializeToString()
        )
        for place, layouts in found.items()
        for layout in layouts
    }


def _read(path: str) -> Mapping[str, Sequence[TableLayout]]:
    if storage.stat(path) and not formats.is_checkpoint(path):
        return read_layouts_file(path).by_embedding
    checkpoint = read_checkpoint(path)
    checkpoint.require_readable()
    sharded = {
        place: layouts for place, layouts in checkpoint.layouts().items() if layouts[0].topology
    }
    if not sharded:
        raise RefusedError(
            f"{checkpoint.path} has no SparseCore layouts, since none of its tables is sharded. "
            "Convert it to the job's slice first, or restore it with reshard.register()."
        )
    return sharded
