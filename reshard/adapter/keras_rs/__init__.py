"""Restores the tables of a keras-rs layer, or a whole Keras model, on any topology."""

from reshard.adapter.keras_rs.callbacks import RecordLayouts
from reshard.adapter.keras_rs.models import restore_model
from reshard.adapter.keras_rs.tables import layouts_of, optimizers_of, restore_tables

__all__ = ["RecordLayouts", "layouts_of", "optimizers_of", "restore_model", "restore_tables"]
