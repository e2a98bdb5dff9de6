from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Layout(_message.Message):
    __slots__ = ["embedding", "fdo_key", "num_features", "num_partitions", "num_sparse_cores", "optimizer", "per_sparse_core_batch_size", "sparse_core_shard_rotation", "sparse_core_shard_row_offset", "stacked_table_name", "table_name", "total_rows_per_sparse_core_shard", "unsharded_padded_shape", "unsharded_shape"]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    FDO_KEY_FIELD_NUMBER: _ClassVar[int]
    NUM_FEATURES_FIELD_NUMBER: _ClassVar[int]
    NUM_PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    NUM_SPARSE_CORES_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PER_SPARSE_CORE_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_CORE_SHARD_ROTATION_FIELD_NUMBER: _ClassVar[int]
    SPARSE_CORE_SHARD_ROW_OFFSET_FIELD_NUMBER: _ClassVar[int]
    STACKED_TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_PER_SPARSE_CORE_SHARD_FIELD_NUMBER: _ClassVar[int]
    UNSHARDED_PADDED_SHAPE_FIELD_NUMBER: _ClassVar[int]
    UNSHARDED_SHAPE_FIELD_NUMBER: _ClassVar[int]
    embedding: str
    fdo_key: str
    num_features: int
    num_partitions: int
    num_sparse_cores: int
    optimizer: str
    per_sparse_core_batch_size: int
    sparse_core_shard_rotation: int
    sparse_core_shard_row_offset: int
    stacked_table_name: str
    table_name: str
    total_rows_per_sparse_core_shard: int
    unsharded_padded_shape: _containers.RepeatedScalarFieldContainer[int]
    unsharded_shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, table_name: _Optional[str] = ..., stacked_table_name: _Optional[str] = ..., num_sparse_cores: _Optional[int] = ..., num_partitions: _Optional[int] = ..., total_rows_per_sparse_core_shard: _Optional[int] = ..., unsharded_shape: _Optional[_Iterable[int]] = ..., unsharded_padded_shape: _Optional[_Iterable[int]] = ..., sparse_core_shard_row_offset: _Optional[int] = ..., sparse_core_shard_rotation: _Optional[int] = ..., per_sparse_core_batch_size: _Optional[int] = ..., num_features: _Optional[int] = ..., fdo_key: _Optional[str] = ..., embedding: _Optional[str] = ..., optimizer: _Optional[str] = ...) -> None: ...

class Layouts(_message.Message):
    __slots__ = ["cores_per_device", "devices", "optimizer", "tables", "topology", "version"]
    CORES_PER_DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    cores_per_device: int
    devices: int
    optimizer: str
    tables: _containers.RepeatedCompositeFieldContainer[Layout]
    topology: str
    version: int
    def __init__(self, tables: _Optional[_Iterable[_Union[Layout, _Mapping]]] = ..., version: _Optional[int] = ..., topology: _Optional[str] = ..., devices: _Optional[int] = ..., cores_per_device: _Optional[int] = ..., optimizer: _Optional[str] = ...) -> None: ...
