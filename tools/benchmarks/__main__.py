"""Times whole processes beside their baselines, and prints each figure with its target."""

import argparse
import importlib
import json
import tempfile
from pathlib import Path

from tools.benchmarks.harness import Bench

# A subject is a module with a function `run(bench)`. Some others here import a framework.
SUBJECTS = sorted(
    path.stem
    for path in Path(__file__).parent.glob("*.py")
    if "\ndef run(bench" in path.read_text()
)

# What --short runs: subjects, each with the text that its cases have.
SHORT = [
    ("speed", "tmpfs, plain"),
    ("jax", "compressed"),
    ("shuffle", "tmpfs"),
    ("shuffle", "gs, "),
    ("growth", ""),
    ("vocabulary", "50M tokens"),
    ("pods", "counts"),
    ("shuffle", "20 GiB"),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    parser.add_argument("subjects", nargs="*", help=f"of {', '.join(SUBJECTS)} (default: all)")
    parser.add_argument("--folder", help="where the files go (default: the temporary folder)")
    parser.add_argument("--repeats", type=int, default=5, help="runs per figure; the best counts")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the sizes, for a trial")
    parser.add_argument("--only", default="", help="only the cases whose name has this text")
    parser.add_argument(
        "--short", action="store_true", help="the main figures, in about 12 minutes"
    )
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    if unknown := set(arguments.subjects) - set(SUBJECTS):
        parser.error(f"unknown subject: {', '.join(unknown)}")
    figures = []
    chosen = [(subject, arguments.only) for subject in arguments.subjects or SUBJECTS]
    for subject, only in SHORT if arguments.short else chosen:
        print(f"== {subject}", flush=True)
        with tempfile.TemporaryDirectory(prefix="reshard-bench-", dir=arguments.folder) as folder:
            bench = Bench(Path(folder), arguments.repeats, arguments.scale, only)
            importlib.import_module(f"tools.benchmarks.{subject}").run(bench)
        figures += [{"subject": subject, **figure} for figure in bench.figures]
        if arguments.json:
            arguments.json.write_text(json.dumps(figures, indent=1) + "\n")


main()
