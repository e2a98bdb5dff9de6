"""What a pickle describes, as inert records, and the names that it may mention."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

DTYPE_SIZES = {
    **dict.fromkeys(["bool", "int8", "uint8", "float4_e2m1fn_x2", "float8_e8m0fnu"], 1),
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    **dict.fromkeys(["int16", "uint16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "uint32", "float32", "complex32"], 4),
    **dict.fromkeys(["int64", "uint64", "float64", "complex64"], 8),
    "complex128": 16,
}
STORAGE_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "ShortStorage": "int16",
}
_PLAIN = "bytearray bytes complex dict float frozenset int list set slice tuple"
_ALLOWED = {
    "__builtin__": f"{_PLAIN} long",
    "_codecs": "encode",
    "argparse": "Namespace",
    "builtins": _PLAIN,
    "collections": "Counter OrderedDict defaultdict",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "pathlib": "Path PosixPath PurePosixPath WindowsPath",
    "pathlib._local": "PosixPath PurePosixPath WindowsPath",
    "torch": " ".join([*DTYPE_SIZES, *STORAGE_DTYPES])
    + " Size Tensor device per_channel_affine per_tensor_affine"
    + " QInt8Storage QInt32Storage QUInt8Storage",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_qtensor"
    " _rebuild_sparse_tensor _rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3",
    "torch.distributed._shard.sharded_tensor.metadata": "MEM_FORMAT_ENCODING TensorProperties",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata"
    " MetadataIndex StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    "torch.nn.parameter": "Parameter",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
}


@dataclass(frozen=True)
class Name:
    """A class, function or constant. It is never imported."""

    module: str
    name: str


ALLOWED = frozenset(Name(module, n) for module, names in _ALLOWED.items() for n in names.split())


@dataclass(eq=False, repr=False)
class Call:
    """An object that unpickling would make. Nothing is ever called."""

    maker: Name
    arguments: tuple[Any, ...] = ()
    state: Any = None
    new: bool = False
    """Whether it is made by `__new__`, and not by a call."""
    items: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Stored:
    """A reference to bytes outside the pickle."""

    identity: Any


def ordered_dict(items: dict[Any, Any]) -> Call:
    return Call(Name("collections", "OrderedDict"), items=items)


def made_by(value: object, *makers: str) -> Call:
    if not (isinstance(value, Call) and value.maker.name in makers):
        raise TypeError(f"it has something else where {makers[0]} belongs")
    return value
