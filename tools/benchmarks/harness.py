"""Measures whole processes. Linux only, since it reads /proc."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30
ROOT = Path(__file__).resolve().parents[2]
RESHARD = str(Path(sys.executable).with_name("reshard-checkpoint"))
# Users' installations have their bytecode cached.
ENVIRONMENT = {name: value for name, value in os.environ.items() if "WRITEBYTECODE" not in name}
ENVIRONMENT |= {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu"}
ENVIRONMENT |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}

DEMO = ROOT / "reshard/cli/demo_checkpoint/ckpt-1000"
NO_DEMO_TABLES = [f"--drop={name}" for name in ("country", "item", "query", "user")]
CAPPED = ["sh", "-c", 'ulimit -v 1048576 && exec "$@"', "sh"]
"""Put before a command, it limits the command's address space to 1 GiB."""
_TMPFS = "/dev/shm"

Command = Sequence[object]


@dataclass(frozen=True)
class Sample:
    seconds: float
    peak_mib: float
    bytes_read: int
    output: str
    cpu_seconds: float = 0


def measure(command: Command, environment: Mapping[str, str] | None = None) -> Sample:
    """A child's peak memory starts at its parent's, so keep big arrays out of this process."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=output,
            stderr=errors,
            cwd=ROOT,
            env={**ENVIRONMENT, **(environment or {})},
        )
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        seconds = time.perf_counter() - started
        bytes_read = int(Path(f"/proc/{process.pid}/io").read_text().split()[1])
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{output.read()}{errors.read()[-4000:]}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Sample(seconds, usage.ru_maxrss / 1024, bytes_read, output.read(), cpu_seconds)


def peer_python(name: str) -> Path:
    """Returns the Python of the environment .venv-NAME, which is made if it is missing."""
    python = Path(sys.prefix).with_name(f".venv-{name}") / "bin/python"
    if not python.exists():
        own = ROOT / f"tests/peers/{name}/setup"
        subprocess.run([own] if own.exists() else [ROOT / "tools/setup", name], check=True)
    return python


def write_tables(folder: Path, shapes: Mapping[str, tuple[int, int]], *flags: str) -> Path:
    """Writes new Adagrad tables for 8 devices of 4 cores, with `convert` and no framework."""
    tables = [f"--add={name}={rows}x{width}" for name, (rows, width) in shapes.items()]
    target = ["--to=v5p-16", "--batch-size=128", *flags]
    measure([RESHARD, "convert", DEMO, f"{folder}/", *NO_DEMO_TABLES, *tables, *target])
    return folder


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@dataclass
class Bench:
    """What one case runs with. A bench with no case only collects the names of the cases."""

    folder: Path
    inputs: Path
    repeats: int
    scale: float
    case: str = ""
    offered: list[str] = field(default_factory=list)
    figures: list[dict[str, object]] = field(default_factory=list)

    @property
    def out(self) -> Path:
        """Where a measured command writes. It is emptied before each run."""
        return self.folder / "out"

    @contextlib.contextmanager
    def on_tmpfs(self) -> Iterator["Bench"]:
        """Yields a bench whose folder is in memory, and which adds to the same figures."""
        with tempfile.TemporaryDirectory(prefix="reshard-bench-", dir=_TMPFS) as folder:
            yield replace(self, folder=Path(folder))

    def wants(self, case: str) -> bool:
        self.offered.append(case)
        return case == self.case

    def input(self, name: str, write: Callable[[Path], object]) -> Path:
        """Returns a folder that `write` has filled, once for all cases. No case may change it."""
        folder, finished = self.inputs / name, self.inputs / f"{name}.finished"
        if not finished.exists():
            shutil.rmtree(folder, ignore_errors=True)
            self.inputs.mkdir(parents=True, exist_ok=True)
            write(folder)
            finished.touch()
        return folder

    def nearby(self, source: Path) -> Path:
        """Returns an input on this bench's file system, where it may have to be copied."""
        if source.stat().st_dev == self.folder.stat().st_dev:
            return source
        return shutil.copytree(source, self.folder / source.name)

    def clear(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()
        os.sync()

    def copy(self, source: Path) -> Command:
        """Returns the baseline: `cp` + `sync` of a folder."""
        return ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', source, self.out]

    def once(self, command: Command | Callable[[], Sample]) -> Sample:
        self.clear()
        return command() if callable(command) else measure(command)

    def race(self, *commands: Command | Callable[[], Sample], repeats: int = 0) -> list[Sample]:
        """Repeats each command. For each: the shortest time, and the most memory.

        In a virtual machine, `cp` is up to five times as slow unless the run before it has just
        freed its pages. So a median would flatter us, and the commands do not take turns.
        The last command's files are left in `out`, to be checked.
        """
        runs = range(repeats or self.repeats)
        series = [[self.once(command) for _ in runs] for command in commands]
        return [
            Sample(
                min(sample.seconds for sample in samples),
                max(sample.peak_mib for sample in samples),
                max(sample.bytes_read for sample in samples),
                samples[-1].output,
                min(sample.cpu_seconds for sample in samples),
            )
            for samples in series
        ]

    def report(
        self,
        case: str,
        value: float,
        unit: str,
        detail: str = "",
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        missed = (at_most is not None and value > at_most) or (
            at_least is not None and value < at_least
        )
        bar = f"at least {at_least:g}" if at_least is not None else ""
        bar = f"at most {at_most:g}" if at_most is not None else bar
        verdict = f"[{bar}: {'MISSED' if missed else 'met'}]" if bar else ""
        print(f"{case}: {value:,.2f} {unit} {verdict} {detail}", flush=True)
        figure = {"case": case, "value": round(value, 3), "unit": unit, "bar": bar}
        self.figures.append(figure | {"missed": missed, "detail": detail})

    def against_copy(self, case: str, source: Path, command: Command, at_most: float) -> Sample:
        copy, ours = self.race(self.copy(source), command)
        self.report_against(case, ours, copy, at_most)
        return ours

    def report_against(self, case: str, ours: Sample, copy: Sample, at_most: float | None) -> None:
        detail = f"{ours.seconds:.2f} s against {copy.seconds:.2f} s, {ours.peak_mib:.0f} MiB"
        detail += f"; CPU {ours.cpu_seconds:.2f} s against {copy.cpu_seconds:.2f} s"
        self.report(case, ours.seconds / copy.seconds, "x cp + sync", detail, at_most)
