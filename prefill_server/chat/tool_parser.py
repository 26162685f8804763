"""A streaming parser that splits the model's output into reasoning, content and tool calls."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat import harmony
from prefill_server.chat.call_reader import CallReader
from prefill_server.chat.scanner import Scan, Scanner
from prefill_server.chat.tool_formats import END_THINK, THINK, ToolFormat


@dataclass(frozen=True)
class ParserConfig:
    """The markup to look for in one request's output."""

    thinking: Literal["no", "may", "begun"] = "no"  # "begun": the prompt left `<think>` open
    tool_format: ToolFormat | None = None  # None if calls are not parsed
    tools: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # each tool's schema
    single_call: bool = False
    required: bool = False  # A tool call is forced. Stop strings, which could cut it, are off.
    mid_thought: bool = False  # The output continues the client's reasoning: keep a leading space.
    constrained: bool = False  # A grammar spells the calls.
    earlier_call_ids: Collection[str] = ()
    channels: bool = False  # The output is Harmony's messages, whether or not it may have calls.

    @property
    def markers(self) -> list[str]:
        """The strings that the detokenizer must keep for the parser, even as special tokens."""
        if self.channels:
            return harmony.MARKERS
        thinking = [] if self.thinking == "no" else [THINK, END_THINK]
        return thinking + (self.tool_format.markers if self.tool_format else [])


class OutputParser:
    def __init__(self, parser_config: ParserConfig) -> None:
        self._config, self._text, self._parser = parser_config, Scanner(), self._parse()
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._has_content = self._in_inline_reasoning = self._is_all_content = False
        self._calls = parser_config.tool_format and CallReader(
            self._text,
            tool_format=parser_config.tool_format,
            tools=parser_config.tools,
            constrained=parser_config.constrained,
            earlier_ids=parser_config.earlier_call_ids,
        )

    @property
    def num_calls(self) -> int:
        return self._calls.count if self._calls else 0

    def split(self, response: pb.GenerateResponse, last: bool) -> None:
        """Splits `response.text`, in place, into `reasoning`, `text` and `tool_calls`."""
        response.reasoning, response.text = self.split_text(response.text, last)
        for call in self._calls.pop_deltas() if self._calls else ():
            if not (self._config.single_call and call.index):
                response.tool_calls.append(call)

    def split_text(self, text: str, last: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the content. Only `split` gives out tool calls."""
        if self._is_all_content:
            return "", text
        self._text.feed(text, last)
        next(self._parser, None)
        parts = "".join(self._reasoning), "".join(self._content)
        self._reasoning.clear()
        self._content.clear()
        return parts

    def _parse(self) -> Scan[None]:
        thinking, text, calls = self._config.thinking, self._text, self._calls
        if self._config.channels:
            reasoning = self._add_inline_reasoning if thinking == "no" else self._reasoning.append
            yield from harmony.read_messages(
                text, reasoning=reasoning, content=self._add_content, calls=calls or None
            )
            return self._end_inline_reasoning()
        if thinking != "no" and ((yield from text.skip(THINK)) or thinking == "begun"):
            if not self._config.mid_thought:
                yield from text.skip()
            yield from text.until([END_THINK], self._reasoning.append)
            yield from text.skip(END_THINK)
            yield from text.skip()
        if not calls:
            self._is_all_content = True  # from the next piece on
            yield from text.until([], self._add_content, keep_space=True)
            return
        if calls.tool_format.bare and (yield from text.peek("{")):
            yield from self._tool_calls(calls)
        while (yield from text.until(calls.openers, self._add_content)):
            yield from self._tool_calls(calls)

    def _tool_calls(self, calls: CallReader) -> Scan[None]:
        calls_before = calls.count
        self._content.append(rest := (yield from calls.read()))
        if calls.count > calls_before and not rest:
            yield from self._text.skip()
            if (
                self._has_content
                and (yield from self._text.upcoming())
                and not (yield from self._text.peek(calls.tool_format.opener))
            ):
                self._content.append("\n")  # replaces the whitespace dropped around the call

    def _add_inline_reasoning(self, text: str) -> None:
        """Writes Harmony's reasoning into the content, as other models do."""
        self._content.append(text if self._in_inline_reasoning else THINK + text)
        self._in_inline_reasoning = True

    def _end_inline_reasoning(self) -> None:
        if self._in_inline_reasoning:
            self._content.append(END_THINK)
            self._in_inline_reasoning = False

    def _add_content(self, text: str) -> None:
        self._end_inline_reasoning()
        self._content.append(text)
        self._has_content = True
