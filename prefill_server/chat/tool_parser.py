"""A streaming parser that splits the model's output into reasoning, content and tool calls.

The parser is a generator that yields whenever it needs more text. It holds text back while
that text is ambiguous, so the result does not depend on how the stream is chunked.
"""

import json
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import Literal

from pydantic_core import from_json

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_formats import ARGS, END_THINK, THINK, ToolFormat

Parse = Generator[None, None, None]
TryParse = Generator[None, None, bool]

NOT_SPACE = re.compile(r"\S")
NAME_CHARACTER = re.compile(r"[\w.-]")
# A call that starts with its name has its arguments streamed. Others are buffered until complete.
STREAMABLE_START = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)


@dataclass(frozen=True)
class ParserConfig:
    """The markup to look for in one request's output."""

    thinking: Literal["no", "may", "begun"] = "no"  # "begun": the prompt left `<think>` open
    tool_format: ToolFormat | None = None  # None if no tools are offered
    tool_names: Collection[str] = ()
    single_call: bool = False
    required: bool = False  # A tool call is forced. Stop strings, which could cut it, are off.
    mid_thought: bool = False  # The output continues the client's reasoning: keep a leading space.

    @property
    def markers(self) -> list[str]:
        """The strings that the detokenizer must keep for the parser, even as special tokens."""
        thinking = [] if self.thinking == "no" else [THINK, END_THINK]
        if not self.tool_format:
            return thinking
        return [*thinking, self.tool_format.opener, self.tool_format.closer, ARGS]


class OutputParser:
    def __init__(self, parser_config: ParserConfig) -> None:
        self.num_calls = 0
        self._config, self._parser = parser_config, self._parse()
        self._buffer, self._position, self._ended = "", 0, False
        self._has_content = False
        self._tentative: list[str] = []  # consumed text, which becomes content if it is no call
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._call_deltas: list[tuple[pb.ToolCall, list[str]]] = []

    def split(self, response: pb.GenerateResponse, last: bool) -> None:
        """Splits `response.text`, in place, into `reasoning`, `text` and `tool_calls`."""
        self._buffer = self._buffer[self._position :] + response.text
        self._position, self._ended = 0, last
        next(self._parser, None)
        response.reasoning, response.text = "".join(self._reasoning), "".join(self._content)
        for call, arguments in self._call_deltas:
            if not (self._config.single_call and call.index):
                call.arguments = "".join(arguments)
                response.tool_calls.append(call)
        for sent in (self._reasoning, self._content, self._call_deltas):
            sent.clear()

    def _parse(self) -> Parse:
        thinking, tool_format = self._config.thinking, self._config.tool_format
        if thinking != "no" and ((yield from self._skip(THINK)) or thinking == "begun"):
            if not self._config.mid_thought:
                yield from self._skip("")
            yield from self._until(END_THINK, self._reasoning)
            yield from self._skip(END_THINK)
            yield from self._skip("")
        if tool_format and tool_format.bare and (yield from self._peek("{")):
            yield from self._tool_calls(tool_format)
        while tool_format and (yield from self._until(tool_format.opener, self._content)):
            yield from self._tool_calls(tool_format)
        while True:
            self._content.append(self._buffer[self._position :])
            self._position = len(self._buffer)
            yield

    def _tool_calls(self, tool_format: ToolFormat) -> Parse:
        self._tentative.clear()
        calls_before = self.num_calls
        yield from self._skip(tool_format.opener)
        in_list = tool_format.listed and (yield from self._skip("["))
        if tool_format.listed and not in_list and not (yield from self._peek("{")):
            yield from self._named_call(tool_format)
        else:
            while (yield from self._peek("{")) and (yield from self._object(tool_format)):
                yield from self._skip("}")  # Small models often write one too many.
                _ = (yield from self._skip(",")) or (yield from self._skip(";"))
                self._tentative.clear()
        self._content += self._tentative
        if self.num_calls > calls_before:
            yield from self._skip("]" if in_list else tool_format.closer)
            yield from self._skip("")
            if (
                self._has_content
                and (yield from self._has_more())
                and not (yield from self._peek(tool_format.opener))
            ):
                self._content.append("\n")  # replaces the whitespace dropped around the call

    def _named_call(self, tool_format: ToolFormat) -> Parse:
        yield from self._skip("")
        name = ""
        while (yield from self._has_more()) and NAME_CHARACTER.match(self._buffer, self._position):
            name += self._take(1)
        yield from self._skip(ARGS)
        if name and (yield from self._peek("{")):
            yield from self._skip("")
            self._begin_call(tool_format, name)
            yield from self._json(streamed=True)
            self._tentative.clear()

    def _object(self, tool_format: ToolFormat) -> TryParse:
        """Consumes a JSON object. Returns whether it was a tool call."""
        yield from self._skip("")
        start = len(self._tentative)
        if not (yield from self._json(stop_at_depth=2)):
            streamable = STREAMABLE_START.fullmatch("".join(self._tentative[start:]))
            if streamable and self._is_tool(tool_format, streamable[1]):
                self._begin_call(tool_format, streamable[1])
                yield from self._json(streamed=True)
                yield from self._json(depth=1)
                return True
            yield from self._json(depth=1)
        try:
            call = from_json("".join(self._tentative[start:]))
        except ValueError:
            return False
        if not self._is_tool(tool_format, name := call.get("name")):
            return False
        if not ({"arguments", "parameters"} & call.keys() or call.keys() <= {"name", "id", "type"}):
            return False  # Treating the object as a call would drop its other keys.
        arguments = call.get("arguments", call.get("parameters")) or {}
        self._begin_call(tool_format, name)
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        self._call_deltas[-1][1].append(text)
        return True

    def _json(self, depth: int = 0, streamed: bool = False, stop_at_depth: int = 0) -> TryParse:
        """Consumes the rest of an object. Returns False if it stopped at `stop_at_depth`."""
        quoted = escaped = False
        while (yield from self._has_more()):
            character = self._buffer[self._position]
            if quoted:
                quoted, escaped = escaped or character != '"', character == "\\" and not escaped
            elif character == "<":  # not valid outside a string, so the object was never closed
                break
            elif character == "{" and depth + 1 == stop_at_depth:
                return False
            else:
                quoted = character == '"'
                depth += (character == "{") - (character == "}")
            self._take(1)
            if streamed:
                if not self._call_deltas:
                    self._call_deltas.append((pb.ToolCall(index=self.num_calls - 1), []))
                self._call_deltas[-1][1].append(character)
            if not depth:
                break
        return True

    def _is_tool(self, tool_format: ToolFormat, name: object) -> bool:
        """In a format with no opener, only a known tool name tells a call from plain JSON."""
        return isinstance(name, str) and (
            name in self._config.tool_names if tool_format.bare else bool(name)
        )

    def _begin_call(self, tool_format: ToolFormat, name: str) -> None:
        call = pb.ToolCall(index=self.num_calls, id=tool_format.new_id(), name=name)
        self._call_deltas.append((call, []))
        self.num_calls += 1

    def _until(self, marker: str, into: list[str]) -> TryParse:
        """Emits text up to the whitespace before `marker`. Returns whether the marker came."""
        while (end := self._buffer.find(marker, self._position)) < 0 and not self._ended:
            end = max(self._position, len(self._buffer) - len(marker))
            while not marker.startswith(self._buffer[end:]):
                end += 1
            self._emit(self._buffer[self._position : end].rstrip(), into)
            yield
        if end >= 0:
            self._emit(self._buffer[self._position : end].rstrip(), into)
        else:
            self._emit(self._buffer[self._position :], into)
        return end >= 0

    def _emit(self, text: str, into: list[str]) -> None:
        into.append(text)
        self._has_content |= bool(text) and into is self._content
        self._position += len(text)

    def _peek(self, literal: str) -> TryParse:
        """Whether `literal` comes next, ignoring whitespace."""
        while True:
            start = self._next_non_space()
            upcoming = self._buffer[start : start + max(1, len(literal))]
            if self._ended or (
                upcoming and (upcoming == literal or not literal.startswith(upcoming))
            ):
                return upcoming.startswith(literal)
            yield

    def _skip(self, literal: str) -> TryParse:
        if found := (yield from self._peek(literal)):
            self._take(self._next_non_space() - self._position + len(literal))
        return found

    def _next_non_space(self) -> int:
        found = NOT_SPACE.search(self._buffer, self._position)
        return found.start() if found else len(self._buffer)

    def _has_more(self) -> TryParse:
        while self._position == len(self._buffer) and not self._ended:
            yield
        return self._position < len(self._buffer)

    def _take(self, count: int) -> str:
        self._emit(text := self._buffer[self._position : self._position + count], self._tentative)
        return text
