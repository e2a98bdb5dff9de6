import keras
import numpy as np

import reshard
from tests.support.ids import skewed_ids


def test_the_pasted_lines_reach_the_stacks(source, tmp_path):
    job, rng = source.job.but(devices=2), np.random.default_rng(0)
    ids = {name: skewed_ids(rng, job.batch, rows) for name, (rows, _) in job.tables.items()}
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
