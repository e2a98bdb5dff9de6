from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Fingerprint(_message.Message):
    __slots__ = ["checkpoint_hash", "uuid"]
    CHECKPOINT_HASH_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    checkpoint_hash: int
    uuid: str
    def __init__(self, checkpoint_hash: _Optional[int] = ..., uuid: _Optional[str] = ...) -> None: ...
