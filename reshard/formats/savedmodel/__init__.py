"""A SavedModel as a target. As a source, it is a TensorFlow checkpoint like any other."""

from __future__ import annotations

from reshard.formats.tensorflow import TensorFlow
from reshard.model.output import Output, WriteRequest


class SavedModel(TensorFlow):
    name = "savedmodel"
    serves = True

    @property
    def container(self) -> str:
        return TensorFlow.name

    def recognizes(self, path: str) -> bool:
        return False

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.savedmodel.writer import SavedModelOutput

        return SavedModelOutput(request)


FORMAT = SavedModel()
