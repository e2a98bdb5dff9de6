"""The spec of new stacks. What the source's spec says of features and optimizers carries over."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from reshard.conventions.jax.spec import count_feature_samples
from reshard.conventions.jax.stacking import SourceJob, Specified
from reshard.layout import jax_stacking, optimizers
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import IdLimits
from reshard.model.target import EditedTable, Stack
from reshard.protos.embedding_spec_pb2 import OptimizerSpec, StackSpec, TableSpec

_DEFAULT_IDS_PER_PARTITION = 256

Member = tuple[EditedTable, TableLayout]


def describe_stacks(stacks: Sequence[Stack], job: SourceJob) -> list[StackSpec]:
    """Returns the spec of one embedding's stacks, with stacks and tables in feature order."""
    members = [member for stack in stacks for member in stack.members]
    last = len(job.ranks)
    members.sort(key=lambda m: (not m[1].features, job.ranks.get(m[0].source, last)))
    first, layout = members[0]
    old = job.specs.get(first.source)
    samples, scale = old.samples if old else 0, Fraction(1)
    if layout.batch_per_core not in (0, samples // layout.cores):
        wanted = layout.batch_per_core * layout.cores
        scale, samples = Fraction(wanted, samples or wanted), wanted
    by_name: dict[str, list[Member]] = {}
    for member in members:
        by_name.setdefault(member[1].stack, []).append(member)
    return [_stack(group, job, scale, samples) for group in by_name.values()]


def set_id_limits(spec: StackSpec, limits: IdLimits) -> None:
    """Sets a stack's limits, and those of a lone table, since the library reads that one's."""
    tables = spec.table_specs if len(spec.table_specs) == 1 else []
    holders: list[StackSpec | TableSpec] = [spec, *tables]
    for holder in holders:
        holder.max_ids_per_partition = limits.max_ids_per_partition
        holder.max_unique_ids_per_partition = limits.max_unique_ids_per_partition


def _stack(members: Sequence[Member], job: SourceJob, scale: Fraction, usual: int) -> StackSpec:
    layout = members[0][1]
    olds = [job.specs.get(table.source) for table, _ in members]
    before = [old.stack for old in olds if old]
    stack = StackSpec(
        stack_name=layout.stack,
        stack_vocab_size=layout.stack_shape[0],
        stack_embedding_dim=layout.stack_shape[1],
        num_sparsecores=layout.cores,
        table_specs=[
            _table(*member, old, scale) for member, old in zip(members, olds, strict=True)
        ],
    )
    for limit in ("max_ids_per_partition", "max_unique_ids_per_partition"):
        stated = (getattr(old, limit) for old in before)
        setattr(stack, limit, max(stated, default=_DEFAULT_IDS_PER_PARTITION))
    if not before or before[0].HasField("activation_mem_bytes_limit"):
        stack.activation_mem_bytes_limit = (
            before[0].activation_mem_bytes_limit if before else jax_stacking.ACTIVATION_BYTES_LIMIT
        )
    features = [feature for table in stack.table_specs for feature in table.feature_specs]
    if len({old.stack_name for old in before}) == 1:
        # The features of several tables may alternate.
        features.sort(key=lambda feature: feature.row_offset)
    for feature in features:
        feature.row_offset = stack.total_sample_count
        stack.total_sample_count += count_feature_samples(feature)
    stack.total_sample_count += usual * sum(not table.feature_specs for table in stack.table_specs)
    return stack


def _table(
    table: EditedTable, layout: TableLayout, old: Specified | None, scale: Fraction
) -> TableSpec:
    spec = TableSpec()
    if old:
        spec.CopyFrom(old.table)
    spec.table_name = layout.name
    spec.vocab_size, spec.embedding_dim = layout.shape
    spec.padded_vocab_size, spec.padded_embedding_dim = layout.padded_shape
    spec.row_offset_in_shard, spec.shard_rotation = layout.offset, layout.rotation
    for feature in spec.feature_specs:
        feature.col_offset, feature.col_shift = layout.offset * layout.cores, layout.rotation
        for shape in filter(None, (feature.input_shape, feature.output_shape)):
            shape[0] = int(shape[0] * scale)
        if feature.output_shape[1:] and old and old.table.embedding_dim != layout.shape[1]:
            feature.output_shape[-1] = layout.shape[1]
    if not (old and table.source and table.slots == table.source.slots):
        # Only the kind of a new optimizer is known. Its settings are the job's.
        kind = optimizers.identify(table.slots) or "custom"
        spec.optimizer.CopyFrom(OptimizerSpec(type=kind.upper()))
    return spec
