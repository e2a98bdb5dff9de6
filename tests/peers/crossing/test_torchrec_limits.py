"""TorchRec's preprocessor judges our limits, with JAX's compiled code in place of its own."""

import itertools
import pickle
import subprocess

import numpy as np
import pytest
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking

from tests.support.samples import ROOT

CASES = 36


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrec")
    command = [ROOT / ".venv-torch/bin/python", "-m", "tests.peers.torchrec.preprocessing"]
    subprocess.run([*command, folder, str(CASES)], cwd=ROOT, check=True)
    return pickle.loads((folder / "cases.pickle").read_bytes())


def feature_specs(stack, shapes, devices, cores):
    """JAX's description of a stack, with the places and the limits that TorchRec gave it."""
    name, features = stack["name"], []
    for feature in stack["features"]:
        (rows, width), samples = shapes[feature["name"]], feature["batch_size"] * devices
        table = embedding_spec.TableSpec(
            name=feature["name"],
            vocabulary_size=rows,
            embedding_dim=width,
            initializer=np.zeros,
            optimizer=embedding_spec.SGDOptimizerSpec(),
            combiner="sum",
        )
        sizes = {"input_shape": (samples, 1), "output_shape": (samples, width)}
        features.append(embedding_spec.FeatureSpec(name=feature["name"], table_spec=table, **sizes))
    names = [feature.name for feature in features]
    table_stacking.stack_tables(features, names, devices, cores, cores, stack_name=name)
    embedding.prepare_feature_specs_for_training(features, devices, cores)
    for ours, theirs in zip(features, stack["features"], strict=True):
        place = ours.id_transformation
        assert (place.col_offset, place.col_shift % (devices * cores)) == (
            theirs["col_offset"],
            theirs["col_shift"] % (devices * cores),
        )
    limits = embedding.SparseDenseMatmulInputStats(
        {name: stack["max_ids_per_partition"]},
        {name: stack["max_unique_ids_per_partition"]},
        {name: stack["suggested_coo_buffer_size_per_device"] // cores},
    )
    embedding.update_preprocessing_parameters(features, limits, cores)
    return features


def ragged(by_device):
    samples = [
        np.array(ids[start:stop], np.int32)
        for ids, offsets in by_device
        for start, stop in itertools.pairwise(offsets)
    ]
    return np.fromiter(samples, object)


@pytest.mark.parametrize("seed", range(CASES))
def test_with_the_pasted_lines_nothing_aborts_or_is_dropped(recorded, seed):
    shapes, case = recorded[0], recorded[1][seed]
    devices, cores = case["devices"], case["cores"]
    for stack in case["stacks"]:
        name, features, most = stack["name"], feature_specs(stack, shapes, devices, cores), 0
        for start in range(0, len(case["inputs"]), devices):
            batch = [inputs[name] for inputs in case["inputs"][start : start + devices]]
            ids = [ragged(by_device) for by_device in zip(*batch, strict=True)]
            stats = embedding.preprocess_sparse_dense_matmul_input(
                ids,
                None,
                features,
                devices,
                devices,
                num_sc_per_device=cores,
                allow_id_dropping=True,
            )[1]
            assert not any(stats.id_drop_counters.values())
            most = max(most, np.max(stats.max_ids_per_partition[name]))
        assert most == case["observed"][name]
