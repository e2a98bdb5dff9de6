"""The entry point: runs a command, and turns its failure into a message and an exit status."""

from __future__ import annotations

import ctypes
import gc
import os
import signal
import sys
from collections.abc import Sequence

from reshard.cli.flags import build_parser
from reshard.errors import RefusedError, ReshardError

REFUSED, FAILED, INTERRUPTED = 2, 3, 130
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
    """glibc keeps freed memory for each thread, and uploads use hundreds: far beyond --memory."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def _open_closed_streams() -> None:
    """Otherwise the next file that is opened would take a closed stream's place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        name = ("stdin", "stdout", "stderr")[descriptor]
        setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    os.close(descriptor)


def main(argv: Sequence[str] | None = None) -> int:
    from absl import flags

    from reshard.cli import analysis_commands, commands, demo, terminal
    from reshard.cli.flag_files import expand
    from reshard.cli.sentences import condense_error

    command, arguments = None, {}
    try:
        parser = build_parser()
        arguments = vars(parser.parse_args(list(expand(sys.argv[1:] if argv is None else argv))))
        named = arguments.pop("command")
        command = "version" if arguments.pop("version") else named
        if command is None:
            parser.print_help(sys.stderr)
            return REFUSED
        with terminal.logging_to_stderr(flags.FLAGS["verbosity"].value > -1):
            homes = {"demo": demo, "fit": analysis_commands, "diff": analysis_commands}
            status: int = getattr(homes.get(command, commands), command)(**arguments)
            return status
    except ReshardError as error:
        whole = arguments.get("json")
        terminal.complain("error", str(error) if whole else condense_error(str(error)))
        return REFUSED if isinstance(error, RefusedError) else FAILED
    except (OSError, MemoryError) as error:
        terminal.complain("error", _OUT_OF_MEMORY if isinstance(error, MemoryError) else str(error))
        return FAILED
    except KeyboardInterrupt:
        hint = " Run it again with --resume to finish." if command == "convert" else ""
        terminal.complain("error", f"Interrupted.{hint}")
        return INTERRUPTED
