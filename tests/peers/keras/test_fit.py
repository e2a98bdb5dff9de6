import keras
import numpy as np
import pytest
from jax_tpu_embedding.sparsecore.lib.nn import embedding

import reshard
from tests.support.ids import as_lists, random_ids


@pytest.mark.parametrize(("seed", "devices"), enumerate([1, 2, 4, 2]))
def test_with_the_pasted_lines_no_id_is_dropped(source, tmp_path, seed, devices):
    job, rng = source.job.but(devices=devices), np.random.default_rng(seed)
    ids = {name: random_ids(rng, (job.batch, 40), rows) for name, (rows, _) in job.tables.items()}
    np.savez(tmp_path / "ids.npz", **ids)
    options = {"ids": tmp_path / "ids.npz", "batch_size": job.batch // job.devices}
    (target,) = reshard.fit(
        source.archive, source_layouts=source.topology, **job.target, **options
    ).targets
    with job.machine():
        layer = job.layer()
        features = keras.tree.flatten(layer._feature_configs)
        exec(target.config["keras"], {"tables": [feature.table for feature in features]})
        layer.build(keras.tree.map_structure(lambda f: f.input_shape, layer._feature_configs))
    specs = keras.tree.flatten(layer._config.feature_specs)
    stacks = [spec.table_spec.stacked_table_spec for spec in specs]
    assert {stack.stack_name: stack.max_ids_per_partition for stack in stacks} == {
        stack.name: stack.suggested.max_ids_per_partition for stack in target.stacks
    }
    inputs = [
        np.fromiter((np.array(each, np.int32) for each in as_lists(ids[s.table_spec.name])), object)
        for s in specs
    ]
    stats = embedding.preprocess_sparse_dense_matmul_input(
        inputs, None, specs, devices, devices, num_sc_per_device=job.cores, allow_id_dropping=True
    )[1]
    assert not any(stats.id_drop_counters.values())
