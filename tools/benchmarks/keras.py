"""Keras files from one topology to another, beside `cp` + `sync`."""

import json
import sys
import zipfile

from tools.benchmarks.harness import GIB, RESHARD, Bench, measure

_TABLES, _WIDTH, _CORES = 4, 64, 32
_BLOCK_ROWS = 1 << 16


def run(bench: Bench) -> None:
    source, topology = bench.folder / "source", bench.folder / "topology.pbtxt"
    for suffix in (".weights.h5", ".keras"):
        if not bench.wants(case := f"2 GiB, keras-rs, {suffix} from 8 to 16 devices"):
            continue
        topology.write_text('topology: "v5p-16"\n')
        source.mkdir()
        size = int(2 * GIB * bench.scale)
        measure([sys.executable, "-m", "tools.benchmarks.keras", source, size])
        # The unzipped folder's config spares us a layouts file that lists the tables.
        path = source / "model.weights.h5"
        if suffix == ".keras":
            with zipfile.ZipFile(path := source / "model.keras", "w") as archive:
                for member in sorted(set(source.iterdir()) - {path}):
                    archive.write(member, member.name)
                    member.unlink()
        result, flags = bench.out / f"result{suffix}", ["--source-layouts", topology]
        command = [RESHARD, "convert", path, result, "--to=v6e-16", *flags]
        ours = bench.against_copy(case, source, command, at_most=1.5)
        measure([RESHARD, "verify", path, result, *flags])
        bench.report(f"{case}, peak memory", ours.peak_mib, "MiB", at_most=256)


def write(folder: str, size: str) -> None:
    """One stack with Adagrad's slot, stored as Keras stores it."""
    import h5py
    import numpy as np

    rows = max(1, int(size) // (2 * _TABLES * _WIDTH * 4 * 8 * _CORES)) * 8 * _CORES
    table = {"vocabulary_size": rows, "embedding_dim": _WIDTH, "optimizer": "adagrad"}
    table |= {"combiner": "sum", "placement": "sparsecore"}
    layer = {
        "name": "embedding",
        "table_stacking": "auto",
        "tables": [{"name": f"t{n}", **table} for n in range(_TABLES)],
        "feature_configs": [
            {"name": f"f{n}", "table": n, "output_shape": [256, _WIDTH]} for n in range(_TABLES)
        ],
    }
    for name, content in ("config.json", layer), ("metadata.json", {}):
        with open(f"{folder}/{name}", "w") as text:
            json.dump(content, text)
    random, total = np.random.default_rng(0), rows * _TABLES
    with h5py.File(f"{folder}/model.weights.h5", "w") as file:
        variables = file.create_group("embedding/vars")
        variables.attrs["name"] = "embedding"
        for number in "01":
            matrix = variables.create_dataset(number, (total, _WIDTH), "float32")
            for top in range(0, total, _BLOCK_ROWS):
                block = random.random((min(_BLOCK_ROWS, total - top), _WIDTH), np.float32)
                matrix[top : top + len(block)] = block
        variables["2"] = np.float32(0)


if __name__ == "__main__":
    write(*sys.argv[1:])
