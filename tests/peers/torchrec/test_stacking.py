"""Our predictions against TorchRec's own stacker, on seeded random jobs."""

import random
from types import SimpleNamespace

import pytest
import torchrec
from torchrec.experimental.torch_tpu import SparseCoreEmbeddingConfig
from torchrec.experimental.torch_tpu.checkpoint.utils import serialize_stacked_configs
from torchrec.experimental.torch_tpu.modules import table_stacking

from reshard.conventions.torchrec import marker
from reshard.conventions.torchrec import stacking as torchrec_stacking
from reshard.formats.dcp import FORMAT
from reshard.layout.stacking import Candidate
from reshard.layout.table import build_stack
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.job_facts import NextJob
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks import Remarks


def random_job(rng):
    count, sequences = rng.randint(1, 12), rng.random() < 0.3
    names = {"".join(rng.choices("abAB_é9", k=rng.choice([1, 4, 30, 60]))) for _ in range(count)}
    return [
        SimpleNamespace(
            name=name,
            shape=(rng.choice([1, 64, rng.randrange(1, 10**6)]), rng.choice([5, 8, 120, 128, 256])),
            features=[f"{name}{index}" for index in range(rng.choice([1, 1, 2, 5]))],
            pooling=None if sequences else rng.choice(["SUM", "SUM", "MEAN"]),
            length=rng.choice([2, 7]) if sequences else None,
        )
        for name in rng.sample(sorted(names), len(names))
    ]


def random_topology(rng):
    return Topology(rng.choice([1, 2, 3, 8, 64]), rng.choice([1, 2, 4]))


def config_of(table):
    rows, width = table.shape
    fields = {"name": table.name, "num_embeddings": rows, "embedding_dim": width}
    fields["feature_names"] = table.features
    if table.pooling:
        config = torchrec.EmbeddingBagConfig(**fields, pooling=torchrec.PoolingType[table.pooling])
    else:
        config = torchrec.EmbeddingConfig(**fields)
    return SparseCoreEmbeddingConfig(config, max_seq_len=table.length)


def their_marker(job, topology, batch=None, by_hand=None):
    configs, sizes = list(map(config_of, job)), (topology.devices, topology.cores_per_device)
    if by_hand:
        table_stacking.stack_tables(configs, by_hand["tables"], *sizes, **by_hand["options"])
    if batch:
        table_stacking.auto_stack_tables(configs, *sizes, batch_size=batch)
    stacks = serialize_stacked_configs(table_stacking.prepare_tables_for_stacking(configs, *sizes))
    return {"world_size": sizes[0], "num_sc_per_device": sizes[1], "stacked_configs": stacks}


def layouts_in(stored):
    return {at for stack in marker.parse(stored, []).stacks.values() for at, _ in stack}


def predicted(stored, topology, **hints):
    lookups = dict(member for stack in marker.parse(stored, []).stacks.values() for member in stack)
    tables = [Table("ebc", layout, {}) for layout in sorted(lookups, key=str)]
    source = Checkpoint(format="dcp", path="source", tables=tables, others={}, files={})
    edited = [EditedTable("ebc", t.name, t.shape, t, t.shape[0], {}) for t in tables]
    hints = StackingHints(**hints)
    facts = torchrec_stacking.job_facts(tables, lambda table: lookups[table.layout])
    return set(FORMAT.predict(NextJob(edited, topology, hints, source, facts, Remarks())))


@pytest.mark.parametrize("seed", range(4))
def test_automatic_stacks_and_their_marker(seed):
    rng = random.Random(seed)
    for _ in range(100):
        job, topology, batch = random_job(rng), random_topology(rng), rng.choice([4, 2048, 12288])
        lookups = {t.name: marker.Lookup(tuple(t.features), t.pooling, t.length) for t in job}
        shapes = {table.name: table.shape for table in job}
        candidates = [
            Candidate(name, shapes[name], (at.pooling, at.length), at.samples * batch)
            for name, at in lookups.items()
        ]
        stacks = {}
        for names in torchrec_stacking.auto_stack(candidates, topology.cores_per_device):
            name = torchrec_stacking.stack_name(names)
            layouts = build_stack(name, {table: shapes[table] for table in names}, topology)
            stacks[name] = [(layout, lookups[layout.name]) for layout in layouts]
        theirs = their_marker(job, topology, batch)
        assert marker.serialize(marker.Marker(topology, stacks)) == theirs


@pytest.mark.parametrize("seed", range(4))
def test_a_job_is_predicted_from_its_own_checkpoint(seed):
    rng = random.Random(100 + seed)
    for _ in range(100):
        job, old, new = random_job(rng), Topology(8, rng.choice([2, 4])), random_topology(rng)
        batch, by_hand, hints = rng.choice([None, 4, 4]), None, {}
        alike = [table.name for table in job if table.pooling == job[0].pooling]
        if len(alike) > 1 and rng.random() < 0.4:
            options = rng.choice([{"stack_table_name": "mine"}, {"rotation": 3}, {}])
            by_hand = {"tables": alike[:3], "options": options}
        stored = their_marker(job, old, batch, by_hand)
        if batch and not by_hand:
            batch = hints["batch_size"] = rng.choice([4, 2048, 12288])
        theirs = layouts_in(their_marker(job, new, batch, by_hand))
        assert predicted(stored, new, **hints) == theirs
