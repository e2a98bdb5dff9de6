from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BundleEntry(_message.Message):
    __slots__ = ["crc32c", "dtype", "offset", "shape", "shard_id", "size", "slices"]
    class Shape(_message.Message):
        __slots__ = ["dim"]
        class Dim(_message.Message):
            __slots__ = ["size"]
            SIZE_FIELD_NUMBER: _ClassVar[int]
            size: int
            def __init__(self, size: _Optional[int] = ...) -> None: ...
        DIM_FIELD_NUMBER: _ClassVar[int]
        dim: _containers.RepeatedCompositeFieldContainer[BundleEntry.Shape.Dim]
        def __init__(self, dim: _Optional[_Iterable[_Union[BundleEntry.Shape.Dim, _Mapping]]] = ...) -> None: ...
    class Slice(_message.Message):
        __slots__ = ["extent"]
        class Extent(_message.Message):
            __slots__ = ["length", "start"]
            LENGTH_FIELD_NUMBER: _ClassVar[int]
            START_FIELD_NUMBER: _ClassVar[int]
            length: int
            start: int
            def __init__(self, start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...
        EXTENT_FIELD_NUMBER: _ClassVar[int]
        extent: _containers.RepeatedCompositeFieldContainer[BundleEntry.Slice.Extent]
        def __init__(self, extent: _Optional[_Iterable[_Union[BundleEntry.Slice.Extent, _Mapping]]] = ...) -> None: ...
    CRC32C_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARD_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    crc32c: int
    dtype: int
    offset: int
    shape: BundleEntry.Shape
    shard_id: int
    size: int
    slices: _containers.RepeatedCompositeFieldContainer[BundleEntry.Slice]
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Union[BundleEntry.Shape, _Mapping]] = ..., shard_id: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., crc32c: _Optional[int] = ..., slices: _Optional[_Iterable[_Union[BundleEntry.Slice, _Mapping]]] = ...) -> None: ...

class BundleHeader(_message.Message):
    __slots__ = ["endianness", "num_shards", "version"]
    class Version(_message.Message):
        __slots__ = ["min_consumer", "producer"]
        MIN_CONSUMER_FIELD_NUMBER: _ClassVar[int]
        PRODUCER_FIELD_NUMBER: _ClassVar[int]
        min_consumer: int
        producer: int
        def __init__(self, producer: _Optional[int] = ..., min_consumer: _Optional[int] = ...) -> None: ...
    ENDIANNESS_FIELD_NUMBER: _ClassVar[int]
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    endianness: int
    num_shards: int
    version: BundleHeader.Version
    def __init__(self, num_shards: _Optional[int] = ..., endianness: _Optional[int] = ..., version: _Optional[_Union[BundleHeader.Version, _Mapping]] = ...) -> None: ...

class CheckpointState(_message.Message):
    __slots__ = ["all_model_checkpoint_paths", "all_model_checkpoint_timestamps", "last_preserved_timestamp", "model_checkpoint_path"]
    ALL_MODEL_CHECKPOINT_PATHS_FIELD_NUMBER: _ClassVar[int]
    ALL_MODEL_CHECKPOINT_TIMESTAMPS_FIELD_NUMBER: _ClassVar[int]
    LAST_PRESERVED_TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    MODEL_CHECKPOINT_PATH_FIELD_NUMBER: _ClassVar[int]
    all_model_checkpoint_paths: _containers.RepeatedScalarFieldContainer[str]
    all_model_checkpoint_timestamps: _containers.RepeatedScalarFieldContainer[float]
    last_preserved_timestamp: float
    model_checkpoint_path: str
    def __init__(self, model_checkpoint_path: _Optional[str] = ..., all_model_checkpoint_paths: _Optional[_Iterable[str]] = ..., all_model_checkpoint_timestamps: _Optional[_Iterable[float]] = ..., last_preserved_timestamp: _Optional[float] = ...) -> None: ...
