"""`--vocab` beside Keras's `warmstart_embedding_matrix`, and the edits beside their plain forms."""

import sys
from dataclasses import replace

from tools.benchmarks.harness import RESHARD, Bench, Sample, measure, peer_python

SIDE = ["-m", "tools.benchmarks.vocabulary_side"]
TOKENS = 50_000_000
# Keras keeps every token as a Python string, several times over, so it gets a tenth of them.
RIVAL_SHARE = 10


def run(bench: Bench) -> None:
    if bench.wants("50M tokens"):
        _at_full_size(bench)
    if bench.wants("5M tokens"):
        _beside_keras(bench)


def _convert(bench: Bench, *edits: str) -> list[object]:
    source, result = bench.folder / "table.safetensors", bench.out / "table.safetensors"
    return [RESHARD, "convert", source, result, "--table", "t=table", "--init", "zeros", *edits]


def _prepare(bench: Bench, tokens: int) -> list[object]:
    measure([sys.executable, *SIDE, "write", bench.folder, int(tokens * bench.scale)])
    return _convert(bench, "--vocab", f"t={bench.folder}/old.txt,{bench.folder}/new.txt")


def _reading(bench: Bench, way: str = "read") -> Sample:
    sample = measure([sys.executable, *SIDE, way, bench.folder])
    return replace(sample, seconds=float(sample.output))


def _at_full_size(bench: Bench) -> None:
    whole = bench.once(_prepare(bench, TOKENS))
    detail = f"the whole conversion takes {whole.seconds:.1f} s"
    bench.report("50M tokens, peak memory", whole.peak_mib, "MiB", detail, at_most=1280)
    ours, theirs = _reading(bench), _reading(bench, "index_in")
    detail = f"{ours.seconds:.1f} s against {theirs.seconds:.1f} s and {theirs.peak_mib:.0f} MiB"
    ratio = ours.seconds / theirs.seconds
    bench.report("50M tokens, matching", ratio, "x pyarrow.compute.index_in", detail, at_most=2)


def _beside_keras(bench: Bench) -> None:
    by_vocabulary = _prepare(bench, TOKENS // RIVAL_SHARE)
    theirs = bench.once([peer_python("tf2.20"), *SIDE, "warmstart", bench.folder])
    reading, by_map, ours = bench.race(
        lambda: _reading(bench),
        _convert(bench, "--row-map", f"t={bench.folder}/map.npy"),
        by_vocabulary,
    )
    measure([sys.executable, *SIDE, "check", bench.folder])
    detail = (
        f"{ours.seconds:.1f} s and {ours.peak_mib:.0f} MiB against "
        f"{theirs.seconds:.1f} s and {theirs.peak_mib:.0f} MiB"
    )
    bench.report("5M tokens", theirs.seconds / ours.seconds, "x faster than Keras", detail)
    moving = (ours.seconds - reading.seconds) / by_map.seconds
    detail = f"{ours.seconds:.2f} s less {reading.seconds:.2f} s, against {by_map.seconds:.2f} s"
    bench.report("5M tokens, without reading them", moving, "x --row-map", detail, at_most=1)
    rows = int(TOKENS // RIVAL_SHARE * bench.scale)
    longer, wider = bench.race(
        _convert(bench, "--resize", f"t={2 * rows}"), _convert(bench, "--widen", "t=16")
    )
    ratio = wider.seconds / longer.seconds
    bench.report("5M tokens, twice the width", ratio, "x twice the rows", at_most=1)
