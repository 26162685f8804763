"""The lines of a batch's input and output files, and what an earlier run has left."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click

from cli.lines import encode_line, json_object, numbered_lines

FORMAT_VERSION = 1
URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/messages",
)

Json = dict[str, Any]


@dataclass
class Line:
    number: int
    id: str = ""  # a hash of the request, by which a later run knows its result
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str = ""

    def result(self, response: Json | None, error: Json | None) -> bytes:
        ids = {"version": FORMAT_VERSION, "id": self.id, "custom_id": self.custom_id}
        return encode_line(ids | {"response": response, "error": error})


def read_requests(source: IO[bytes]) -> Iterator[Line]:
    source.seek(0)
    first_uses: dict[str, int] = {}
    for number, text in numbered_lines(source):
        line = Line(number, id=_id_of(f"{number} {text}"))
        try:
            _fill(line, fields := json_object(text))
            if (first := first_uses.setdefault(fields["custom_id"], number)) != number:
                raise ValueError(f"line {first} has this custom_id already")
            line.id = _id_of(json.dumps([line.custom_id, line.url, fields["body"]], sort_keys=True))
        except (ValueError, RecursionError) as error:
            line.problem = str(error)
        yield line


def keep_answered(output: Path, wanted: set[str]) -> set[str]:
    """Drops an earlier run's failures and its half-written line. Returns the ids that remain."""
    if not output.is_file():
        return set()
    answered, dropped = set[str](), set[int]()
    with output.open("rb") as earlier:
        for number, data in enumerate(earlier, 1):
            is_torn = not data.endswith(b"\n") and (number > 1 or _begins_a_result(data))
            where = f"{output}, line {number}"
            if data.strip() and not is_torn and (result_id := _answered_id(data, where, wanted)):
                answered.add(result_id)
            else:
                dropped.add(number)
        if dropped:
            earlier.seek(0)
            target = output.resolve()
            with (kept := target.with_name(f"{target.name}.{os.getpid()}.tmp")).open("wb") as sink:
                os.fchmod(sink.fileno(), target.stat().st_mode)
                sink.writelines(it for number, it in enumerate(earlier, 1) if number not in dropped)
                sink.flush()
                os.fsync(sink.fileno())
            kept.replace(target)
    return answered


def _begins_a_result(data: bytes) -> bool:
    start = encode_line({"version": FORMAT_VERSION, "id": "batch_req_"}).removesuffix(b'"}\n')
    return start.startswith(data[: len(start)])


def _answered_id(data: bytes, where: str, wanted: set[str]) -> str:
    """Empty if the request failed."""
    try:
        result = json_object(data.decode())
    except ValueError:
        result = {}
    if result.get("version") != FORMAT_VERSION or "custom_id" not in result:
        cause = "is not a result that this release of run-batch writes"
    elif result.get("error"):
        return ""
    elif (result_id := str(result.get("id"))) in wanted:
        return result_id
    else:
        cause = "answers a request that the input does not have"
    raise click.ClickException(f"{where} {cause}. Remove the file, or give -o another name.")


def _fill(line: Line, fields: Json) -> None:
    if not isinstance(custom_id := fields.get("custom_id"), str):
        raise ValueError("it needs a custom_id, which is a string")
    line.custom_id = custom_id
    if fields.get("method", "POST") != "POST":
        raise ValueError("its method must be POST")
    if fields.get("url") not in URLS:
        raise ValueError(f"its url must be one of {', '.join(URLS)}")
    if not isinstance(body := fields.get("body"), dict):
        raise ValueError("it needs a body, which is an object")
    if body.get("stream"):
        raise ValueError("a request in a batch cannot stream")
    text = json.dumps(body, ensure_ascii=False)
    line.url, line.body = fields["url"], text.encode(errors="backslashreplace")


def _id_of(text: str) -> str:
    return f"batch_req_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:32]}"
