"""Scratch space for work that has no destination to put it beside: comparisons and restores."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence

import numpy as np
from typing_extensions import Self

from reshard.model.output import OutputFile
from reshard.model.tensor import Tensor
from reshard.plan.scratch_passes import Scratch
from reshard.plan.work import Plan
from reshard.storage import local

_DISK_SHARE = 3 / 4


class TemporaryScratch(Scratch):
    """Uses up to `memory` bytes of memory, and then a temporary folder, made on demand."""

    def __init__(self, memory: int = 0) -> None:
        super().__init__("")
        self._memory, self._promised = memory, 0
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._temporary:
            self._temporary.cleanup()

    def path(self, name: str) -> str:
        with local.reporting("create", "a temporary folder"):
            self._temporary = self._temporary or tempfile.TemporaryDirectory(prefix="reshard-")
        return f"{self._temporary.name}/{name}"

    def start_over(self) -> None:
        super().start_over()
        self._promised = 0

    def reserve(self, nbytes: int) -> bool:
        if nbytes > self._memory:
            try:
                free = shutil.disk_usage(tempfile.gettempdir()).free
            except OSError:
                return False
            if self._promised + nbytes > free * _DISK_SHARE:
                return False
            self._promised += nbytes
        return True

    def allocate(
        self, dtype: str, width: int, heights: Sequence[int]
    ) -> tuple[Tensor, list[OutputFile]]:
        shape = (sum(heights), width)
        size = shape[0] * width * np.dtype(dtype).itemsize
        if size > self._memory:
            return super().allocate(dtype, width, heights)
        self._memory -= size
        name = self.new_name()
        return Tensor.in_memory(name, np.empty(shape, dtype)), []

    def create_files(self, plan: Plan) -> bool:
        """Makes the empty files that the plan will fill. Returns whether there are any."""
        files = [file for phase in plan.phases for file in phase.files]
        for file in files:
            local.create(file.path, file.size)
        return bool(files)
