from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CacheChange(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CACHE_CHANGE_UNSPECIFIED: _ClassVar[CacheChange]
    CACHE_CHANGE_STORED: _ClassVar[CacheChange]
    CACHE_CHANGE_REMOVED: _ClassVar[CacheChange]
    CACHE_CHANGE_CLEARED: _ClassVar[CacheChange]
CACHE_CHANGE_UNSPECIFIED: CacheChange
CACHE_CHANGE_STORED: CacheChange
CACHE_CHANGE_REMOVED: CacheChange
CACHE_CHANGE_CLEARED: CacheChange

class PauseRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PauseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushCacheRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushCacheResponse(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchStepsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchStepsResponse(_message.Message):
    __slots__ = ("sequence", "dropped", "duration_ms", "prompt_tokens", "generated_tokens", "requests_running", "requests_waiting", "blocks_used", "blocks_capacity")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    DURATION_MS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_RUNNING_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_WAITING_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_USED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_CAPACITY_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    dropped: int
    duration_ms: float
    prompt_tokens: int
    generated_tokens: int
    requests_running: int
    requests_waiting: int
    blocks_used: int
    blocks_capacity: int
    def __init__(self, sequence: _Optional[int] = ..., dropped: _Optional[int] = ..., duration_ms: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., requests_running: _Optional[int] = ..., requests_waiting: _Optional[int] = ..., blocks_used: _Optional[int] = ..., blocks_capacity: _Optional[int] = ...) -> None: ...

class WatchCacheRequest(_message.Message):
    __slots__ = ("tiers",)
    TIERS_FIELD_NUMBER: _ClassVar[int]
    tiers: bool
    def __init__(self, tiers: bool = ...) -> None: ...

class WatchCacheResponse(_message.Message):
    __slots__ = ("sequence", "dropped", "change", "keys", "caught_up", "tier")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CAUGHT_UP_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    dropped: int
    change: CacheChange
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    caught_up: bool
    tier: str
    def __init__(self, sequence: _Optional[int] = ..., dropped: _Optional[int] = ..., change: _Optional[_Union[CacheChange, str]] = ..., keys: _Optional[_Iterable[bytes]] = ..., caught_up: bool = ..., tier: _Optional[str] = ...) -> None: ...

class ProfileRequest(_message.Message):
    __slots__ = ("duration_ms",)
    DURATION_MS_FIELD_NUMBER: _ClassVar[int]
    duration_ms: int
    def __init__(self, duration_ms: _Optional[int] = ...) -> None: ...

class ProfileResponse(_message.Message):
    __slots__ = ("folded_stacks",)
    FOLDED_STACKS_FIELD_NUMBER: _ClassVar[int]
    folded_stacks: str
    def __init__(self, folded_stacks: _Optional[str] = ...) -> None: ...

class LoadAdapterRequest(_message.Message):
    __slots__ = ("name", "path", "replace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    replace: bool
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., replace: bool = ...) -> None: ...

class LoadAdapterResponse(_message.Message):
    __slots__ = ("digest", "nodes", "replaced_digest")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    REPLACED_DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: str
    nodes: _containers.RepeatedCompositeFieldContainer[NodeOutcome]
    replaced_digest: str
    def __init__(self, digest: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[NodeOutcome, _Mapping]]] = ..., replaced_digest: _Optional[str] = ...) -> None: ...

class UnloadAdapterRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class UnloadAdapterResponse(_message.Message):
    __slots__ = ("nodes",)
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeOutcome]
    def __init__(self, nodes: _Optional[_Iterable[_Union[NodeOutcome, _Mapping]]] = ...) -> None: ...

class UpdateWeightsRequest(_message.Message):
    __slots__ = ("path", "drain_timeout_ms")
    PATH_FIELD_NUMBER: _ClassVar[int]
    DRAIN_TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    path: str
    drain_timeout_ms: int
    def __init__(self, path: _Optional[str] = ..., drain_timeout_ms: _Optional[int] = ...) -> None: ...

class UpdateWeightsResponse(_message.Message):
    __slots__ = ("weights_version", "nodes")
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    weights_version: str
    nodes: _containers.RepeatedCompositeFieldContainer[NodeOutcome]
    def __init__(self, weights_version: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[NodeOutcome, _Mapping]]] = ...) -> None: ...

class SleepRequest(_message.Message):
    __slots__ = ("drain_timeout_ms",)
    DRAIN_TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    drain_timeout_ms: int
    def __init__(self, drain_timeout_ms: _Optional[int] = ...) -> None: ...

class SleepResponse(_message.Message):
    __slots__ = ("nodes",)
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeOutcome]
    def __init__(self, nodes: _Optional[_Iterable[_Union[NodeOutcome, _Mapping]]] = ...) -> None: ...

class WakeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WakeResponse(_message.Message):
    __slots__ = ("weights_version", "nodes")
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    weights_version: str
    nodes: _containers.RepeatedCompositeFieldContainer[NodeOutcome]
    def __init__(self, weights_version: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[NodeOutcome, _Mapping]]] = ...) -> None: ...

class NodeOutcome(_message.Message):
    __slots__ = ("address", "error")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    address: str
    error: str
    def __init__(self, address: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...
