"""Runs one target under libFuzzer, or with no arguments lists the targets. See tools/fuzz."""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

logging.disable(logging.WARNING)
with tempfile.TemporaryDirectory(prefix="reshard-fuzz-") as folder:
    # Formats load on first use, so the hook has to be there while the targets are made.
    with atheris.instrument_imports(include=["reshard"] if sys.argv[1:] else ["none"]):
        from tests.support import fuzzing

        targets = fuzzing.targets(Path(folder))
        if not sys.argv[1:]:
            print(*targets)
            sys.exit()
        name, corpus, *flags = sys.argv[1:]
        seed, run = targets[name]
        run(seed)
    (Path(corpus) / "seed").write_bytes(seed)
    atheris.Setup([sys.argv[0], corpus, *flags], run)
    atheris.Fuzz()
