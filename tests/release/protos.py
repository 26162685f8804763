"""Reads the protos as Python programs see them: from the generated stubs in `kvrelay.v1`."""

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from tests.release.python_api import public_modules


def read_protos():
    files, stubs = [], {}
    for module in public_modules():
        if module.__name__.endswith("_pb2"):
            files.append(FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
        elif module.__name__.endswith("_pb2_grpc"):
            for name, value in vars(module).items():
                if callable(value) and value.__module__ == module.__name__:
                    stubs[f"{module.__name__}.{name}"] = {}
    return {"protos": describe_files(files), "grpc stubs": stubs}


def describe_files(files):
    """Takes `FileDescriptorProto` messages."""
    items = {}
    for file in sorted(files, key=lambda file: file.name):
        # The file decides which Python module has the name.
        place = {"file": file.name}
        for service in file.service:
            items[name := f"{file.package}.{service.name}"] = place
            items |= {f"{name}.{method.name}": _describe_rpc(method) for method in service.method}
        items |= _describe_enums(file.enum_type, scope=file.package, place=place)
        items |= _describe_messages(file.message_type, scope=file.package, place=place)
    return items


def _describe_rpc(method):
    return {
        "request": "stream " * method.client_streaming + method.input_type.lstrip("."),
        "response": "stream " * method.server_streaming + method.output_type.lstrip("."),
    }


def _describe_enums(enums, scope, place):
    items = {}
    for enum in enums:
        items[name := f"{scope}.{enum.name}"] = place
        items |= {f"{name}.{value.name}": {"number": value.number} for value in enum.value}
    return items


def _describe_messages(messages, scope, place):
    items = {}
    for message in messages:
        items[name := f"{scope}.{message.name}"] = place
        for field in message.field:
            items[f"{name}.{field.name}"] = {"number": field.number, "type": _type(field, message)}
        items |= _describe_enums(message.enum_type, scope=name, place=place)
        items |= _describe_messages(message.nested_type, scope=name, place=place)
    return items


def _type(field, message):
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    name = field.type_name.lstrip(".") or scalar
    if field.label == FieldDescriptorProto.LABEL_REPEATED:
        return f"repeated {name}"
    if field.proto3_optional:
        return f"optional {name}"
    if field.HasField("oneof_index"):
        return f"{name} in oneof {message.oneof_decl[field.oneof_index].name}"
    return name
