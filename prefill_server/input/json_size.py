"""Counts what a JSON text holds without parsing it, since three bytes can parse to a hundred."""

from dataclasses import dataclass

SLICE_BYTES = 128 << 10  # Other threads run between slices.


@dataclass
class JsonSize:
    """Running totals over any number of texts. For invalid JSON, at least what would be parsed."""

    values: int = 0  # an empty array or object counts as two
    strings: int = 0  # keys too
    containers: int = 0  # arrays and objects

    def add(self, text: bytes | bytearray) -> None:
        quotes, escape = 0, b""
        for start in range(0, len(text), SLICE_BYTES):
            # Once escaped backslashes and quotes are gone, each quote opens or closes a string.
            part = (escape + text[start : start + SLICE_BYTES]).replace(b"\\\\", b"__")
            escape = b"\\" if part.endswith(b"\\") else b""
            pieces = part.replace(b'\\"', b"__").split(b'"')
            outside = b"".join(pieces[quotes % 2 :: 2])
            opened = outside.count(b"[") + outside.count(b"{")
            self.containers += opened
            self.values += opened + outside.count(b",")
            quotes += len(pieces) - 1
        self.strings += quotes // 2
        self.values += bool(text)
