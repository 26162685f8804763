"""Decodes gRPC requests, and refuses those that are malformed or would take too much memory."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from common.errors import RequestFailure, invalid_field
from common.rpc import abort

# Two bytes on the wire can decode to over a hundred, so a long message is counted before that.
MAX_UNCOUNTED_BYTES = 64 << 10
MAX_FIELDS = 1 << 18
MAX_PACKED_NUMBERS = 1 << 22
STEPS_PER_YIELD = 1024

VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5  # protobuf's wire types
CONTINUATION_BYTES = bytes(range(0x80, 0x100))  # Every other byte ends a varint.
SLICE_BYTES = 1 << 20

Decode = Callable[[bytes], Any]


class MessageDecoder(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Takes decoding over from gRPC, which answers a bad message with a traceback.

    Streams of requests are not counted: they carry KV and adapters between kvrelay's own servers.
    """

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        handler = await continuation(details)
        if not (handler and handler.request_deserializer):
            return handler
        sides = (handler.request_streaming, handler.response_streaming)
        kind = "_".join("stream" if streaming else "unary" for streaming in sides)
        behaviour, decode = getattr(handler, kind), partial(_decode, handler.request_deserializer)

        async def handle(request: Any, context: Any) -> Any:
            try:
                if not handler.request_streaming:
                    request = await _count_and_decode(decode, request)
                if not inspect.isasyncgen(result := behaviour(request, context)):
                    return await result
                async for response in result:
                    await context.write(response)
            except RequestFailure as failure:
                await abort(context, failure)

        return getattr(grpc, f"{kind}_rpc_method_handler")(
            handle,
            request_deserializer=decode if handler.request_streaming else None,
            response_serializer=handler.response_serializer,
        )


def _decode(deserialize: Decode, data: bytes) -> Any:
    try:
        return deserialize(data)
    except DecodeError:
        raise _malformed(deserialize(b"").DESCRIPTOR) from None


async def _count_and_decode(decode: Decode, data: bytes) -> Any:
    if len(data) <= MAX_UNCOUNTED_BYTES:
        return decode(data)
    descriptor, fields, numbers = decode(b"").DESCRIPTOR, 0, 0
    try:
        for name, packed in _fields(data, descriptor, start=0, end=len(data)):
            fields, numbers = fields + 1, numbers + packed
            if fields > MAX_FIELDS:
                raise _too_many(f"{MAX_FIELDS:,} fields and list items", name)
            if numbers > MAX_PACKED_NUMBERS:
                raise _too_many(f"{MAX_PACKED_NUMBERS:,} token ids", name)
            if not fields % STEPS_PER_YIELD:
                await asyncio.sleep(0)
    except (IndexError, ValueError):
        raise _malformed(descriptor) from None
    await asyncio.sleep(0)
    message = decode(data)
    await asyncio.sleep(0)  # Decoding and the handler's first step are two pauses, not one.
    return message


def _fields(data: bytes, descriptor: Any, *, start: int, end: int) -> Iterator[tuple[str, int]]:
    """Walks a message and those within it. Yields each field's name and its packed numbers."""
    while start < end:
        tag, start = _varint(data, start)
        field, wire_type = descriptor.fields_by_number.get(tag >> 3), tag & 7
        name, size = field.name if field else f"field {tag >> 3}", 0
        if wire_type == VARINT:
            _, start = _varint(data, start)
        elif wire_type == LENGTH_DELIMITED:
            size, start = _varint(data, start)
        elif wire_type in (FIXED32, FIXED64):
            size = 4 if wire_type == FIXED32 else 8
        else:
            raise ValueError("proto3 has no other wire type")
        if (stop := start + size) > end:
            raise ValueError("a field runs past the end of its message")
        if not field or wire_type != LENGTH_DELIMITED or _is_text(field):
            yield name, 0
        elif field.message_type:
            yield name, 0
            yield from _fields(data, field.message_type, start=start, end=stop)
        else:
            for at in range(start, stop + 1, SLICE_BYTES):
                part = data[at : min(stop, at + SLICE_BYTES)]
                yield name, len(part.translate(None, CONTINUATION_BYTES))
        start = stop


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns its value, and the position after it."""
    if data[start] < 0x80:
        return data[start], start + 1
    value = 0
    for index in range(10):
        value |= (data[start + index] & 0x7F) << 7 * index
        if data[start + index] < 0x80:
            return value, start + index + 1
    raise ValueError("a varint has at most ten bytes")


def _is_text(field: Any) -> bool:
    return field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


def _malformed(descriptor: Any) -> RequestFailure:
    return invalid_field(
        f"the message is not a valid {descriptor.full_name}: it is cut short, is of another "
        "type, or has a string that is not UTF-8"
    )


def _too_many(limit: str, name: str) -> RequestFailure:
    return invalid_field(f"a message may have {limit} in all, and this one passes that in {name}")
