"""Splits an answer, as it comes, into thinking, text and tool calls.

The parser is a generator that yields whenever it needs more text. It decides nothing until the
text settles it, so the result does not depend on where the stream was cut.
"""

import json
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import Literal

from pydantic_core import from_json

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_formats import ARGS, END_THINK, THINK, ToolFormat

Steps = Generator[None, None, None]
Asking = Generator[None, None, bool]

NOT_SPACE = re.compile(r"\S")
NAME_CHARACTER = re.compile(r"[\w.-]")
# A call that begins so has its arguments streamed. Any other is held until it is whole.
STREAMABLE_START = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)


@dataclass(frozen=True)
class ParserConfig:
    """What to look for in one request's answers."""

    thinking: Literal["no", "may", "begun"] = "no"
    calls: ToolFormat | None = None
    tools: Collection[str] = ()
    single_call: bool = False
    required: bool = False  # Then stop strings do not apply: one could cut the call short.
    mid_thought: bool = False  # The thinking goes on from the client's words, so a space matters.

    @property
    def markers(self) -> list[str]:
        """They must reach the text even where they are special tokens."""
        thinking = [] if self.thinking == "no" else [THINK, END_THINK]
        return thinking + ([self.calls.opener, self.calls.closer, ARGS] if self.calls else [])


class OutputParser:
    def __init__(self, parser_config: ParserConfig) -> None:
        self.calls = 0
        self._config, self._steps = parser_config, self._answer()
        self._held, self._at, self._ended = "", 0, False
        self._spoke = False
        self._doubtful: list[str] = []  # read, and text after all unless it turns out a call
        self._thought: list[str] = []
        self._said: list[str] = []
        self._parts: list[tuple[pb.ToolCall, list[str]]] = []

    def split(self, response: pb.GenerateResponse, last: bool) -> None:
        """Shares out the response's text among its fields."""
        self._held, self._at, self._ended = self._held[self._at :] + response.text, 0, last
        next(self._steps, None)
        response.reasoning, response.text = "".join(self._thought), "".join(self._said)
        for call, arguments in self._parts:
            if not (self._config.single_call and call.index):
                call.arguments = "".join(arguments)
                response.tool_calls.append(call)
        for sent in (self._thought, self._said, self._parts):
            sent.clear()

    def _answer(self) -> Steps:
        thinking, form = self._config.thinking, self._config.calls
        if thinking != "no" and ((yield from self._skip(THINK)) or thinking == "begun"):
            if not self._config.mid_thought:
                yield from self._skip("")
            yield from self._until(END_THINK, self._thought)
            yield from self._skip(END_THINK)
            yield from self._skip("")
        if form and form.bare and (yield from self._peek("{")):
            yield from self._calls(form)
        while form and (yield from self._until(form.opener, self._said)):
            yield from self._calls(form)
        while True:
            self._said.append(self._held[self._at :])
            self._at = len(self._held)
            yield

    def _calls(self, form: ToolFormat) -> Steps:
        self._doubtful.clear()
        before = self.calls
        yield from self._skip(form.opener)
        in_list = form.listed and (yield from self._skip("["))
        if form.listed and not in_list and not (yield from self._peek("{")):
            yield from self._named_call(form)
        else:
            while (yield from self._peek("{")) and (yield from self._object(form)):
                yield from self._skip("}")  # Small models often write one too many.
                _ = (yield from self._skip(",")) or (yield from self._skip(";"))
                self._doubtful.clear()
        self._said += self._doubtful
        if self.calls > before:
            yield from self._skip("]" if in_list else form.closer)
            yield from self._skip("")
            if (
                self._spoke
                and (yield from self._more())
                and not (yield from self._peek(form.opener))
            ):
                self._said.append("\n")  # The white space on both sides has gone.

    def _named_call(self, form: ToolFormat) -> Steps:
        yield from self._skip("")
        name = ""
        while (yield from self._more()) and NAME_CHARACTER.match(self._held, self._at):
            name += self._take(1)
        yield from self._skip(ARGS)
        if name and (yield from self._peek("{")):
            yield from self._skip("")
            self._begin(form, name)
            yield from self._json(streamed=True)
            self._doubtful.clear()

    def _object(self, form: ToolFormat) -> Asking:
        """Reads a JSON object, and says whether it was a call."""
        yield from self._skip("")
        start = len(self._doubtful)
        if not (yield from self._json(stop_at_depth=2)):
            streamable = STREAMABLE_START.fullmatch("".join(self._doubtful[start:]))
            if streamable and self._is_tool(form, streamable[1]):
                self._begin(form, streamable[1])
                yield from self._json(streamed=True)
                yield from self._json(depth=1)
                return True
            yield from self._json(depth=1)
        try:
            call = from_json("".join(self._doubtful[start:]))
        except ValueError:
            return False
        if not self._is_tool(form, name := call.get("name")):
            return False
        if not ({"arguments", "parameters"} & call.keys() or call.keys() <= {"name", "id", "type"}):
            return False  # As a call, it would lose what it holds.
        arguments = call.get("arguments", call.get("parameters")) or {}
        self._begin(form, name)
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        self._parts[-1][1].append(text)
        return True

    def _json(self, depth: int = 0, streamed: bool = False, stop_at_depth: int = 0) -> Asking:
        """Reads to the end of an object. Returns False if it stopped before an inner one."""
        quoted = escaped = False
        while (yield from self._more()):
            character = self._held[self._at]
            if quoted:
                quoted, escaped = escaped or character != '"', character == "\\" and not escaped
            elif character == "<":  # never JSON, so the object has been left open
                break
            elif character == "{" and depth + 1 == stop_at_depth:
                return False
            else:
                quoted = character == '"'
                depth += (character == "{") - (character == "}")
            self._take(1)
            if streamed:
                if not self._parts:
                    self._parts.append((pb.ToolCall(index=self.calls - 1), []))
                self._parts[-1][1].append(character)
            if not depth:
                break
        return True

    def _is_tool(self, form: ToolFormat, name: object) -> bool:
        """Without an opener, only a known name tells a call from an answer in JSON."""
        return isinstance(name, str) and (name in self._config.tools if form.bare else bool(name))

    def _begin(self, form: ToolFormat, name: str) -> None:
        self._parts.append((pb.ToolCall(index=self.calls, id=form.new_id(), name=name), []))
        self.calls += 1

    def _until(self, marker: str, into: list[str]) -> Asking:
        """Passes text on, up to the white space before the marker. Says whether that came."""
        while (end := self._held.find(marker, self._at)) < 0 and not self._ended:
            end = max(self._at, len(self._held) - len(marker))
            while not marker.startswith(self._held[end:]):
                end += 1
            self._pass(self._held[self._at : end].rstrip(), into)
            yield
        self._pass(
            self._held[self._at : end].rstrip() if end >= 0 else self._held[self._at :], into
        )
        return end >= 0

    def _pass(self, text: str, into: list[str]) -> None:
        into.append(text)
        self._spoke |= bool(text) and into is self._said
        self._at += len(text)

    def _peek(self, literal: str) -> Asking:
        """Whether it comes next, white space aside."""
        while True:
            start = self._next_word()
            coming = self._held[start : start + max(1, len(literal))]
            if self._ended or (coming and (coming == literal or not literal.startswith(coming))):
                return coming.startswith(literal)
            yield

    def _skip(self, literal: str) -> Asking:
        if found := (yield from self._peek(literal)):
            self._take(self._next_word() - self._at + len(literal))
        return found

    def _next_word(self) -> int:
        found = NOT_SPACE.search(self._held, self._at)
        return found.start() if found else len(self._held)

    def _more(self) -> Asking:
        while self._at == len(self._held) and not self._ended:
            yield
        return self._at < len(self._held)

    def _take(self, count: int) -> str:
        self._pass(text := self._held[self._at : self._at + count], self._doubtful)
        return text
