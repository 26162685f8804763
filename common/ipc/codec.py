"""Plain data as MessagePack. Unlike pickle, it builds only the types that it was given."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PosixPath
from typing import Any

import msgpack
import numpy as np

# How a type becomes a list of simpler values, and the function that takes those and rebuilds it.
Form = tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]

BUILT_IN: dict[type, Form] = {
    tuple: (iter, lambda *items: items),
    set: (iter, lambda *items: set(items)),
    frozenset: (iter, lambda *items: frozenset(items)),
    range: (lambda it: (it.start, it.stop, it.step), range),
    int: (lambda it: [hex(it)], lambda digits: int(digits, 16)),  # one of over 64 bits
    PosixPath: (lambda it: [str(it)], Path),
    np.ndarray: (
        lambda it: (it.tobytes(), it.dtype.str, it.shape),
        lambda data, dtype, shape: np.frombuffer(data, dtype).reshape(shape).copy(),
    ),
}


class Codec:
    """Both ends must give the same `types` in the same order.

    Each is a dataclass, a named tuple or an exception. An exception travels as its message, unless
    `forms` has another way.
    """

    def __init__(self, types: Iterable[type], forms: Mapping[type, Form] | None = None) -> None:
        all_forms = BUILT_IN | {kind: _form_of(kind) for kind in types} | dict(forms or {})
        self._flatten = {kind: (code, it[0]) for code, (kind, it) in enumerate(all_forms.items())}
        self._build = [build for _, build in all_forms.values()]
        self._unpacking = {
            "ext_hook": self._from_extension,
            "strict_map_key": False,
            "unicode_errors": "surrogatepass",
        }

    def knows(self, value: object) -> bool:
        return type(value) in self._flatten

    def pack(self, value: object) -> bytes:
        packed: bytes = msgpack.packb(
            value, default=self._simplify, strict_types=True, unicode_errors="surrogatepass"
        )
        return packed

    def unpack(self, data: bytes) -> Any:
        return msgpack.unpackb(data, **self._unpacking)

    def stream(self) -> Any:
        """Takes bytes by `feed`, and yields each value that is complete."""
        return msgpack.Unpacker(max_buffer_size=0, **self._unpacking)

    def _simplify(self, value: Any) -> Any:
        if found := self._flatten.get(type(value)):
            code, flatten = found
            return msgpack.ExtType(code, self.pack(list(flatten(value))))
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Sequence) and not isinstance(value, (str, tuple)):
            return list(value)
        raise TypeError(f"a {type(value).__qualname__} cannot go to another process")

    def _from_extension(self, code: int, data: bytes) -> Any:
        return self._build[code](*self.unpack(data))


def _form_of(kind: type) -> Form:
    if issubclass(kind, BaseException):
        return lambda error: [str(error)], kind
    if not dataclasses.is_dataclass(kind):
        return iter, kind
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    return (
        lambda value: [getattr(value, name) for name in names],
        lambda *values: kind(**dict(zip(names, values, strict=True))),
    )
