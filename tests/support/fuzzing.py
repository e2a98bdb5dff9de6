"""Every parser as a function of bytes, for the seeded tests and for tools/fuzz."""

import contextlib
import functools
import io
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fastcrc import crc32

import reshard
from reshard.containers.bundle import encoding, sstable
from reshard.containers.bundle import reader as bundle
from reshard.conventions.jax.spec import layouts_from_spec
from reshard.conventions.tensorflow import graph
from reshard.engine.journal import Journal
from reshard.errors import ReshardError
from reshard.layout.file import format_layouts, parse_layouts
from reshard.layout.topology import parse_slice
from reshard.resolve.sources import read_checkpoint
from reshard.units import parse_count, parse_size
from tests.formats.keras import fixtures as keras
from tests.formats.orbax import fixtures as orbax
from tests.support import collisions

DEMO = Path(reshard.__file__).parent / "cli/demo_checkpoint"
_LAYOUTS_KEY = f"embedding/{graph.LAYOUTS}{graph.VALUE_SUFFIX}"
_TORCH_FIXTURE = Path(__file__).parents[1] / "formats/keyed/fixture"
_SMALL = 1 << 20


def targets(folder):
    """{name: (a valid input, a function that may only return or raise a ReshardError)}."""
    found = {}
    for group in (_text, _tensorflow, _pytorch, _sets, _npy, _parquet, _collisions, _orbax, _keras):
        found |= {name: (seed, _tolerant(run)) for name, seed, run in group(folder)}
    return found


def _tolerant(run):
    def accepted(data):
        with contextlib.suppress(ReshardError):
            run(data)
            return True
        return False

    return accepted


def _use(path, **options):
    """Goes on past parsing, since what a parser lets through must not break a later step."""
    report = reshard.inspect(path, **options)
    report.to_dict()
    if sum(item.bytes for item in (*report.stacks, *report.tensors)) < _SMALL:
        reshard.verify(path, path, workers=1, **options)
        if any(table.dtype in ("int8", "int4") for table in report.tables):
            reshard.inspect(path, stats=True, workers=1, **options)
            return
        target = (
            {"to": "v6e-2"} if report.format in ("tf", "orbax", "keras") else {"to": "unsharded"}
        )
        reshard.convert(path, f"{path}-never-written", dry_run=True, **target, **options)


def _file(path, checkpoint, seal=bytes, **options):
    """Tries its input as the file at `path`, once `seal` has put the checksums right."""
    original = path.read_bytes()

    def run(data):
        path.write_bytes(seal(data))
        try:
            _use(checkpoint, **options)
        finally:
            path.write_bytes(original)

    return run


def _raw(name, path, checkpoint, **options):
    return name, path.read_bytes(), _file(path, checkpoint, **options)


def _text(folder):
    layouts = read_checkpoint(DEMO).layouts()
    for kind in ("text", "json", "binary"):
        yield f"layouts-{kind}", format_layouts(layouts, kind), lambda d: parse_layouts(d, "file")
    short = orbax.layouts_file(folder).read_bytes()
    yield "layouts-short", short, lambda data: parse_layouts(data, "file")
    yield "slice", b"tpu7x-128", lambda data: parse_slice(data.decode("latin-1"))
    yield "count", b"1_000.5e2k", lambda data: parse_count(data.decode("latin-1"), "count")
    yield "size", b"1,024.5 MiB", lambda data: parse_size(data.decode("latin-1"), "size")

    def row_map(data):
        (folder / "map.npy").write_bytes(data)
        edit = {"row_map": {"user": folder / "map.npy"}, "to": "v6e-2", "dry_run": True}
        reshard.convert(DEMO, folder / "never-written", **edit)

    np.save(saved := io.BytesIO(), [3, -1, 0])
    yield "npy", saved.getvalue(), row_map
    (journal := Journal(str(folder))).begin("source", "plan", "tasks")
    header = folder / "journal/run.json"

    def resume(data):
        header.write_bytes(data)
        journal.load("source", "plan", "tasks")

    yield "journal", header.read_bytes(), resume


def _tensorflow(folder):
    run = shutil.copytree(DEMO, folder / "tf")
    index, data_file = run / "ckpt-1000.index", run / "ckpt-1000.data-00000-of-00001"
    (run / "checkpoint").write_text('model_checkpoint_path: "ckpt-1000"\n')
    yield _raw("tf-state", run / "checkpoint", run)
    yield _raw("tf-index", index, run)
    yield _raw("tf-data", data_file, run)
    items, stored = sstable.parse(index.read_bytes(), ""), data_file.read_bytes()
    block = sstable._encode_block(sorted(items.items()))
    yield "tf-entries", block, _file(index, run, _index_of_block)

    def index_with_string(key, value):
        encoded, checksum = encoding.encode_string(value)
        data_file.write_bytes(stored + encoded)
        entry = bundle.BundleEntry.FromString(items[key.encode()])
        entry.offset, entry.size, entry.crc32c = len(stored), len(encoded), encoding.mask(checksum)
        return sstable.serialize(items | {key.encode(): entry.SerializeToString()})

    strings = bundle.read_bundle(str(run / "ckpt-1000"))
    for name, key in ("tf-graph", graph.GRAPH_KEY), ("tf-layouts", _LAYOUTS_KEY):
        seal = functools.partial(index_with_string, key)
        yield name, strings.read_string(key), _file(index, run, seal)
    yield from _saved_model(folder, run)


def _saved_model(folder, source):
    old = folder / "export"
    reshard.convert(source, old / "variables/variables", to="unsharded")
    (old / "saved_model.pb").write_bytes(b"")

    def ship(data):
        (old / "fingerprint.pb").write_bytes(data)
        flags = {"format": "savedmodel", "into": old, "with_dense": True, "overwrite": True}
        reshard.convert(source, folder / "shipped", workers=1, **flags)

    yield "savedmodel-fingerprint", b"\x08\x01\x28\x05\x32\x02\x08\x01\x3a\x0212", ship


def _index_of_block(block):
    def sealed(data):
        return data + b"\0" + struct.pack("<I", encoding.mask(crc32.iscsi(data + b"\0")))

    def handle(offset, data):
        return encoding.varint(offset) + encoding.varint(len(data))

    listing = sstable._encode_block([(b"\xff", handle(0, block))])
    footer = 2 * handle(len(block) + 5, listing)
    return sealed(block) + sealed(listing) + footer.ljust(40, b"\0") + sstable._MAGIC


def _pytorch(folder):
    names = ("torch", "dcp", "torchsnapshot", "safetensors")
    flags = {"resize": {"user": 3}, "drop": [*reshard.open(DEMO).tables.keys() - {"user"}]}
    for name in names:
        reshard.convert(DEMO, folder / name, format=name, drop_slots="snap" in name, **flags)
    saved, dcp, snapshot, safetensors = (folder / name for name in names)
    yield _raw("torch-zip", saved, saved)
    yield _pickle_of("torch-pickle", saved, saved)
    reshard.convert(DEMO, small := folder / "small.pt", dtype="int4", **flags)
    yield _pickle_of("quantized-pickle", small, small)
    yield _raw("dcp-metadata", dcp / ".metadata", dcp)
    yield _raw("dcp-data", next(dcp.glob("*.distcp")), dcp)
    stacks = folder / "dcp-sparsecore"
    reshard.convert(DEMO, stacks, format="dcp", to="v6e-2", **flags)
    yield _raw("dcp-sparsecore-metadata", stacks / ".metadata", stacks)
    by_rank = shutil.copytree(dcp, folder / "dcp-by-rank")
    shutil.copy((by_rank / ".metadata").rename(by_rank / "__0.metadata"), by_rank / "__1.metadata")
    yield _raw("dcp-rank-metadata", by_rank / "__1.metadata", by_rank)
    yield _raw("snapshot-metadata", snapshot / ".snapshot_metadata", snapshot)
    file = safetensors / "model.safetensors"
    yield _raw("safetensors", file, file)
    whole = file.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    yield (
        "safetensors-header",
        whole[8:end],
        _file(file, file, lambda data: struct.pack("<Q", len(data)) + data + whole[end:]),
    )
    sharded = shutil.copytree(safetensors, folder / "sharded")
    keys = [t.key for t in read_checkpoint(file).all_tensors]
    entries = ",".join(f'"{key}":"model.safetensors"' for key in keys)
    (index := sharded / "model.safetensors.index.json").write_text(
        f'{{"weight_map":{{{entries}}}}}'
    )
    yield _raw("safetensors-index", index, index)


def _sets(folder):
    """Checkpoints of several files, and a pickle of objects, as PyTorch itself saved them."""
    saved = shutil.copytree(_TORCH_FIXTURE, folder / "sets")
    yield _raw("rank-safetensors", max((saved / "hf").iterdir()), saved / "hf", table="t=t.weight")
    yield _raw("torch-index", saved / "bins/pytorch_model.bin.index.json", saved / "bins")
    yield _pickle_of("torch-ranks", saved / "ranks/rank1.pt", saved / "ranks")
    yield _pickle_of("torch-objects", saved / "job.pt", saved / "job.pt")


def _pickle_of(name, path, checkpoint):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    pickle = next(member for member in members if member.endswith("data.pkl"))

    def zipped(data):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for member, contents in (members | {pickle: data}).items():
                archive.writestr(member, contents)
        return file.getvalue()

    return name, members[pickle], _file(path, checkpoint, zipped)


def _npy(folder):
    reshard.convert(DEMO, arrays := folder / "arrays", format="npy", resize={"user": 3})
    yield _raw("npy-array", arrays / "user.npy", arrays / "user.npy")
    yield _raw("npy-record", arrays / "reshard_tables.json", arrays)


def _parquet(folder):
    out = folder / "parquet"
    reshard.convert(DEMO, out, format="parquet", only="user", resize={"user": 3})
    yield _raw("parquet", out / "user.parquet", out / "user.parquet")
    yield _raw("parquet-record", out / "_reshard_tables.json", out)
    columns = {"word": ["a", "b", "c"], "vector": [[1.0, 2.0]] * 3}
    pq.write_table(pa.table(columns), theirs := folder / "theirs.parquet")
    yield _raw("parquet-lists", theirs, theirs)

    def with_tokens(data):
        (folder / "tokens.txt").write_bytes(data)
        for source, name in (theirs, "theirs"), (DEMO, "user"):
            flags = {"tokens": {name: folder / "tokens.txt"}, "only": name, "resize": {name: 3}}
            result = folder / f"never-written.{'npy' if source == theirs else 'parquet'}"
            reshard.convert(source, result, dry_run=True, **flags)

    yield "tokens", b"c\n-12\na\n", with_tokens


def _collisions(folder):
    tensors = collisions.tensors_of([[3, 499], [500, 999]], rows_per_rank=4)
    path = collisions.save(tensors, folder / "collisions.safetensors")
    whole = path.read_bytes()
    # The buffers come last, and nearly all of the last one is padding.
    start = len(whole) - sum(t.nbytes for key, t in tensors.items() if key != collisions.WEIGHTS)
    stop = len(whole) - 1020 * 8

    def deal(data):
        path.write_bytes(whole[:start] + data.ljust(stop - start)[: stop - start] + whole[stop:])
        reshard.verify(path, path, workers=1)
        reshard.convert(
            path, folder / "never-written.safetensors", ranks=4, resize="t=20", dry_run=True
        )

    yield "collisions", whole[start:stop], deal


def _orbax(folder):
    step = shutil.copytree(orbax.STEP, folder / "orbax/7")
    yield _raw("orbax-step", step / "_CHECKPOINT_METADATA", step)
    yield _raw("orbax-tree", step / "model/_METADATA", step)
    yield _raw("orbax-sharding", step / "model/_sharding", step)
    yield _raw("orbax-spec", step / "embedding_spec/proto.pbtxt", step)
    yield _raw("orbax-manifest", step / "model/manifest.ocdbt", step)
    plain = shutil.copytree(orbax.FIXTURE / "zarr3", folder / "zarr3")
    described = {"source_layouts": orbax.layouts_file(folder)}
    yield _raw("zarr-metadata", plain / orbax.WIDE / "zarr.json", plain, **described)
    yield _raw("zarr-chunk", plain / orbax.WIDE / "c/1/0", plain, **described)
    old = shutil.copytree(orbax.FIXTURE / "aggregated/5", folder / "aggregated/5")
    yield _raw("orbax-aggregate", old / "default/checkpoint", old, table=orbax.AGGREGATED)
    keras = shutil.copytree(orbax.FIXTURE / "keras/5", folder / "keras-orbax/5")
    sliced = {"source_layouts": orbax.topology_file(folder)}
    yield _raw("orbax-keras-tree", keras / "pytree/_METADATA", keras, **sliced)
    yield _raw("orbax-keras-config", keras / "model_config/_strings.json", keras, **sliced)
    spec = (step / "embedding_spec/proto.pbtxt").read_bytes()
    yield "given-spec", spec, lambda data: layouts_from_spec(data, "file", [])
    ours = Path(reshard.convert(step, folder / "ours", to="v6e-2").destination)
    yield _raw("orbax-checksums", next(ours.rglob("_reshard_crc32c")), ours)


def _keras(folder):
    described = {"source_layouts": keras.topology_file(folder)}
    archive = keras.write_archive(folder / "model.keras", {})
    yield _raw("keras-zip", archive, archive, **described)

    def with_config(data):
        return keras.write_archive(folder / "sealed", {"config.json": data}).read_bytes()

    config = keras.members()["config.json"]
    yield "keras-config", config, _file(archive, archive, with_config, **described)
    for name, file in ("keras-hdf5", "m.weights.h5"), ("keras-index", "set.weights.json"):
        reshard.convert(archive, folder / file, to="v6e-1", **described)
        yield _raw(name, folder / file, folder / file)
