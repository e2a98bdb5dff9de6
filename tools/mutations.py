"""Plants one bug at a time in a copy of the project, and checks that the main suite goes red.

Run it with .venv-dev/bin/python.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# The bug, its file, the right text, the wrong text, and the tests that should notice first.
MUTATIONS = [
    (
        "flip the rotation's sign",
        "layout/table.py",
        "stride * lane + self.rotation",
        "stride * lane - self.rotation",
        "engine/test_mover.py",
    ),
    (
        "flip the rotation's sign for small tables",
        "layout/table.py",
        "np.arange(self.cores) - self.rotation",
        "np.arange(self.cores) + self.rotation",
        "formats/tensorflow",
    ),
    (
        "shift an offset",
        "layout/table.py",
        "self.offset + depth)\n",
        "max(0, self.offset - 1) + depth)\n",
        "engine/test_mover.py",
    ),
    (
        "skip a slot",
        "conventions/tensorflow/embeddings.py",
        "for slot, tensor in in_order if tensor}",
        'for slot, tensor in in_order if tensor and slot != "linears"}',
        "formats/tensorflow",
    ),
    (
        "skip the checksums of data",
        "engine/run.py",
        "require_intact(self._plan.checked, self.read, self.written)",
        "pass",
        "api",
    ),
    (
        "skip the checksum of the index",
        "containers/bundle/sstable.py",
        "!= checksum:",
        "< 0:",
        "test_damage.py",
    ),
    (
        "forget the batch size",
        "conventions/tensorflow/stacking.py",
        "batch_per_core=batch",
        "batch_per_core=0",
        "formats/tensorflow",
    ),
    (
        "skip the sync",
        "engine/sinks.py",
        "local.sync(path, uncache)",
        "pass",
        "engine/test_faults.py",
    ),
    (
        "resume another plan",
        "engine/journal.py",
        'header["plan"] != plan',
        "False",
        "engine/test_resume.py",
    ),
    (
        "name any row that differs",
        "compare/differences.py",
        "return min(filter(None, (first, second))",
        "return max(filter(None, (first, second))",
        "engine/test_mover.py",
    ),
    (
        "take a chunk's cores in any order",
        "plan/decoding.py",
        "sorted(group, key=lambda pair: pair[0])",
        "group",
        "plan/test_decoding.py",
    ),
    (
        "trust the scratch files of a shuffle",
        "plan/build.py",
        "[*checker.checked, *scratch.extents]",
        "checker.checked",
        "plan/test_shuffling.py",
    ),
    (
        "compare nothing",
        "compare/differences.py",
        "if np.array_equal(ours.view(words), theirs.view(words)):",
        "if True:",
        "engine/test_mover.py",
    ),
    (
        "leave the new columns of a wider table as they are",
        "engine/row_transform.py",
        "if move.kept_width < width:",
        "if False:",
        "engine/test_mover.py",
    ),
]


def goes_red(file: str, right: str, wrong: str, tests: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("reshard", "tests", "docs"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "reshard", file)
        if path.read_text().count(right) != 1:
            raise SystemExit(f"{file} no longer has {right!r} just once. Update this list.")
        path.write_text(path.read_text().replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-q", "-x", f"tests/{tests}"]
        return subprocess.run(command, cwd=folder, capture_output=True).returncode == 1


def main() -> int:
    for tests in sorted({mutation[-1] for mutation in MUTATIONS}):
        if goes_red("errors.py", "class ReshardError", "class ReshardError", tests):
            raise SystemExit(f"tests/{tests} fails even with no bug planted.")
    survivors = 0
    for bug, *mutation in MUTATIONS:
        red = goes_red(*mutation)
        print(f"{bug}: {'caught' if red else 'NOT CAUGHT'}", flush=True)
        survivors += not red
    return survivors


if __name__ == "__main__":
    sys.exit(main())
