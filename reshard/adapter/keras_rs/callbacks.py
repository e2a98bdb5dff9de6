"""Makes a keras-rs job record its layouts inside each checkpoint that it saves.

A record beside the checkpoint could outlive it, and would then describe a later save from another
slice. One inside it appears and disappears with the rows that it describes.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import keras
from keras.src.saving import saving_lib

from reshard.adapter.keras_rs.tables import (
    embedding_layers,
    layouts_of,
    optimizers_of,
    tensorflow_embedding,
)
from reshard.conventions.keras_rs.names import in_variable_order
from reshard.conventions.keras_rs.numbered_variables import DescribedStack
from reshard.conventions.keras_rs.orbax_trees import RECORD_KEY
from reshard.errors import RefusedError
from reshard.formats.keras.note import ATTRIBUTE, Note
from reshard.formats.orbax.layouts import encode_note
from reshard.layout.table import TableLayout

_NOTES: weakref.WeakKeyDictionary[Any, Note] = weakref.WeakKeyDictionary()
"""The note of each Keras file that is being saved. A model's layers add to it one by one."""


class RecordLayouts(keras.callbacks.Callback):  # type: ignore[misc]
    """Records the layouts of a model's tables with each save, so that no flag is needed to read it.

    From the start of `fit`, or from a call of `set_model`, this covers every `.weights.h5`,
    `.weights.json` and `.keras` that the model saves. Keras's own loaders ignore the record.

    Args:
        *savers: The job's `keras.callbacks.OrbaxCheckpoint`, or keras-rs's checkpoint callback or
            manager, whose steps then have the record too.
    """

    def __init__(self, *savers: Any) -> None:
        super().__init__()
        for saver in savers:
            _record_in_orbax(saver)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        for layer in embedding_layers(model):
            layer.save_own_variables = functools.partial(_save_with_note, layer)


def _saved_layouts(layer: Any) -> list[TableLayout]:
    """Returns the layouts of the stacks that Keras saves, which on TensorFlow are none."""
    return layouts_of(layer) if layer.built and tensorflow_embedding(layer) is None else []


def _save_with_note(layer: Any, store: Any) -> None:
    type(layer).save_own_variables(layer, store)
    if isinstance(store, saving_lib.H5IOStore) and (layouts := _saved_layouts(layer)):
        optimizers = optimizers_of(layer)
        note = _NOTES.setdefault(store, Note(by_job=True))
        note.stacks[store._h5_entry_path] = [
            DescribedStack(stack, optimizers[stack[0].name]) for stack in in_variable_order(layouts)
        ]
        # In a sharded set, the note of the last file that has one is the one that counts.
        store.h5_file.attrs[ATTRIBUTE] = note.serialize()


def _record_in_orbax(saver: Any) -> None:
    """Wraps the methods through which a saver hands a step to Orbax."""
    manager = getattr(saver, "_checkpoint_manager", saver)
    if hasattr(saver, "checkpointer"):
        for method in ("save_checkpointables", "save_checkpointables_async"):
            _add_record(saver.checkpointer, method, lambda: saver.model)
    elif hasattr(manager, "save_state"):
        _add_record(manager, "save", lambda: manager._model)
    elif not isinstance(saver, keras.callbacks.ModelCheckpoint):
        raise RefusedError(
            f"RecordLayouts cannot record in what a {type(saver).__name__} saves. Give it a "
            "keras.callbacks.OrbaxCheckpoint or keras-rs's checkpoint callback or manager. "
            "Keras's own files need no argument."
        )


def _add_record(owner: Any, method: str, get_model: Callable[[], Any]) -> None:
    save = getattr(owner, method)

    @functools.wraps(save)
    def save_with_record(*arguments: Any, custom_metadata: Any = None, **keywords: Any) -> Any:
        layers = embedding_layers(get_model())
        # Orbax knows a layer only by its name, so two of one name cannot be recorded.
        uses = Counter(layer.name for layer in layers)
        layouts = {layer.name: _saved_layouts(layer) for layer in layers if uses[layer.name] == 1}
        if any(layouts.values()):
            custom_metadata = {**(custom_metadata or {}), RECORD_KEY: encode_note(layouts).decode()}
        return save(*arguments, custom_metadata=custom_metadata, **keywords)

    setattr(owner, method, save_with_record)
