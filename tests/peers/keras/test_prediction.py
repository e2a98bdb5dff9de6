"""Our predicted stacks against those that keras-rs builds, for seeded random jobs."""

import json
import random
from unittest import mock

import keras
import keras_rs
import pytest
from jax_tpu_embedding.sparsecore.lib.nn import embedding

import reshard
from reshard.conventions.keras_rs.config import layer_configs
from reshard.conventions.keras_rs.names import OPTIMIZERS, in_variable_order, variable_name
from reshard.layout.topology import Topology
from tests.peers.keras.checks import assert_equal_models, topology_file
from tests.peers.keras.job import Job

WORDS = ["a", "B", "user", "user_id", "zip", "item9", "item10", "é", "x.y", "long_name_" * 6]


def random_job(rng, widths=(3, 8, 12, 16), batches=(96, 2**17 + 5, 2**19)):
    names = rng.sample(WORDS, rng.randint(3, len(WORDS)))
    optimizers = ["sgd", "adagrad", keras.optimizers.Adagrad(), keras.optimizers.Adagrad(0.3)]
    optimizers += ["adam", keras.optimizers.AdamW(), keras.optimizers.Adam(beta_1=0.5), "ftrl"]
    optimizers = rng.sample(optimizers, 2)
    looked_up = names + rng.choices(names, k=rng.randint(0, 4))
    rng.shuffle(looked_up)
    keyed = {f"{rng.choice(WORDS)}{n}": name for n, name in enumerate(looked_up)}
    job = Job(
        devices=rng.choice([3, 4, 8]),
        cores=rng.choice([2, 4]),
        tables={name: (rng.randint(1, 300), rng.choice(widths)) for name in names},
        optimizers={name: rng.choice(optimizers) for name in names},
        combiners={name: "mean" for name in names if rng.random() < 0.15},
        features=rng.choice([looked_up, keyed, {"z": looked_up[:2], "b": tuple(looked_up[2:])}]),
        off_sparsecore=(names[-1],) if rng.random() < 0.3 else (),
        batch=rng.choice(batches),
    )
    stacking = rng.choice(["auto", "auto", "auto", None, [names[1], names[0]], [names[:2]]])
    if isinstance(stacking, list):
        job = job.but(optimizers=dict.fromkeys(names, optimizers[0]), combiners={})
    return job.but(stacking=stacking)


def built_without_rows(job):
    """The layer, and the name and shape of each of its stacks' variables in their order."""
    made = []

    def record(_, name, shape, **__):
        made.append((name, shape))
        return name

    stub = mock.patch.object(keras_rs.layers.DistributedEmbedding, "_add_sparsecore_weight", record)
    with job.machine(), stub:
        (layer := job.layer()).sparsecore_build()
    return layer, made


@pytest.mark.parametrize("seed", range(60))
def test_the_config_gives_the_librarys_own_stacks(seed):
    job = random_job(random.Random(seed))
    layer, variables = built_without_rows(job)
    text = json.dumps(keras.saving.serialize_keras_object(layer))
    config = layer_configs(text, "config")["embedding"]
    layouts = config.layouts(Topology(job.devices, job.cores))
    theirs = {
        name: (at.stack_name, at.row_offset_in_shard, at.shard_rotation)
        for name, spec in embedding.get_table_specs(layer._config.feature_specs).items()
        for at in [spec.setting_in_stack]
    }
    assert {at.name: (at.stack, at.offset, at.rotation) for at in layouts} == theirs
    slots = {table.name: OPTIMIZERS[table.optimizer] for table in config.tables}
    assert variables == [
        (variable_name(first.stack, slot), first.stack_shape)
        for first, *_ in in_variable_order(layouts)
        for slot in ("parameters", *slots[first.name])
    ]


@pytest.mark.parametrize("seed", range(3))
def test_stacks_split_and_join_as_the_cores_change(seed, tmp_path):
    rng = random.Random(seed)
    job = random_job(rng, widths=(5, 8), batches=(2**18,)).but(stacking="auto")
    job = job.but(optimizers={}, devices=(3, 8, 4)[seed], cores=2)
    (model := job.filled()).save(tmp_path / "in.keras")
    target = job.but(devices=(8, 3, 16)[seed], cores=(4, 2, 2)[seed])
    flags = {"source_layouts": topology_file(tmp_path, job), "verify": True, **target.target}
    report = reshard.convert(tmp_path / "in.keras", tmp_path / "out.keras", **flags)
    assert report.verification.ok
    assert len(report.stacks_before) != len(report.stacks_after)
    assert_equal_models(target.loaded(tmp_path / "out.keras"), model)


def test_without_a_config_the_batch_size_restacks(source, tmp_path):
    job = Job(4, 4, batch=4 * 2**17)
    flags = {"source_layouts": source.layouts, "batch_size": 2**17, **job.target}
    out = tmp_path / "out.weights.h5"
    report = reshard.convert(source.folder / "m.weights.h5", out, **flags)
    assert [stack.name for stack in report.stacks_after] == ["item_user", "wide", "zip"]
    assert_equal_models(job.loaded(out), source.model)
