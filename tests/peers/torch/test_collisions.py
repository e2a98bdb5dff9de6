"""Jobs with managed collisions resume on other ranks, and train on as if they had not stopped."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from safetensors.numpy import load_file
from torchsnapshot import Snapshot

import reshard
from reshard.adapter.torchrec import load
from tests.peers.torch.collision_job import IDS, Job, Running, collection, covering, draw, features

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
RANKS = (1, 2, 3, 4)
AD_SIZE = {"hash_size": {"ad": 4000}}
ALL_SIZES = {"hash_size": ["user=9223372036854775807", "item=0", "ad=4000"]}


def trained(job, path):
    """Trains and saves a job. Returns what each id has then, and how the job goes on."""

    def work(running):
        running.train([*covering(), *draw(0)])
        running.save(path)
        return going_on(running)

    return SimpleNamespace(path=path, job=job, **job.run(work))


def going_on(running):
    return {"before": running.by_id(), "losses": running.train(draw(1)), "after": running.by_id()}


def assert_resumes(found, source):
    assert len(source.before) == sum(len(ids) + 1 for ids in IDS.values())
    assert found["before"] == source.before
    np.testing.assert_allclose(found["losses"], source.losses, rtol=1e-5)
    for key, values in source.after.items():
        np.testing.assert_allclose(
            np.hstack([found["after"][key]] if key[1] == "step" else found["after"][key]),
            np.hstack([values] if key[1] == "step" else values),
            rtol=1e-4,
            atol=1e-6,
        )


def resumed(job, path):
    return job.run(lambda running: running.load(path) or going_on(running))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collisions")
    return {ranks: trained(Job(ranks), folder / f"on-{ranks}") for ranks in RANKS}


def codes(report):
    return {remark.code for remark in report.remarks}


@pytest.mark.parametrize("ranks", RANKS)
def test_every_world_size_resumes_from_every_other(saved, tmp_path, ranks):
    for old, source in saved.items():
        flags = {"ranks": ranks, **(AD_SIZE if old > 1 else ALL_SIZES)}
        report = reshard.convert(source.path, tmp_path / str(old), verify=True, **flags)
        assert report.verification.ok
        assert not report.warnings
        assert reshard.verify(source.path, tmp_path / str(old)).ok
        assert reshard.diff(source.path, tmp_path / str(old)).equal

    def work(running):
        found = {}
        for old, source in saved.items():
            converted, restoring = Running(Job(ranks)), Running(Job(ranks))
            converted.load(tmp_path / str(old))
            assert not load(restoring.state, source.path, restoring.model).warnings
            found[old] = going_on(converted), going_on(restoring)
        return found

    for old, both in Job(ranks).run(work).items():
        for found in both:
            assert_resumes(found, saved[old])


def test_full_adagrad_state_of_unpooled_tables_follows_a_resize_and_a_rename(tmp_path):
    job = Job(2, optimizer=EmbOptimType.EXACT_ADAGRAD, pooled=False)
    source, new = trained(job, tmp_path / "in"), job.but(ranks=3, rows=80, names={"ad": "promo"})
    flags = {"ranks": 3, "resize": dict.fromkeys(IDS, 80), "rename": "ad=promo", **AD_SIZE}
    assert reshard.convert(source.path, tmp_path / "out", verify=True, **flags).verification.ok
    assert reshard.verify(source.path, tmp_path / "out", **flags).ok
    assert_resumes(resumed(new, tmp_path / "out"), source)

    def restore(running):
        load(running.state, source.path, running.model, rename="ad=promo")
        return going_on(running)

    assert_resumes(new.run(restore), source)


@pytest.mark.parametrize("flag", ["like", "into"])
def test_another_jobs_checkpoint_gives_the_ranks_and_the_size(saved, tmp_path, flag):
    job = Job(3, rows=150)
    job.run(lambda running: running.save(tmp_path / "fresh"))
    flags = {flag: tmp_path / "fresh", **AD_SIZE}
    report = reshard.convert(saved[4].path, tmp_path / "out", verify=True, **flags)
    assert report.verification.ok
    assert {"hash-size", "unknown-id-rows"} <= codes(report)
    assert_resumes(resumed(job, tmp_path / "out"), saved[4])
    with pytest.raises(reshard.RefusedError, match="contradicts"):
        reshard.convert(saved[4].path, tmp_path / "other", ranks=2, **flags)


def test_new_ids_are_admitted_and_unknown_ones_keep_a_row(saved, tmp_path):
    reshard.convert(saved[2].path, tmp_path / "out", ranks=4, **AD_SIZE)
    strangers = {table: ids[:24] + 1 for table, ids in IDS.items()}
    strangers["ad"] = np.setdiff1d(np.arange(0, 4000, 100), IDS["ad"])[:24]

    def work(running):
        running.load(tmp_path / "out")
        running.train([strangers, strangers])
        return running.vectors(), len(running.state["model"]), running.save(tmp_path / "later")

    vectors = Job(4).run(work)[0]
    assert vectors == {key: saved[2].before[key][0] for key in vectors}
    change = reshard.diff(saved[2].path, tmp_path / "later")
    assert [(t.rows_changed, t.ids_only_in_a, t.ids_only_in_b) for t in change.tables] == [
        (0, 0, 24)
    ] * 3
    old, new = (reshard.open(path).tables["user"] for path in (saved[2].path, tmp_path / "out"))
    np.testing.assert_array_equal(new[[25, 51, 77, 100]], old[[50, 50, 100, 100]])


def test_the_hash_size_is_inferred_or_asked_for_and_never_contradicted(saved, tmp_path):
    def convert(old, **flags):
        return reshard.convert(saved[old].path, tmp_path / "out", dry_run=True, **flags)

    told = " ".join(convert(3, ranks=4, **AD_SIZE).assumptions)
    assert "'item' is 0" in told and "'user' is 9223372036854775807" in told
    with pytest.raises(reshard.RefusedError, match="--hash-size N") as refusal:
        convert(3, ranks=4)
    assert refusal.value.code == "needs-hash-size"
    with pytest.raises(reshard.RefusedError) as refusal:
        convert(3, ranks=4, hash_size=4000)
    assert refusal.value.code == "wrong-hash-size"
    assert "hash-size-unproven" in codes(convert(1, ranks=2))


def test_a_shard_that_would_overflow_is_refused_with_a_size_that_does(saved, tmp_path):
    flags = {"ranks": 4, **AD_SIZE}
    with pytest.raises(reshard.RefusedError, match="would do") as refusal:
        reshard.convert(saved[2].path, tmp_path / "out", resize="item=41", **flags)
    rows = int(re.search(r"--resize item=(\d+)", str(refusal.value))[1])
    reshard.convert(saved[2].path, tmp_path / "out", resize={"item": rows}, verify=True, **flags)
    assert reshard.diff(saved[2].path, tmp_path / "out").equal

    def restore(running):
        with pytest.raises(reshard.RefusedError, match="would do"):
            load(running.state, saved[2].path, running.model)
        return len(running.by_id())

    assert Job(2, rows=30).run(restore) == len(IDS)


def test_verify_and_diff_notice_the_vectors_that_a_stock_load_loses(saved, tmp_path):
    job = Job(2, rows=104)
    source = trained(job.but(ranks=4), tmp_path / "in")

    def work(running):
        running.load(source.path)
        running.save(tmp_path / "stock")
        return running.vectors()

    assert any(vector != source.before[key][0] for key, vector in job.run(work).items())
    report = reshard.verify(source.path, tmp_path / "stock")
    assert "item" in {difference.table for difference in report.differences}


def test_snapshots_and_each_ranks_own_files(saved, tmp_path):
    def save(running):
        running.load(saved[2].path)
        Snapshot.take(str(tmp_path / "snapshot"), {"model": running.model})
        torch.save(running.state, tmp_path / f"job_rank{torch.distributed.get_rank()}.pt")

    Job(2).run(save)
    reshard.convert(
        tmp_path / "snapshot",
        tmp_path / "out",
        ranks=2,
        resize=[f"{t}=120" for t in IDS],
        verify=True,
    )

    def work(running):
        Snapshot(str(tmp_path / "out")).restore({"model": running.model})
        vectors = running.vectors()
        reshard.restore_tables((other := Running(Job(2, 90))).model, tmp_path / "job_rank0.pt")
        return vectors, going_on(other)

    vectors, found = Job(2, 120).run(work)
    assert vectors == {key: saved[2].before[key][0] for key in vectors}
    assert_resumes(found, saved[2])

    reshard.convert(tmp_path / "job_rank0.pt", tmp_path / "one.pt", ranks=1, verify=True)
    model = torch.nn.Module()
    model.sparse, model.dense = collection(101, "cpu"), torch.nn.Linear(3, 2)
    model.load_state_dict(torch.load(tmp_path / "one.pt")["model"])
    found = model.eval().sparse(features(IDS))[0]
    for table, ids in IDS.items():
        assert found[table].tolist() == [saved[2].before[table, raw][0] for raw in ids]


def test_to_rows_and_back_by_a_vocabulary(saved, tmp_path):
    source, tokens = saved[3], [*IDS["item"][::-2].tolist(), 7_000_000]
    (tmp_path / "items.txt").write_text("".join(f"{token}\n" for token in tokens))
    flags = {"tokens": {"item": tmp_path / "items.txt"}, "reserved": "item=1", "init": "zeros"}
    out = tmp_path / "rows.safetensors"
    report = reshard.convert(source.path, out, expand_rowwise=True, verify=True, **flags)
    assert report.verification.ok
    assert {c.table: (c.kept, c.new, c.dropped) for c in report.row_counts}["item"] == (20, 2, 20)
    found = load_file(out)
    vocabulary = Path(f"{out}.user.vocab.txt").read_text().split()
    assert sorted(map(int, vocabulary)) == sorted(IDS["user"])
    for table, listed in ("item", [None, *tokens]), ("user", list(map(int, vocabulary))):
        key = f"model.sparse._embedding_module.embedding_bags.{table}.weight"
        wanted = [source.before.get((table, raw), ([0.0] * 8, 0.0)) for raw in listed]
        assert found[key].tolist() == [each[0] for each in wanted]
        assert found[f"{key}.accumulators"][:, 0].tolist() == [each[1] for each in wanted]

    back = {"only": "user", "tokens": f"user={out}.user.vocab.txt", "drop_slots": True}
    reshard.convert(out, tmp_path / "back", into=saved[2].path, verify=True, **back)
    vectors = Job(2).run(lambda running: running.load(tmp_path / "back") or running.vectors())
    for (table, raw), vector in vectors.items():
        assert vector == (source if table == "user" else saved[2]).before[table, raw][0]


def test_a_damaged_id_is_noticed(saved, tmp_path):
    folder, raw_id = shutil.copytree(saved[2].path, tmp_path / "in"), IDS["user"][:1]
    for file in folder.glob("*.distcp"):
        file.write_bytes(file.read_bytes().replace(raw_id.tobytes(), (raw_id + 1).tobytes()))
    with pytest.raises(reshard.DamagedError, match="_mch_sorted_raw_ids"):
        reshard.convert(folder, tmp_path / "out", ranks=1)


def test_kept_buffers_leave_a_plain_table(saved, tmp_path):
    module = "model.sparse._managed_collision_collection._managed_collision_modules.ad"
    key = f"{module}._mch_sorted_raw_ids"
    flags = {"only": "ad", "keep": key, "drop_slots": True}
    report = reshard.convert(saved[2].path, tmp_path / "ad.npy", **flags)
    assert "ids-remapped" in codes(report)
    assert np.load(tmp_path / "ad.npy").shape == (101, 8)


def test_hash_zch_is_refused_by_name_and_can_be_copied(tmp_path):
    from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

    model = collection(32, "cpu")
    modules = model._managed_collision_collection._managed_collision_modules
    modules["user"] = HashZchManagedCollisionModule(32, torch.device("cpu"), total_num_buckets=2)
    torch.save(model.state_dict(), source := tmp_path / "in.pt")
    for flags in {"resize": "user=64"}, {"ranks": 2}, {"format": "npy", "only": "user"}:
        with pytest.raises(reshard.RefusedError, match="Hash ZCH"):
            reshard.convert(source, tmp_path / "out", **flags)
    reshard.convert(source, tmp_path / "out.pt", resize="item=64", verify=True)
    assert reshard.verify(source, tmp_path / "out.pt", resize="item=64").ok
    assert torch.load(tmp_path / "out.pt").keys() == model.state_dict().keys()
