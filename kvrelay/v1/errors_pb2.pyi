from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor

class ErrorReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ERROR_REASON_UNSPECIFIED: _ClassVar[ErrorReason]
    ERROR_REASON_INVALID_FIELD: _ClassVar[ErrorReason]
    ERROR_REASON_UNSUPPORTED_FIELD: _ClassVar[ErrorReason]
    ERROR_REASON_TOO_LONG: _ClassVar[ErrorReason]
    ERROR_REASON_UNKNOWN_ADAPTER: _ClassVar[ErrorReason]
    ERROR_REASON_REQUEST_ID_IN_USE: _ClassVar[ErrorReason]
    ERROR_REASON_QUEUE_FULL: _ClassVar[ErrorReason]
    ERROR_REASON_WAITED_TOO_LONG: _ClassVar[ErrorReason]
    ERROR_REASON_NO_DECODE_NODE: _ClassVar[ErrorReason]
    ERROR_REASON_DRAINING: _ClassVar[ErrorReason]
    ERROR_REASON_TIMED_OUT: _ClassVar[ErrorReason]
    ERROR_REASON_ABORTED: _ClassVar[ErrorReason]
    ERROR_REASON_INTERNAL: _ClassVar[ErrorReason]
    ERROR_REASON_NODE_FULL: _ClassVar[ErrorReason]
    ERROR_REASON_FINGERPRINT_MISMATCH: _ClassVar[ErrorReason]
    ERROR_REASON_LEASE_LOST: _ClassVar[ErrorReason]
    ERROR_REASON_CONNECT_FAILED: _ClassVar[ErrorReason]
    ERROR_REASON_CONNECTION_RESET: _ClassVar[ErrorReason]
    ERROR_REASON_NODE_SILENT: _ClassVar[ErrorReason]
    ERROR_REASON_NODE_STALLED: _ClassVar[ErrorReason]
    ERROR_REASON_ALLOCATION_REFUSED: _ClassVar[ErrorReason]
    ERROR_REASON_TRANSFER_FAILED: _ClassVar[ErrorReason]
    ERROR_REASON_NODE_FAILED: _ClassVar[ErrorReason]
    ERROR_REASON_FATAL_TO_NODES: _ClassVar[ErrorReason]
    ERROR_REASON_READER_TOO_SLOW: _ClassVar[ErrorReason]
    ERROR_REASON_SAMPLING_FAILED: _ClassVar[ErrorReason]
    ERROR_REASON_UNKNOWN_SESSION: _ClassVar[ErrorReason]
    ERROR_REASON_TOO_MANY_SESSIONS: _ClassVar[ErrorReason]
    ERROR_REASON_UNKNOWN_HANDLE: _ClassVar[ErrorReason]
    ERROR_REASON_DISABLED: _ClassVar[ErrorReason]
ERROR_REASON_UNSPECIFIED: ErrorReason
ERROR_REASON_INVALID_FIELD: ErrorReason
ERROR_REASON_UNSUPPORTED_FIELD: ErrorReason
ERROR_REASON_TOO_LONG: ErrorReason
ERROR_REASON_UNKNOWN_ADAPTER: ErrorReason
ERROR_REASON_REQUEST_ID_IN_USE: ErrorReason
ERROR_REASON_QUEUE_FULL: ErrorReason
ERROR_REASON_WAITED_TOO_LONG: ErrorReason
ERROR_REASON_NO_DECODE_NODE: ErrorReason
ERROR_REASON_DRAINING: ErrorReason
ERROR_REASON_TIMED_OUT: ErrorReason
ERROR_REASON_ABORTED: ErrorReason
ERROR_REASON_INTERNAL: ErrorReason
ERROR_REASON_NODE_FULL: ErrorReason
ERROR_REASON_FINGERPRINT_MISMATCH: ErrorReason
ERROR_REASON_LEASE_LOST: ErrorReason
ERROR_REASON_CONNECT_FAILED: ErrorReason
ERROR_REASON_CONNECTION_RESET: ErrorReason
ERROR_REASON_NODE_SILENT: ErrorReason
ERROR_REASON_NODE_STALLED: ErrorReason
ERROR_REASON_ALLOCATION_REFUSED: ErrorReason
ERROR_REASON_TRANSFER_FAILED: ErrorReason
ERROR_REASON_NODE_FAILED: ErrorReason
ERROR_REASON_FATAL_TO_NODES: ErrorReason
ERROR_REASON_READER_TOO_SLOW: ErrorReason
ERROR_REASON_SAMPLING_FAILED: ErrorReason
ERROR_REASON_UNKNOWN_SESSION: ErrorReason
ERROR_REASON_TOO_MANY_SESSIONS: ErrorReason
ERROR_REASON_UNKNOWN_HANDLE: ErrorReason
ERROR_REASON_DISABLED: ErrorReason
