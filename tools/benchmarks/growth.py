"""Work that moves few bytes: starting up, and describing many layers, cores or tables."""

import sys

from tools.benchmarks.harness import DEMO, RESHARD, Bench, measure, write_tables

_LAYERS = (400, 1_600, 10_000)


def run(bench: Bench) -> None:
    if bench.wants(case := "start-up"):
        convert = [RESHARD, "convert", DEMO, f"{bench.out}/", "--to=v5p-32"]
        bare = [sys.executable, "-c", "import numpy"]
        numpy, ours = bench.race(bare, convert, repeats=2 * bench.repeats)
        detail = f"converting the demo; importing NumPy takes {numpy.seconds:.2f} s"
        bench.report(case, ours.seconds, "s", detail)
    if bench.wants(case := "planning 500 small tables"):
        tables = {f"t{index:03}": (512, 64) for index in range(500)}
        source = write_tables(bench.folder / "tables", tables, "--init=zeros")
        few, many = bench.race(
            *(
                [RESHARD, "convert", path, f"{bench.out}/", "--to=v5p-32", "--dry-run"]
                for path in (DEMO, source)
            )
        )
        detail = f"{many.seconds:.2f} s against {few.seconds:.2f} s"
        bench.report(case, many.seconds - few.seconds, "s more than the demo's 4", detail)
    if bench.wants(case := "planning a distributed checkpoint for 65,536 cores"):
        target = ["--format=dcp", "--devices=16384", "--cores-per-device=4", "--dry-run"]
        (ours,) = bench.race([RESHARD, "convert", DEMO, bench.out / "result", *target], repeats=2)
        bench.report(case, ours.seconds, "s", f"CPU {ours.cpu_seconds:.2f} s", at_most=3)
        bench.report(f"{case}, peak memory", ours.peak_mib, "MiB", at_most=256)
    if bench.wants(case := "HDF5"):
        _hdf5(bench, case)


def _hdf5(bench: Bench, case: str) -> None:
    source, result = bench.folder / "model.weights.h5", bench.out / "model.weights.h5"
    counts, seconds = [max(2, int(count * bench.scale)) for count in _LAYERS], []
    for count in counts:
        measure([sys.executable, "-m", __name__, source, count])
        ours = bench.once([RESHARD, "convert", source, result, "--table=t0=t0", "--resize=t0=20"])
        detail = f"CPU {ours.cpu_seconds:.2f} s, {ours.peak_mib:.0f} MiB"
        bench.report(f"{case}, {count:,} layers", ours.seconds, "s", detail)
        seconds.append(ours.seconds)
    growth = seconds[-1] / seconds[-2] / (counts[-1] / counts[-2])
    bench.report(f"{case}, time for each layer", growth, "x that with fewer layers", at_most=1.25)


def write_layers(path: str, count: str) -> None:
    """Writes embedding layers as Keras stores them."""
    import h5py
    import numpy as np

    with h5py.File(path, "w") as file:
        file.create_group("vars")
        for index in range(int(count)):
            variables = file.create_group(f"layers/embedding_{index}/vars")
            variables.attrs["name"] = f"t{index}"
            variables["0"] = np.full((8 + index % 5, 4), index, np.float32)


if __name__ == "__main__":
    write_layers(*sys.argv[1:])
