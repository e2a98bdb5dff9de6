from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EmbeddingSpec(_message.Message):
    __slots__ = ["stacked_table_specs"]
    STACKED_TABLE_SPECS_FIELD_NUMBER: _ClassVar[int]
    stacked_table_specs: _containers.RepeatedCompositeFieldContainer[StackSpec]
    def __init__(self, stacked_table_specs: _Optional[_Iterable[_Union[StackSpec, _Mapping]]] = ...) -> None: ...

class FeatureSpec(_message.Message):
    __slots__ = ["col_offset", "col_shift", "feature_name", "input_shape", "output_shape", "row_offset"]
    COL_OFFSET_FIELD_NUMBER: _ClassVar[int]
    COL_SHIFT_FIELD_NUMBER: _ClassVar[int]
    FEATURE_NAME_FIELD_NUMBER: _ClassVar[int]
    INPUT_SHAPE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SHAPE_FIELD_NUMBER: _ClassVar[int]
    ROW_OFFSET_FIELD_NUMBER: _ClassVar[int]
    col_offset: int
    col_shift: int
    feature_name: str
    input_shape: _containers.RepeatedScalarFieldContainer[int]
    output_shape: _containers.RepeatedScalarFieldContainer[int]
    row_offset: int
    def __init__(self, feature_name: _Optional[str] = ..., input_shape: _Optional[_Iterable[int]] = ..., output_shape: _Optional[_Iterable[int]] = ..., row_offset: _Optional[int] = ..., col_offset: _Optional[int] = ..., col_shift: _Optional[int] = ...) -> None: ...

class OptimizerSpec(_message.Message):
    __slots__ = ["bool_params", "float_params", "learning_rate", "learning_rate_tag", "type"]
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    class BoolParamsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bool
        def __init__(self, key: _Optional[str] = ..., value: bool = ...) -> None: ...
    class FloatParamsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ADAGRAD: OptimizerSpec.Type
    ADAGRAD_MOMENTUM: OptimizerSpec.Type
    ADAM: OptimizerSpec.Type
    BOOL_PARAMS_FIELD_NUMBER: _ClassVar[int]
    CUSTOM: OptimizerSpec.Type
    F2A: OptimizerSpec.Type
    FLOAT_PARAMS_FIELD_NUMBER: _ClassVar[int]
    FTRL: OptimizerSpec.Type
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_TAG_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_TYPE_UNSPECIFIED: OptimizerSpec.Type
    SGD: OptimizerSpec.Type
    TYPE_FIELD_NUMBER: _ClassVar[int]
    bool_params: _containers.ScalarMap[str, bool]
    float_params: _containers.ScalarMap[str, float]
    learning_rate: float
    learning_rate_tag: str
    type: OptimizerSpec.Type
    def __init__(self, type: _Optional[_Union[OptimizerSpec.Type, str]] = ..., learning_rate: _Optional[float] = ..., learning_rate_tag: _Optional[str] = ..., float_params: _Optional[_Mapping[str, float]] = ..., bool_params: _Optional[_Mapping[str, bool]] = ...) -> None: ...

class StackSpec(_message.Message):
    __slots__ = ["activation_mem_bytes_limit", "max_ids_per_partition", "max_unique_ids_per_partition", "num_sparsecores", "stack_embedding_dim", "stack_name", "stack_vocab_size", "table_specs", "total_sample_count"]
    ACTIVATION_MEM_BYTES_LIMIT_FIELD_NUMBER: _ClassVar[int]
    MAX_IDS_PER_PARTITION_FIELD_NUMBER: _ClassVar[int]
    MAX_UNIQUE_IDS_PER_PARTITION_FIELD_NUMBER: _ClassVar[int]
    NUM_SPARSECORES_FIELD_NUMBER: _ClassVar[int]
    STACK_EMBEDDING_DIM_FIELD_NUMBER: _ClassVar[int]
    STACK_NAME_FIELD_NUMBER: _ClassVar[int]
    STACK_VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    TABLE_SPECS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    activation_mem_bytes_limit: int
    max_ids_per_partition: int
    max_unique_ids_per_partition: int
    num_sparsecores: int
    stack_embedding_dim: int
    stack_name: str
    stack_vocab_size: int
    table_specs: _containers.RepeatedCompositeFieldContainer[TableSpec]
    total_sample_count: int
    def __init__(self, stack_name: _Optional[str] = ..., stack_vocab_size: _Optional[int] = ..., stack_embedding_dim: _Optional[int] = ..., total_sample_count: _Optional[int] = ..., max_ids_per_partition: _Optional[int] = ..., max_unique_ids_per_partition: _Optional[int] = ..., num_sparsecores: _Optional[int] = ..., table_specs: _Optional[_Iterable[_Union[TableSpec, _Mapping]]] = ..., activation_mem_bytes_limit: _Optional[int] = ...) -> None: ...

class TableSpec(_message.Message):
    __slots__ = ["combiner", "embedding_dim", "feature_specs", "max_ids_per_partition", "max_unique_ids_per_partition", "optimizer", "padded_embedding_dim", "padded_vocab_size", "row_offset_in_shard", "shard_rotation", "table_name", "vocab_size"]
    COMBINER_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_DIM_FIELD_NUMBER: _ClassVar[int]
    FEATURE_SPECS_FIELD_NUMBER: _ClassVar[int]
    MAX_IDS_PER_PARTITION_FIELD_NUMBER: _ClassVar[int]
    MAX_UNIQUE_IDS_PER_PARTITION_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PADDED_EMBEDDING_DIM_FIELD_NUMBER: _ClassVar[int]
    PADDED_VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    ROW_OFFSET_IN_SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARD_ROTATION_FIELD_NUMBER: _ClassVar[int]
    TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    combiner: str
    embedding_dim: int
    feature_specs: _containers.RepeatedCompositeFieldContainer[FeatureSpec]
    max_ids_per_partition: int
    max_unique_ids_per_partition: int
    optimizer: OptimizerSpec
    padded_embedding_dim: int
    padded_vocab_size: int
    row_offset_in_shard: int
    shard_rotation: int
    table_name: str
    vocab_size: int
    def __init__(self, table_name: _Optional[str] = ..., vocab_size: _Optional[int] = ..., embedding_dim: _Optional[int] = ..., max_ids_per_partition: _Optional[int] = ..., max_unique_ids_per_partition: _Optional[int] = ..., padded_vocab_size: _Optional[int] = ..., padded_embedding_dim: _Optional[int] = ..., row_offset_in_shard: _Optional[int] = ..., shard_rotation: _Optional[int] = ..., feature_specs: _Optional[_Iterable[_Union[FeatureSpec, _Mapping]]] = ..., combiner: _Optional[str] = ..., optimizer: _Optional[_Union[OptimizerSpec, _Mapping]] = ...) -> None: ...
