"""Times whole processes beside their baselines, and prints each figure with its target."""

import argparse
import importlib
import json
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path

from tools.benchmarks.harness import Bench

# A subject is a module with a function `run(bench)`, which asks `bench.wants` before each case and
# does no work outside its cases. Some other modules here import a framework.
SUBJECTS = sorted(
    path.stem
    for path in Path(__file__).parent.glob("*.py")
    if "\ndef run(bench" in path.read_text()
)

SHORT = [
    "speed: tmpfs, plain",
    "jax: tmpfs",
    "shuffle: tmpfs",
    "shuffle: gs",
    "shuffle: s3",
    "growth:",
    "vocabulary: 50M",
    "pods: pod, counts",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    add = parser.add_argument
    add("subjects", nargs="*", help=f"of {', '.join(SUBJECTS)} (default: all)")
    add("--list", action="store_true", help="name the chosen cases, and run nothing")
    add("--only", action="append", default=[], help="cases whose name has this text; repeatable")
    add("--skip", action="append", default=[], help="leave out such cases; repeatable")
    add("--short", action="store_true", help="only the main figures")
    add("--repeats", type=int, default=5, help="runs per figure; the best counts")
    add("--scale", type=float, default=1, help="shrinks the sizes, for a trial")
    add("--folder", help="where the files go (default: the temporary folder)")
    add("--inputs", type=Path, help="keep the inputs in this folder, for later runs to reuse")
    add("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    if unknown := set(arguments.subjects) - set(SUBJECTS):
        parser.error(f"unknown subject: {', '.join(unknown)}")
    return arguments


def run_subject(subject: str, bench: Bench) -> None:
    importlib.import_module(f"tools.benchmarks.{subject}").run(bench)


def choose(arguments: argparse.Namespace, bench: Bench) -> list[str]:
    """Returns names such as "speed: disk, DLRM", in the order of the texts that chose them."""
    names = []
    for subject in arguments.subjects or SUBJECTS:
        run_subject(subject, asking := replace(bench, offered=[]))
        names += [f"{subject}: {case}" for case in asking.offered]
    chosen = []
    for text in [*SHORT * arguments.short, *arguments.only] or [""]:
        if not (matching := [name for name in names if text in name]):
            raise SystemExit(f"No case has {text!r} in its name. --list names them.")
        chosen += [name for name in matching if not any(map(name.count, arguments.skip))]
    return list(dict.fromkeys(chosen))


def main() -> None:
    arguments, figures, failed = parse_arguments(), [], []
    with tempfile.TemporaryDirectory(prefix="reshard-bench-", dir=arguments.folder) as top:
        inputs = (arguments.inputs or Path(top, "inputs")).resolve()
        common = Bench(Path(top), inputs, arguments.repeats, arguments.scale)
        for name in choose(arguments, common):
            print(f"== {name}", flush=True)
            if arguments.list:
                continue
            subject, case = name.split(": ", 1)
            started = time.perf_counter()
            with tempfile.TemporaryDirectory(dir=top) as folder:
                bench = replace(common, folder=Path(folder).resolve(), case=case, figures=[])
                try:
                    run_subject(subject, bench)
                except Exception:
                    traceback.print_exc()
                    failed.append(name)
            print(f"   took {time.perf_counter() - started:.0f} s", flush=True)
            figures += [{"subject": subject, **figure} for figure in bench.figures]
            if arguments.json:
                arguments.json.write_text(json.dumps(figures, indent=1) + "\n")
    if failed:
        sys.exit("These cases failed:\n" + "\n".join(failed))


main()
