"""Stands between the product and the operating system's file operations."""

import builtins
import errno
import os

from reshard.storage import local

_OPERATIONS = ("open", "preadv", "pwrite", "fsync", "replace", "unlink", "mkdir", "rmdir")


class Crash(BaseException):
    """The process is dead: no later operation happens, so nothing gets tidied up."""


class Disk:
    """Records each operation, and fails the one at `position`. Nothing is really synced."""

    def __init__(self, monkeypatch):
        self.log, self._position, self._crashes = [], None, False
        for name in _OPERATIONS:
            real = (lambda _: None) if name == "fsync" else getattr(os, name)
            monkeypatch.setattr(os, name, self._watched(name, real))
        monkeypatch.setattr(local, "open", self._watched("create", builtins.open), raising=False)
        monkeypatch.setattr(local, "_exchange", self._watched("swap", local._exchange))

    def arm(self, position=None, crashes=False):
        self.log, self._position, self._crashes = [], position, crashes

    def _watched(self, name, real):
        def operation(*arguments, **keywords):
            number, subject = len(self.log), arguments[name in ("replace", "swap")]
            self.log.append(
                (name, os.fstat(subject).st_ino if isinstance(subject, int) else subject)
            )
            if self._crashes and number >= self._position:
                raise Crash
            if number == self._position:
                code = errno.ENOSPC if name == "pwrite" else errno.EIO
                raise OSError(code, os.strerror(code))
            return real(*arguments, **keywords)

        return operation
