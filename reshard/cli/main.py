"""The entry point: runs a command, and turns its failure into a message and an exit status."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal
import sys
from collections.abc import Sequence

from reshard.cli import terminal
from reshard.errors import RefusedError, ReshardError, StorageError, StrictError

FAILED_GATE, REFUSED, FAILED, INTERRUPTED = 1, 2, 3, 130
_M_ARENA_MAX = -8
_OUT_OF_MEMORY = (
    "Out of memory. Try a smaller --memory. That flag does not bound the plan, which grows with "
    "the cores and with the tables in one stack (see --no-stacking)."
)


def run() -> None:
    # NumPy's linear algebra goes unused, and starting its threads takes time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Plans are many small objects with few cycles, which frequent collections only walk over.
    gc.set_threshold(200_000)
    _share_one_heap()
    # A pre-empted machine sends SIGTERM. Like Ctrl-C, it lets the journal catch up first.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _open_closed_streams()
    status = main()
    # The interpreter would otherwise walk over every object once more as it ends.
    gc.freeze()
    sys.exit(status)


def _share_one_heap() -> None:
    """Makes all threads allocate from one heap.

    glibc otherwise keeps freed memory for each of the hundreds that upload, far beyond --memory.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def _open_closed_streams() -> None:
    """Points closed standard streams at /dev/null, so that no file takes their descriptors."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        name = ("stdin", "stdout", "stderr")[descriptor]
        setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    os.close(descriptor)


def main(argv: Sequence[str] | None = None) -> int:
    from absl import flags

    from reshard.cli import commands, flag_files, parser

    words, command = list(sys.argv[1:] if argv is None else argv), None
    try:
        words = list(flag_files.expand(words))
        arguments = parser.parse(words)
        command = arguments.pop("command")
        with terminal.logging_to_stderr(flags.FLAGS["verbosity"].value > -1):
            status: int = getattr(commands, command)(**arguments)
            return status
    except ReshardError as error:
        failure, status = error, REFUSED if isinstance(error, RefusedError) else FAILED
    except OSError as error:
        failure, status = StorageError(str(error)), FAILED
    except MemoryError:
        failure, status = ReshardError(_OUT_OF_MEMORY, code="out-of-memory"), FAILED
    except KeyboardInterrupt:
        hint = " Run it again with --resume to finish." if command == "convert" else ""
        failure, status = ReshardError(f"Interrupted.{hint}", code="interrupted"), INTERRUPTED
    return _fail(failure, status, as_json="--json" in words)


def _fail(error: ReshardError, status: int, as_json: bool) -> int:
    """Tells of the error, and returns the exit status."""
    report, message = error.report if isinstance(error, StrictError) else None, str(error)
    if report is not None:
        # The command ran to its end, and has shown the warnings that the later lines repeat.
        status, message = FAILED_GATE, message.partition("\n")[0]
    terminal.complain("error", message if as_json else terminal.with_short_lists(message))
    if as_json:
        fields = {} if report is None else report.to_dict()
        failure = {"code": error.code, "message": str(error), "exit_status": status}
        with contextlib.suppress(OSError):
            terminal.say_json({**fields, "error": failure})
    return status
