"""From one JAX job to another. The library restores the result, and makes the spec it must have."""

import numpy as np
import pytest
from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils

import reshard
from tests.peers.jax.checks import assert_restores, stored_spec
from tests.peers.jax.job import TABLES, Job, stacks_of
from tests.support.values import assert_same, read_values


def move(saved, target, folder, **options):
    report = reshard.convert(
        saved.folder, folder, devices=target.devices, cores_per_device=target.cores, **options
    )
    assert stored_spec(folder / "7") == target.spec()
    return report


def move_and_restore(saved, target, folder, **options):
    report = move(saved, target, folder, verify=True, **options)
    assert report.verification.ok
    assert_restores(target, folder, saved.values, saved.state)
    return report


def test_reads_what_the_library_saved(source):
    assert_same(read_values(source.folder), source.values)


@pytest.mark.parametrize(("devices", "cores"), [(16, 2), (8, 2), (3, 4), (1, 4)])
def test_another_topology(source, tmp_path, devices, cores):
    move_and_restore(source, Job(devices, cores), tmp_path)


def test_every_optimizer_with_sgd_first(save, tmp_path):
    names = ["sgd", "adam", "ftrl", "adagrad_momentum", "laprop", "f2a"]
    tables = {f"t{index}": (20 + index, 8) for index in range(len(names))} | {"u": (9, 8)}
    job = Job(3, 2, tables, "adam", dict(zip(tables, names, strict=False)))
    move_and_restore(save(job), job.but(devices=4, cores=4), tmp_path)


def test_long_names_with_dots_are_hashed(save, tmp_path):
    job = Job(tables={f"tower.{name}.id_embedding": shape for name, shape in TABLES.items()})
    assert "..." in job.spec().stacked_table_specs[0].stack_name
    move_and_restore(save(job), job.but(devices=8, cores=2), tmp_path)


def test_stacks_split_and_merge_at_the_activation_limit(save, tmp_path):
    many = Job(8, 4, batch=3 << 18)
    few = many.but(devices=4)
    assert [len(job.spec().stacked_table_specs) for job in (many, few)] == [3, 4]
    saved = save(many)
    move_and_restore(saved, few, tmp_path / "split")
    move_and_restore(saved, many.but(devices=16), tmp_path / "merged")
    move(saved, few.but(batch=256), tmp_path / "small", batch_size=64)


def test_hand_made_stacks_stay(save, tmp_path):
    job = Job(stacks={"mine": ["zip", "wide", "user"]})
    move_and_restore(save(job), job.but(devices=6, cores=2), tmp_path)


def test_unstacked_tables_stay_unstacked(save, tmp_path):
    job = Job(stacks={})
    move(save(job), job.but(devices=8), tmp_path)


@pytest.mark.parametrize("rotation", [0, 3])
def test_a_custom_rotation_is_kept_and_reported(save, tmp_path, rotation):
    job = Job(rotation=rotation)
    report = move_and_restore(save(job), job.but(devices=16, cores=2), tmp_path)
    assert any(f"custom rotation of {rotation}" in warning for warning in report.warnings)
    report = reshard.convert(report.source, tmp_path / "tf", format="tf", dry_run=True)
    assert any("custom name, order or rotation" in warning for warning in report.warnings)


def test_stacking_flags(source, tmp_path):
    move(source, Job(8, stacks={}), tmp_path / "none", no_stacking=True)
    chosen = Job(8, stacks={"zip_user": ["zip", "user"]})
    move_and_restore(source, chosen, tmp_path / "chosen", stack=["zip,user"])


def test_like_another_checkpoint(source, save, tmp_path):
    target = Job(6, 2, stacks={"other": ["item", "zip", "user"]}, rotation=5, batch=768)
    reshard.convert(source.folder, tmp_path, like=save(target).folder)
    assert stored_spec(tmp_path / "7") == target.spec()
    assert_restores(target, tmp_path, source.values, source.state)


def test_edits(source, tmp_path):
    edits = {"drop": ["item"], "resize": {"user": 300}, "rename": {"zip": "code"}}
    reshard.convert(
        source.folder, tmp_path, add={"new": (11, 8)}, optimizer="ftrl", init="zeros", **edits
    )
    old = source.values
    fresh = {"parameters": 0, "accumulators": 0.1, "linears": 0}
    shapes = {"user": (300, 5), "code": (70, 8), "wide": (33, 12), "new": (11, 8)}
    values = {t: {s: np.full(shapes[t], v, np.float32) for s, v in fresh.items()} for t in shapes}
    for name, before in {"user": "user", "code": "zip", "wide": "wide"}.items():
        for slot, cells in old[before].items():
            values[name][slot][: len(cells)] = cells
    assert_restores(Job(tables=shapes, optimizer="ftrl"), tmp_path, values, source.state)


def test_dropping_the_slots_gives_an_sgd_job(source, tmp_path):
    reshard.convert(source.folder, tmp_path, drop_slots=True)
    values = {name: {"parameters": slots["parameters"]} for name, slots in source.values.items()}
    assert_restores(Job(optimizer="sgd"), tmp_path, values, source.state)


def test_padding_is_zero_and_accumulators_start_above_it(source, tmp_path):
    reshard.convert(source.folder, tmp_path, to="v6e-16")
    wide = stacks_of(Job(16, 2).restore(tmp_path)[0])["wide"]
    assert not np.asarray(wide.table)[:, 12:].any()
    assert (np.asarray(wide.slot.accumulator)[:, 12:] == np.float32(0.1)).all()


def test_unsharded_and_back(source, tmp_path):
    reshard.convert(source.folder, tmp_path / "plain", to="unsharded")
    assert_same(read_values(tmp_path / "plain"), source.values)
    reshard.convert(tmp_path / "plain", tmp_path / "back", to="v6e-8")
    assert stored_spec(tmp_path / "back/7") == Job(8, 2).spec()
    assert_restores(Job(8, 2), tmp_path / "back", source.values, source.state)


@pytest.fixture(scope="module")
def even(save):
    """The library's converter fails unless rows divide over the devices that it finds."""
    return save(Job(tables={"user": (152, 5), "item": (104, 8), "zip": (72, 8)}))


def library_convert(folder, to, topology=None):
    checkpoint_utils.convert_cross_topology_checkpoint(
        input_checkpoint_path=folder,
        output_checkpoint_path=to,
        target_topology=topology and checkpoint_utils.TargetTopology(*topology),
    )


def test_the_librarys_converter_takes_our_output_and_we_take_its(even, tmp_path):
    reshard.convert(even.folder, tmp_path / "ours", to="v5p-16")
    library_convert(tmp_path / "ours", tmp_path / "theirs", (8, 2))
    report = reshard.convert(tmp_path / "theirs", tmp_path / "again", to="v5p-8")
    assert any("how many devices" in warning for warning in report.warnings)
    with pytest.raises(reshard.RefusedError, match="Say where"):
        reshard.convert(tmp_path / "theirs", tmp_path / "tf", format="tf")
    crossed = reshard.convert(tmp_path / "theirs", tmp_path / "tf", format="tf", to="v5p-8")
    assert not any("custom" in warning for warning in crossed.warnings)
    assert_restores(even.job, tmp_path / "again", even.values, even.state)
    library_convert(even.folder, tmp_path / "plain")
    assert_same(read_values(tmp_path / "plain"), even.values)


def test_plain_tables_beside_a_stale_spec_are_never_taken_for_sharded(save, tmp_path):
    saved = save(Job(tables={"even": (256, 8)}))
    library_convert(saved.folder, tmp_path / "plain")
    with pytest.raises(reshard.ReshardError, match="more than one way") as refusal:
        reshard.open(tmp_path / "plain")
    flag = str(refusal.value).rpartition("--table ")[2]
    assert_same(read_values(tmp_path / "plain", table=[flag]), saved.values)
    reshard.convert(tmp_path / "plain", tmp_path / "back", table=[flag], to="v6e-4")
    assert_same(read_values(tmp_path / "back"), saved.values)
    assert_restores(saved.job.but(cores=2), tmp_path / "back", saved.values, saved.state)


def test_into_plain_tables_beside_a_stale_spec(even, tmp_path):
    library_convert(even.folder, tmp_path / "host")
    reshard.convert(even.folder, tmp_path / "out", into=tmp_path / "host")
    assert_same(read_values(tmp_path / "out"), even.values)


@pytest.mark.parametrize("stacks", [None, {"pair": ["zip", "user"]}])
def test_a_widened_table_is_stacked_as_the_job_does(save, tmp_path, stacks):
    source = save(Job(stacks=stacks))
    target = Job(8, 2, TABLES | {"zip": (70, 14)}, stacks=stacks)
    reshard.convert(source.folder, tmp_path, to="v6e-8", widen={"zip": 14}, init="zeros")
    values = source.values
    for slot, start in (("parameters", 0), ("accumulators", 0.1)):
        values["zip"][slot] = np.pad(values["zip"][slot], [(0, 0), (0, 6)], constant_values=start)
    assert_restores(target, tmp_path, values, source.state)
    features = [
        {t.table_name: t.feature_specs[0] for s in spec.stacked_table_specs for t in s.table_specs}
        for spec in (stored_spec(tmp_path / "7"), target.spec())
    ]
    assert features[0] == features[1]


def test_the_batch_size_is_that_of_the_first_feature_alone(save, tmp_path):
    job = Job(shared=("user",))
    move(save(job), job.but(devices=8, cores=2, batch=768), tmp_path, batch_size=96)
