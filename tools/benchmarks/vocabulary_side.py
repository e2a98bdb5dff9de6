"""The steps of the vocabulary benchmark that need a process of their own."""

import sys
import time
from pathlib import Path

import numpy as np

WIDTH = 8


def write(folder: Path, tokens: str) -> None:
    """A tenth of the tokens are replaced, and all are shuffled."""
    from safetensors.numpy import save_file

    count, random = int(tokens), np.random.default_rng(0)
    new = random.permutation(count) + count // 10
    for name, numbers in ("old", np.arange(count)), ("new", new):
        with open(folder / f"{name}.txt", "wb") as file:
            file.writelines(map(_lines, np.array_split(numbers, 100)))
    np.save(folder / "map.npy", np.where(new < count, new, -1))
    table = random.random((count, WIDTH), np.float32)
    np.save(folder / "table.npy", table)
    save_file({"table": table}, folder / "table.safetensors")


def _lines(numbers: np.ndarray) -> bytes:
    """Returns a line such as user_00002a7f1 for each number."""
    lines = np.tile(np.frombuffer(b"user_000000000\n", np.uint8), (len(numbers), 1))
    for place in range(9):
        lines[:, -2 - place] = np.frombuffer(b"0123456789abcdef", np.uint8)[
            numbers >> 4 * place & 15
        ]
    return lines.tobytes()


def index_in(folder: Path) -> None:
    """Prints the seconds that PyArrow takes to make the same row map from the same files."""
    from pyarrow import compute, csv

    started, options = time.perf_counter(), csv.ReadOptions(column_names=["token"])
    old, new = (csv.read_csv(folder / f"{name}.txt", options)["token"] for name in ("old", "new"))
    row_map = compute.index_in(new, value_set=old.combine_chunks()).fill_null(-1).to_numpy()
    print(time.perf_counter() - started)
    np.testing.assert_array_equal(row_map, np.load(folder / "map.npy"))


def warmstart(folder: Path) -> None:
    from tf_keras.utils import warmstart_embedding_matrix

    vocabularies = str(folder / "old.txt"), str(folder / "new.txt")
    result = warmstart_embedding_matrix(*vocabularies, np.load(folder / "table.npy"), "zeros")
    np.save(folder / "theirs.npy", result)


def read(folder: Path) -> None:
    """Prints the seconds that making the row map takes."""
    from reshard.model.checkpoint import Table
    from reshard.model.tensor import Tensor
    from reshard.vocabulary.files import Vocabulary
    from reshard.vocabulary.matching import Refresh, map_vocabulary

    rows = Tensor.in_memory("table", np.load(folder / "table.npy", mmap_mode="r"))
    files = Refresh(Vocabulary(str(folder / "old.txt")), Vocabulary(str(folder / "new.txt")), None)
    started = time.perf_counter()
    map_vocabulary(Table.from_tensor("t", rows), files)
    print(time.perf_counter() - started)


def check(folder: Path) -> None:
    from safetensors.numpy import load_file

    ours = load_file(folder / "out/table.safetensors")["table"]
    np.testing.assert_array_equal(ours, np.load(folder / "theirs.npy"))


STEPS = {"write": write, "warmstart": warmstart, "read": read, "check": check, "index_in": index_in}
STEPS[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
