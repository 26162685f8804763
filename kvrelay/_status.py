"""The fields of `google.rpc`'s messages that the client reads from a failed call.

Declaring them here spares the client a dependency on googleapis-common-protos. They are in a
descriptor pool of their own, so an application can still import the real `google.rpc`.
"""

from typing import Any

from google.protobuf import any_pb2, duration_pb2, message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool

_SCHEMA = """
name: "status.proto" package: "google.rpc" syntax: "proto3"
dependency: ["google/protobuf/any.proto", "google/protobuf/duration.proto"]
message_type {
  name: "Status"
  field {
    name: "details" number: 3 label: LABEL_REPEATED
    type: TYPE_MESSAGE type_name: ".google.protobuf.Any"
  }
}
message_type {
  name: "ErrorInfo"
  field { name: "reason" number: 1 type: TYPE_STRING }
  field { name: "domain" number: 2 type: TYPE_STRING }
  field {
    name: "metadata" number: 3 label: LABEL_REPEATED
    type: TYPE_MESSAGE type_name: ".google.rpc.ErrorInfo.MetadataEntry"
  }
  nested_type {
    name: "MetadataEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_STRING }
  }
}
message_type {
  name: "RetryInfo"
  field { name: "retry_delay" number: 1 type: TYPE_MESSAGE type_name: ".google.protobuf.Duration" }
}
"""
_FILES = [
    FileDescriptorProto.FromString(any_pb2.DESCRIPTOR.serialized_pb),
    FileDescriptorProto.FromString(duration_pb2.DESCRIPTOR.serialized_pb),
    text_format.Parse(_SCHEMA, FileDescriptorProto()),
]
_CLASSES: dict[str, Any] = message_factory.GetMessages(_FILES, DescriptorPool())

Status = _CLASSES["google.rpc.Status"]
ErrorInfo = _CLASSES["google.rpc.ErrorInfo"]
RetryInfo = _CLASSES["google.rpc.RetryInfo"]
