"""The entry point: runs a command, and turns its failure into a message and an exit status."""

from __future__ import annotations

import gc
import os
import signal
import sys
from collections.abc import Sequence

from reshard.cli.flags import build_parser
from reshard.errors import RefusedError, ReshardError

REFUSED, FAILED, INTERRUPTED = 2, 3, 130


def run() -> None:
    # NumPy's linear algebra goes unused, and starting its threads takes time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Plans are many small objects with few cycles, which frequent collections only walk over.
    gc.set_threshold(200_000)
    # A pre-empted machine sends SIGTERM. Like Ctrl-C, it lets the journal catch up first.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())


def main(argv: Sequence[str] | None = None) -> int:
    from absl import flags

    from reshard.cli import commands, demo, terminal

    parser = build_parser()
    try:
        arguments = vars(parser.parse_args(flags.FLAGS.read_flags_from_files(_words(argv))))
    except flags.Error as error:
        terminal.complain("error", str(error))
        return REFUSED
    command = "version" if arguments.pop("version") else arguments["command"]
    del arguments["command"]
    if command is None:
        parser.print_help(sys.stderr)
        return REFUSED
    try:
        with terminal.logging_to_stderr(flags.FLAGS["verbosity"].value > -1):
            status: int = getattr(demo if command == "demo" else commands, command)(**arguments)
            sys.stdout.flush()
            return status
    except ReshardError as error:
        terminal.complain("error", str(error))
        return REFUSED if isinstance(error, RefusedError) else FAILED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (OSError, MemoryError) as error:
        terminal.complain("error", str(error) or "Out of memory. Try a smaller --memory.")
        return FAILED
    except KeyboardInterrupt:
        hint = " Run it again with --resume to finish." if command == "convert" else ""
        terminal.complain("error", f"Interrupted.{hint}")
        return INTERRUPTED


def _words(argv: Sequence[str] | None) -> list[str]:
    return list(sys.argv[1:] if argv is None else argv)
