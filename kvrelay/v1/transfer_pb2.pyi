from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PutRequest(_message.Message):
    __slots__ = ("epoch", "ranges", "data", "answers")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    ranges: _containers.RepeatedCompositeFieldContainer[PutRange]
    data: bytes
    answers: bool
    def __init__(self, epoch: _Optional[int] = ..., ranges: _Optional[_Iterable[_Union[PutRange, _Mapping]]] = ..., data: _Optional[bytes] = ..., answers: bool = ...) -> None: ...

class PutRange(_message.Message):
    __slots__ = ("offset", "size")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    size: int
    def __init__(self, offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class PutResponse(_message.Message):
    __slots__ = ("ranges", "data")
    RANGES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    ranges: _containers.RepeatedCompositeFieldContainer[PutRange]
    data: bytes
    def __init__(self, ranges: _Optional[_Iterable[_Union[PutRange, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...
