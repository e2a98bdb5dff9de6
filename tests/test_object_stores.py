"""Conversions on object stores, judged by TensorFlow."""

import pytest

import reshard
from reshard import formats
from reshard.errors import DamagedError, RefusedError, StorageError
from reshard.units import KIB, MIB
from tests.support.tf_job import Job
from tests.support.values import assert_same, read_values

BIG = Job(tables={"user": (40_000, 32), "item": (9_000, 32), "zip": (700, 32)})
SMALL = Job(tables={"user": (1500, 5), "item": (1000, 8), "zip": (70, 8), "wide": (333, 12)})
# With so little memory, even small tables need passes in between.
CRAMPED = 384 * KIB


def to(devices, cores=4):
    return {"devices": devices, "cores_per_device": cores} if devices else {"to": "unsharded"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return folder, SMALL.save(folder / "ckpt")


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    folder = tmp_path_factory.mktemp("big")
    return folder, BIG.save(folder / "ckpt")


def test_every_command(bucket, small, tmp_path, cli):
    source, result = bucket.upload(small[0], "source"), f"{bucket.url}/run/ckpt-1"
    flags = ["--devices", 3, "--cores-per-device", 2]
    assert cli("convert", source, result, *flags, "--dry-run")[0] == 0
    assert bucket.keys("run") == []
    assert cli("convert", source, result, *flags, "--verify")[0] == 0
    assert cli("verify", small[0], f"{bucket.url}/run/")[0] == 0
    assert "wide" in cli("inspect", result)[1]
    assert cli("convert", result, tmp_path / "plain", "--to", "unsharded")[0] == 0

    assert bucket.keys("run/.") == []
    fetched = bucket.download("run", tmp_path / "run")
    assert_same(SMALL.but(devices=3, cores=2).restore(fetched / "ckpt-1"), small[1])
    assert_same(SMALL.but(devices=None).restore(tmp_path / "plain"), small[1])


@pytest.mark.parametrize(
    ("before", "after"), [(0, 6), (6, 0), (3, 5), (4, 8), (8, 2), (6, 4), (1, 7), (12, 1)]
)
@pytest.mark.parametrize("cramped", [False, True])
@pytest.mark.slow
def test_any_pair_of_topologies(gcs_bucket, small, tmp_path, before, after, cramped):
    reshard.convert(small[0], tmp_path / "ckpt", **to(before, 2))
    source, result = gcs_bucket.upload(tmp_path, "source"), f"{gcs_bucket.url}/out/ckpt"
    report = reshard.convert(source, result, **to(after, 2), memory=CRAMPED if cramped else None)
    assert_same(read_values(gcs_bucket.download("out", tmp_path / "out")), small[1])
    assert gcs_bucket.keys("out/.") == []
    if not after:
        assert bool(report.scratch_bytes) == cramped


@pytest.mark.parametrize(("before", "after"), [(0, 65), (4, 8), (12, 3)])
def test_many_or_aligned_cores_get_a_slice_per_device(gcs_bucket, small, tmp_path, before, after):
    reshard.convert(small[0], tmp_path / "ckpt", **to(before, 2))
    source, target = gcs_bucket.upload(tmp_path, "source"), to(after) | {"batch_size": 16}
    reshard.convert(source, f"{gcs_bucket.url}/out/ckpt", **target, first_table="user")
    fetched = gcs_bucket.download("out", tmp_path / "out") / "ckpt"
    assert max(len(tensor.chunks) for tensor in formats.read(str(fetched)).all_tensors) == after
    found = SMALL.but(devices=after).restore(fetched) if before else read_values(fetched)
    assert_same(found, small[1])


def test_each_byte_moves_once_in_few_requests(proxy, big, tmp_path):
    source = proxy.bucket.upload(big[0], "source")
    reshard.convert(source, f"{proxy.bucket.url}/out/ckpt", **to(8), memory=32 * MIB)
    size = sum(file.stat().st_size for file in big[0].iterdir())
    reads = [r.received for r in proxy.requests if r.ranged and ".data-" in r.path]
    # A task for each source core reads its three tables together, and then their slots.
    assert len(reads) <= 16 * 2 + 4
    assert size * 0.99 < sum(reads) < size * 1.01
    assert sum(request.uploads_data for request in proxy.requests) == 8 + 1
    writes = [r.path for r in proxy.requests if r.sent and ".reshard/" not in r.path]
    assert [path.rpartition("/")[2] for path in writes[-2:]] == ["ckpt.index", "checkpoint"]
    fetched = proxy.bucket.download("out", tmp_path)
    assert_same(BIG.but(devices=8).restore(fetched / "ckpt"), big[1])


def test_verify_reads_each_byte_once_in_few_requests(proxy, big):
    source, result = (f"{proxy.bucket.url}/{name}/ckpt" for name in ("source", "out"))
    reshard.convert(big[0], source, **to(4))
    proxy.requests.clear()
    reshard.convert(source, result, **to(8))
    converting = len(proxy.requests)
    proxy.requests.clear()
    report = reshard.verify(source, result)
    assert report.ok
    assert len(proxy.requests) <= 2 * converting
    read = sum(request.received for request in proxy.requests if ".data-" in request.path)
    assert report.bytes_checked <= read < 1.01 * report.bytes_checked


def test_edits_that_read_rows_out_of_order(gcs_bucket, small):
    source, result = gcs_bucket.upload(small[0], "source"), f"{gcs_bucket.url}/out/ckpt"
    order = list(reversed(range(1000)))
    reshard.convert(source, result, **to(3), row_map={"item": order}, resize={"zip": 90})
    found = read_values(result)
    found["zip"] = {slot: cells[:70] for slot, cells in found["zip"].items()}
    reordered = {slot: cells[::-1] for slot, cells in small[1]["item"].items()}
    assert_same(found, small[1] | {"item": reordered})


@pytest.mark.parametrize("devices", [0, 5])
def test_edits_come_through_passes_in_between(gcs_bucket, small, tmp_path, devices):
    edits = {"resize": {"user": 1201, "item": 1100}, "drop": ["zip"], "add": {"new": (50, 8)}}
    edits |= {"init": "normal", **to(devices)} | ({} if devices else {"dtype": "bfloat16"})
    reshard.convert(small[0], tmp_path / "direct", **edits)
    source, result = gcs_bucket.upload(small[0], "source"), f"{gcs_bucket.url}/out/ckpt"
    assert reshard.convert(source, result, memory=CRAMPED, **edits).scratch_bytes
    assert_same(read_values(result), read_values(tmp_path / "direct"))


def test_a_lost_upload_restarts_its_object_and_not_the_job(proxy, big, tmp_path):
    def first_file(request):
        return request.uploads_data and "data-00000" in request.path

    parts = proxy.fail(first_file, 404, after=1)
    reshard.convert(big[0], f"{proxy.bucket.url}/out/ckpt", **to(0), memory=16 * MIB)
    assert [part.sent for part in parts[:4]] == [5 * MIB] * 4
    assert len(parts) == 2 + 3
    assert sum(r.uploads_data and "data-00001" in r.path for r in proxy.requests) == 1
    assert proxy.bucket.open_uploads() == []
    assert_same(read_values(proxy.bucket.download("out", tmp_path)), big[1])


def test_overwrite_keeps_the_old_checkpoint_and_resume_finishes(proxy, small, tmp_path):
    bucket, result = proxy.bucket, f"{proxy.bucket.url}/out/ckpt"
    reshard.convert(small[0], result, **to(4), drop=["zip"])
    old = {key: bucket.get(key) for key in bucket.keys("out/")}
    with pytest.raises(RefusedError, match="--overwrite"):
        reshard.convert(small[0], result, **to(4))

    proxy.fail(lambda request: request.uploads_data, 403, times=99, after=2)
    with pytest.raises(StorageError, match="access is denied"):
        reshard.convert(small[0], result, **to(4), overwrite=True, workers=1)
    assert {key: bucket.get(key) for key in old} == old

    uploads = proxy.fail(lambda request: request.uploads_data, None)
    with pytest.raises(RefusedError, match="the plan has changed"):
        reshard.convert(small[0], result, **to(2), overwrite=True, resume=True)
    assert reshard.convert(small[0], result, **to(4), overwrite=True, resume=True).bytes_reused
    assert len(uploads) == 5 - 2
    assert sorted(old.keys() & bucket.keys()) == ["out/checkpoint", "out/ckpt.index"]
    assert_same(SMALL.restore(bucket.download("out", tmp_path) / "ckpt"), small[1])


def test_a_damaged_source_publishes_nothing(gcs_bucket, small):
    source, key = gcs_bucket.upload(small[0], "source"), "source/ckpt.data-00000-of-00001"
    stored = bytearray(gcs_bucket.get(key))
    stored[len(stored) // 2] ^= 1
    gcs_bucket.put(key, bytes(stored))
    with pytest.raises(DamagedError, match="checksum"):
        reshard.convert(source, f"{gcs_bucket.url}/out/ckpt", **to(3))
    assert gcs_bucket.keys("out") == []


def test_refusals_come_before_the_long_work(proxy, big, cli):
    source, scheme = proxy.bucket.upload(big[0], "source"), proxy.bucket.scheme
    result = f"{proxy.bucket.url}/out/ckpt"
    proxy.fail(lambda request: request.method in ("PUT", "POST"), 403, times=99)
    for words, status, message in [
        ((source, f"{scheme}://absent/ckpt"), 2, "'absent' does not exist"),
        ((f"{scheme}://absent/ckpt", result), 2, "'absent' does not exist"),
        ((f"{source}/ckpt-9", result), 2, "no checkpoint at"),
        ((source, result, "--memory=4MiB"), 2, "needs --memory of"),
        ((source, result), 3, "access is denied"),
    ]:
        found, _, errors = cli("convert", *words, "--to=unsharded")
        assert (found, message in " ".join(errors.split())) == (status, True), errors
    assert sum(request.received for request in proxy.requests) < MIB
