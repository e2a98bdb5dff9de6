import types

import pytest

import reshard
from tests.peers.keras.checks import topology_file
from tests.peers.keras.job import Job, values_of


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """One model in each kind of file, with a topology file and a full layouts file."""
    folder, job = tmp_path_factory.mktemp("source"), Job()
    model = job.filled()
    model.save(folder / "m.keras")
    model.save(str(folder / "unzipped"), zipped=False)
    model.save_weights(folder / "m.weights.h5")
    model.save_weights(folder / "set.weights.json", max_shard_size=20_000 / 2**30)
    topology, layouts = topology_file(folder, job), folder / "layouts.pbtxt"
    layouts.write_text(
        topology.read_text()
        + "".join(
            f'tables {{ table_name: "{name}" unsharded_shape: {list(shape)} '
            f'stacked_table_name: "{"wide" if name == "wide" else "narrow"}" }}\n'
            for name, shape in sorted(job.tables.items())
        )
    )
    assert reshard.verify(folder / "m.keras", source_layouts=topology).ok
    return types.SimpleNamespace(
        job=job,
        model=model,
        values=values_of(model),
        folder=folder,
        archive=folder / "m.keras",
        topology=topology,
        layouts=layouts,
    )
