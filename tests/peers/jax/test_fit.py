"""jax-tpu-embedding's own preprocessing judges the id limits."""

import dataclasses

import numpy as np
import pytest
from jax_tpu_embedding.sparsecore.lib.fdo import csv_file_fdo_client, file_fdo_client
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking
from jax_tpu_embedding.sparsecore.utils import utils

import reshard
from tests.peers.jax.job import Job
from tests.support.ids import as_lists, random_ids, random_slice, skewed_ids

TABLES = {"user": (5000, 8), "item": (1300, 8), "zip": (70, 8), "wide": (333, 12)}
# Each feature's table, and its samples for each example. Two share a table, and one is a sequence.
FEATURES = {
    "a_user": ("user", 1),
    "b_item": ("item", 1),
    "c_history": ("item", 3),
    "d_zip": ("zip", 1),
    "e_wide": ("wide", 1),
}
BATCHES = 2


@dataclasses.dataclass(frozen=True)
class SharingJob(Job):
    tables: dict = dataclasses.field(default_factory=TABLES.copy)
    batch: int = 1024

    def features(self):
        utils.NUM_SC_PER_DEVICE_MAP["cpu"] = self.cores
        tables = {
            name: embedding_spec.TableSpec(
                name=name,
                vocabulary_size=rows,
                embedding_dim=width,
                initializer=lambda key, shape, *_: np.zeros(shape, np.float32),
                optimizer=embedding_spec.AdagradOptimizerSpec(),
                combiner="sum",
            )
            for name, (rows, width) in self.tables.items()
        }
        features = [
            embedding_spec.FeatureSpec(
                name=name,
                table_spec=tables[table],
                input_shape=(self.batch * steps, 4),
                output_shape=(self.batch * steps, self.tables[table][1]),
            )
            for name, (table, steps) in FEATURES.items()
        ]
        size = self.devices, self.cores
        if self.stacks is None:
            table_stacking.auto_stack_tables(features, *size, self.rotation)
        for name, members in (self.stacks or {}).items():
            table_stacking.stack_tables(features, members, *size, self.rotation, stack_name=name)
        embedding.prepare_feature_specs_for_training(features, *size)
        return features

    def sample(self, path, seed):
        rng = np.random.default_rng(seed)
        ids = {
            name: skewed_ids(rng, BATCHES * self.batch * steps, self.tables[table][0])
            for name, (table, steps) in FEATURES.items()
        }
        np.savez(path, **ids)
        return ids

    def preprocess(self, features, ids):
        """The library's statistics for each batch."""
        for batch in range(BATCHES):
            ragged = []
            for feature in features:
                samples = as_lists(np.split(ids[feature.name], BATCHES)[batch])
                ragged.append(np.empty(len(samples), object))
                for index, sample in enumerate(samples):
                    ragged[-1][index] = np.array(sample, np.int32)
            yield embedding.preprocess_sparse_dense_matmul_input(
                ragged,
                None,
                features,
                self.devices,
                self.devices,
                num_sc_per_device=self.cores,
                allow_id_dropping=True,
            )[1]

    def needs(self, ids):
        features = self.features()
        names = {feature.table_spec.stacked_table_spec.stack_name for feature in features}
        roomy = dict.fromkeys(names, 4 * 5 * self.batch // (self.devices * self.cores) + 8)
        limits = embedding.SparseDenseMatmulInputStats(roomy, roomy)
        embedding.update_preprocessing_parameters(features, limits, self.cores)
        batches = list(self.preprocess(features, ids))
        fields = "max_ids_per_partition", "max_unique_ids_per_partition"
        return {
            name: [
                max(int(np.max(getattr(stats, field)[name])) for stats in batches)
                for field in (*fields, "required_buffer_size_per_sc")
            ]
            for name in names
        }

    def dropped(self, features, ids):
        return sum(sum(s.id_drop_counters.values()) for s in self.preprocess(features, ids))


AUTOMATIC = SharingJob()
BY_HAND = SharingJob(stacks={"mine": ["zip", "user", "item"]}, rotation=3)


@pytest.fixture(scope="module")
def folders(save):
    return {"automatic": save(AUTOMATIC).folder, "by hand": save(BY_HAND).folder}


def needs_of(target):
    return {
        s.name: [s.max_ids_per_partition, s.max_unique_ids_per_partition, s.buffer_size_per_core]
        for s in target.stacks
    }


@pytest.mark.parametrize("kind", ["automatic", "by hand"])
@pytest.mark.parametrize("devices, cores", [(1, 2), (1, 4), (4, 2), (4, 4), (32, 2), (64, 4)])
def test_the_limits_are_those_that_the_library_observes(folders, tmp_path, kind, devices, cores):
    job = (AUTOMATIC if kind == "automatic" else BY_HAND).but(devices=devices, cores=cores)
    ids = job.sample(tmp_path / "ids.npz", seed=devices * cores)
    report = reshard.fit(
        folders[kind], devices=devices, cores_per_device=cores, ids=tmp_path / "ids.npz"
    )
    assert needs_of(report.targets[0]) == job.needs(ids)


def test_stored_features_keep_their_proportions_in_another_batch(folders, tmp_path):
    job = AUTOMATIC.but(devices=8, cores=2, batch=8 * 40)
    ids = job.sample(tmp_path / "ids.npz", seed=1)
    report = reshard.fit(folders["automatic"], "v6e-2x4", ids=tmp_path / "ids.npz", batch_size=40)
    assert needs_of(report.targets[0]) == job.needs(ids)


def test_a_stored_feature_without_ids_is_named(folders, tmp_path):
    ids = AUTOMATIC.sample(tmp_path / "ids.npz", seed=2)
    del ids["c_history"]
    np.savez(tmp_path / "ids.npz", **ids)
    report = reshard.fit(folders["automatic"], "v5p-8", ids=tmp_path / "ids.npz")
    assert "no ids for 'c_history'" in report.warnings[-1]


def apply_limits(way, target, folder, features):
    if way == "pasted":
        exec(target.config["jax"], {"embedding": embedding, "feature_specs": features})
        return
    clients = {
        "npz": file_fdo_client.NPZFileFDOClient(folder),
        "csv": csv_file_fdo_client.CSVFileFDOClient(folder / "jax_csv"),
    }
    limits = clients[way].load()
    embedding.update_preprocessing_parameters(features, limits, target.cores_per_device)


WAYS = ["npz", "csv", "pasted"]


@pytest.mark.parametrize("way", WAYS)
def test_our_limits_stop_the_dropping_of_ids(folders, tmp_path, way):
    job = AUTOMATIC.but(devices=1, cores=4)
    ids, features = job.sample(tmp_path / "ids.npz", seed=3), job.features()
    assert job.dropped(features, ids) > 0
    (target,) = reshard.fit(
        folders["automatic"], "v5p-2", ids=tmp_path / "ids.npz", headroom=1, write_limits=tmp_path
    ).targets
    apply_limits(way, target, tmp_path, features)
    assert job.dropped(features, ids) == 0


@pytest.mark.parametrize("seed", range(60))
def test_with_the_default_headroom_nothing_aborts_or_is_dropped(folders, tmp_path, seed):
    rng = np.random.default_rng(seed)
    (devices, cores, batch), kind = random_slice(rng), rng.choice(list(folders))
    job = AUTOMATIC if kind == "automatic" else BY_HAND
    job = job.but(devices=devices, cores=cores, batch=devices * batch)
    ids = {
        name: random_ids(rng, (BATCHES * job.batch * steps, rng.choice([1, 4, 30])), TABLES[t][0])
        for name, (t, steps) in FEATURES.items()
    }
    np.savez(tmp_path / "ids.npz", **ids)
    size = {"devices": devices, "cores_per_device": cores, "batch_size": batch}
    report = reshard.fit(folders[kind], **size, ids=tmp_path / "ids.npz", write_limits=tmp_path)
    features = job.features()
    apply_limits(WAYS[seed % 3], report.targets[0], tmp_path, features)
    assert job.dropped(features, ids) == 0


def test_row_ids_overflow_just_where_we_warn_and_the_advice_mends_it(folders, tmp_path):
    def looked_up(job):
        """The core-local row that the library finds for the last id of `user`."""
        features = job.features()
        ids = [np.zeros((f.input_shape[0], 1), np.int32) for f in features]
        ids[0][0] = job.tables["user"][0] - 1
        inputs = embedding.preprocess_sparse_dense_matmul_input(
            ids, None, features, 1, 1, num_sc_per_device=2, allow_id_dropping=True
        )[0]
        setting = features[0].table_spec.setting_in_stack
        expected = setting.row_offset_in_shard + ids[0][0, 0] // 2
        return expected in inputs.lhs_embedding_ids[setting.stack_name]

    def codes(report):
        return [remark.code for remark in report.remarks if remark.level == "warning"]

    for rows, overflows in (1_000_000_000, False), (1_450_000_000, True):
        job = AUTOMATIC.but(devices=1, cores=2, batch=2, stacks={"big": ["item", "user"]})
        job = job.but(tables=TABLES | {"user": (rows, 8), "item": (rows, 8)})
        flags = {"to": "v6e-1", "resize": {"user": rows, "item": rows}}
        assert looked_up(job) != overflows
        assert ("too-many-rows" in codes(reshard.fit(folders["automatic"], **flags))) == overflows
    assert looked_up(job.but(stacks={"a": ["item", "zip"], "b": ["user"]}))
    split = reshard.fit(folders["automatic"], **flags, stack=["item,zip", "user"])
    assert "too-many-rows" not in codes(split)


def test_convert_stores_the_new_limits_and_inspect_shows_them(folders, tmp_path):
    def stored(path):
        stacks = reshard.inspect(path).stacks
        return {s.name: [s.max_ids_per_partition, s.max_unique_ids_per_partition] for s in stacks}

    source, job = folders["automatic"], AUTOMATIC.but(devices=1, cores=4)
    ids = job.sample(tmp_path / "ids.npz", seed=4)
    plain = reshard.convert(source, tmp_path / "plain", to="v5p-2")
    assert any("retuning" in line and "the old ones" in line for line in plain.warnings)
    assert stored(tmp_path / "plain") == stored(source)
    tuned = reshard.convert(
        source, tmp_path / "tuned", to="v5p-2", ids=tmp_path / "ids.npz", headroom=1
    )
    assert not any("retuning" in line or "--ids" in line for line in tuned.warnings)
    assert stored(tmp_path / "tuned") == {name: n[:2] for name, n in job.needs(ids).items()}
    job.restore(tmp_path / "tuned")
