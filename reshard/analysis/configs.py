"""Suggested limits in the forms that jobs take: lines of Python, and files for FDO clients."""

from __future__ import annotations

import csv
import io
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from reshard import storage
from reshard.analysis.limits import StackFit, Suggested
from reshard.layout.topology import Topology

FORMATS = {"tensorflow": "tf", "jax": "orbax", "keras": "keras", "torchrec": "dcp"}
"""The format of each framework that limits are given for."""
_OTHER_PROCESS = re.compile(r"fdo_stats_[1-9]\d*_\d+\.(npz|csv)")


def frameworks_served(format: str, has_sequences: bool) -> list[str]:
    """Returns the frameworks that limits hold for, once they are counted for this format."""
    if not has_sequences:
        return list(FORMATS)
    return [name for name in FORMATS if (name == "torchrec") == (format == FORMATS["torchrec"])]


def config_lines(
    stacks: Sequence[StackFit], topology: Topology, frameworks: Collection[str]
) -> dict[str, str]:
    """Returns Python to paste for each framework, or nothing if no stack has limits."""
    by_stack, by_table = _by_stack(stacks), _by_table(stacks)
    if not by_stack:
        return {}
    ids = {name: limits.max_ids_per_partition for name, limits in by_stack.items()}
    unique = {name: limits.max_unique_ids_per_partition for name, limits in by_stack.items()}
    buffers = {name: limits.buffer_size_per_core for name, limits in by_stack.items()}
    pairs = {
        name: (limits.max_ids_per_partition, limits.max_unique_ids_per_partition)
        for name, limits in by_table.items()
    }
    triples = {
        name: (*pairs[name], limits.buffer_size_per_core * topology.cores_per_device)
        for name, limits in by_table.items()
    }
    per_sample = max(limits.max_ids_per_chip_per_sample for limits in by_stack.values())
    lines = {
        "tensorflow": (
            "# TensorFlow: give this to TPUEmbeddingV2. It keeps the rest of an earlier one.\n"
            "import dataclasses\n"
            "earlier = locals().get('sparse_core_embedding_config') or (\n"
            "    tf.tpu.experimental.embedding.SparseCoreEmbeddingConfig())\n"
            "sparse_core_embedding_config = dataclasses.replace(\n"
            "    earlier,\n"
            "    max_ids_per_chip_per_sample="
            f"max(earlier.max_ids_per_chip_per_sample, {per_sample}),\n"
            f"    max_ids_per_table=(earlier.max_ids_per_table or {{}}) | {ids},\n"
            f"    max_unique_ids_per_table=(earlier.max_unique_ids_per_table or {{}}) | {unique},\n"
            ")\n"
        ),
        "jax": (
            "# JAX: after prepare_feature_specs_for_training.\n"
            "limits = embedding.SparseDenseMatmulInputStats(\n"
            f"    max_ids_per_partition={ids},\n"
            f"    max_unique_ids_per_partition={unique},\n"
            f"    required_buffer_size_per_sc={buffers},\n"
            ")\n"
            "embedding.update_preprocessing_parameters(feature_specs, limits, "
            f"num_sc_per_device={topology.cores_per_device})\n"
        ),
        "keras": (
            "# keras-rs on JAX: before the layer is made from these TableConfigs.\n"
            f"limits = {pairs}\n"
            "for table in (table for table in tables if table.name in limits):\n"
            "    table.max_ids_per_partition, table.max_unique_ids_per_partition = "
            "limits[table.name]\n"
        ),
        "torchrec": (
            "# TorchRec: before the collection is made from these SparseCoreEmbeddingConfigs.\n"
            f"limits = {triples}\n"
            "for table in (table for table in tables if table.name in limits):\n"
            "    (table.max_ids_per_partition, table.max_unique_ids_per_partition,\n"
            "     table.suggested_coo_buffer_size_per_device) = limits[table.name]\n"
        ),
    }
    return {name: lines[name] for name in frameworks}


def write_limits(
    folder: str, stacks: Sequence[StackFit], topology: Topology, config: Mapping[str, str]
) -> list[str]:
    """Writes the files for the frameworks that `config` has lines for, and returns their paths."""
    # A client reads the newest file of each process, and we write as process 0.
    name, by_stack = f"fdo_stats_0_{time.time_ns()}", _by_stack(stacks)
    arrays: dict[str, Any] = {}
    for stack, limits in by_stack.items():
        for ending, value, length in (
            ("max_ids", limits.max_ids_per_partition, topology.cores),
            ("max_unique_ids", limits.max_unique_ids_per_partition, topology.cores),
            ("required_buffer_size", limits.buffer_size_per_core, topology.cores_per_device),
        ):
            arrays[f"{stack}_{ending}"] = np.full(length, value, np.int64)
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    # TorchRec records limits by stack, but looks them up by table.
    torchrec_rows = [
        (key, limits.max_ids_per_partition, limits.max_unique_ids_per_partition, 0)
        for key, limits in _largest([*by_stack.items(), *_by_table(stacks).items()]).items()
    ]
    files = {}
    if "jax" in config:
        files[f"{name}.npz"] = archive.getvalue()
    if "torchrec" in config:
        heading = "table_name,max_ids,max_unique_ids,dropped_count"
        files[f"{name}.csv"] = _csv(heading, torchrec_rows)
    if "jax" in config:
        # JAX's CSV client looks for the same name as TorchRec's, but for other columns.
        jax_rows = [(key, " ".join(map(str, values))) for key, values in arrays.items()]
        files[f"jax_csv/{name}.csv"] = _csv("key,values", jax_rows)
    files |= {f"limits_{framework}.txt": lines.encode() for framework, lines in config.items()}
    for relative, data in files.items():
        storage.put(f"{folder}/{relative}", data)
        storage.remove_old_drafts(f"{folder}/{relative}".rpartition("/")[0])
    return [f"{folder}/{relative}" for relative in files]


def has_other_processes(folder: str) -> bool:
    """Whether the folder holds statistics that an FDO client would mix with ours."""
    return any(map(_OTHER_PROCESS.fullmatch, storage.children(folder)))


def _csv(heading: str, rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([heading.split(","), *rows])
    return text.getvalue().encode()


def _by_stack(stacks: Sequence[StackFit]) -> Mapping[str, Suggested]:
    return _largest((stack.name, stack.suggested) for stack in stacks if stack.suggested)


def _by_table(stacks: Sequence[StackFit]) -> Mapping[str, Suggested]:
    """Gives each table its stack's limits, since the libraries take the largest in a stack."""
    return _largest((name, s.suggested) for s in stacks if s.suggested for name in s.tables)


def _largest(named: Iterable[tuple[str, Suggested]]) -> dict[str, Suggested]:
    """Returns the limits by name. A name that two embeddings use gets enough for both."""
    found: dict[str, Suggested] = {}
    for name, new in named:
        found[name] = Suggested(*map(max, astuple(found.get(name, new)), astuple(new)))
    return found
