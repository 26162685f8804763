"""Finds a template's capabilities and its tool-call format, by rendering small conversations."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.adaptation import Capabilities, adapt
from prefill_server.chat.messages import Conversation, TemplateMessage
from prefill_server.chat.omissions import TaggedConversation
from prefill_server.chat.renderer import ChatError, Renderer
from prefill_server.chat.tool_formats import FORMATS, ToolFormat
from prefill_server.chat.tool_parser import OutputParser, ParserConfig

NAME, ARGUMENTS, ARGUMENTS_JSON = "find_book", {"title": "Emma"}, '{"title": "Emma"}'
SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string", "description": "The title"}},
    "required": ["title"],
}
TOOL = {
    "type": "function",
    "function": {"name": NAME, "description": "Finds a book", "parameters": SCHEMA},
}
SYSTEM = {"role": "system", "content": "Be brief."}
DEVELOPER = SYSTEM | {"role": "developer"}
USER = {"role": "user", "content": "Where is it?"}
ANSWER = {"role": "assistant", "content": "Upstairs."}
# The ways to spell a call and its result. Those that change less come first.
CALL_SPELLINGS = {
    "results": (True, False),
    "needs_result_names": (False, True),
    "needs_short_ids": (False, True),
    "needs_null_content": (False, True),
    "arguments": ("any", "string"),
}


def _tool_use(count: int = 1, arguments: object = ARGUMENTS, text: str = "") -> list[Any]:
    """A question, an answer with `count` calls, and their results."""
    ids = [f"call_{number:024}" for number in range(count)]
    function = {"name": NAME, "arguments": arguments}
    calls = [{"id": it, "type": "function", "function": function} for it in ids]
    results = [{"role": "tool", "content": "Shelf 4", "tool_call_id": it} for it in ids]
    return [USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


class Prober:
    """Probes with tools or without, since a model may have a separate template for tool use."""

    def __init__(self, renderer: Renderer, *, with_tools: bool, prefers_parts: bool) -> None:
        self._renderer, self._tools = renderer, [TOOL] if with_tools else None
        self.capabilities = Capabilities(
            needs_parts=prefers_parts, tools=with_tools, developer=False
        )
        self.error = self._failure([USER], self.capabilities)
        basics = {"needs_tool_list": (False, True), "needs_parts": (prefers_parts, True, False)}
        if self._adopt([USER], _combinations(basics)):
            self.error = ""
            self._probe_roles()
            self._probe_calls()

    def tool_format(self) -> ToolFormat | None:
        """The format that parses the template's own call, or else that its instructions show."""
        turn = self.sample_call()
        possible = [it for it in FORMATS if it.bare or it.opener in turn or not turn]
        parsed = [it for it in possible if self._parses(it, turn)]
        call = {"name": NAME, "arguments": ARGUMENTS}
        # Variants of a format share a parser, so only their exact text tells them apart.
        unnumbered = re.sub(r"(?<=\[CALL_ID\])\w+", "0" * 9, turn)
        exact = [it for it in parsed if it.write([call]).removesuffix(it.end) in unnumbered]
        prompt = self._render([USER])
        shown = [it for it in possible if it.instruction and re.search(it.instruction, prompt)]
        return next(iter(exact + parsed + shown), None)

    def sample_call(self) -> str:
        """The template's text from where an answer with one call starts. Empty if it has none."""
        if not self.capabilities.calls:
            return ""
        before_answer, _, _ = self._render([USER, ANSWER]).partition(ANSWER["content"])
        text, _, _ = self._render(_tool_use()).partition("Shelf 4")
        if text.startswith(before_answer):
            return text.removeprefix(before_answer)
        return text.rpartition(USER["content"])[2]

    def _probe_roles(self) -> None:
        self._adopt([USER, ANSWER, USER], [{}, {"needs_reasoning": True}])
        self._adopt([USER, USER, ANSWER, ANSWER, USER], [{}, {"needs_alternation": True}])
        places = [{"system": it, "needs_alternation": True} for it in ("first", "never")]
        self._adopt([SYSTEM, SYSTEM, USER, ANSWER, SYSTEM, USER], [{}, *places])
        # Many templates print any role's name, so keeping the message is not enough.
        if self._renderer.mentions("developer"):
            as_sent = replace(self.capabilities, developer=True, system="anywhere")
            failure = self._failure([DEVELOPER, USER], as_sent)
            self.capabilities = replace(self.capabilities, developer=not failure)

    def _probe_calls(self) -> None:
        spellings = _combinations(CALL_SPELLINGS)
        if not self._adopt(_tool_use(), spellings):
            self.capabilities = replace(self.capabilities, calls=False)
            self._adopt(_tool_use(), [{}, {"results": False}])
            return
        if str(ARGUMENTS) in self._render(_tool_use()):  # It printed a Python dict, and not JSON.
            self._adopt(_tool_use(), [{"arguments": "string"}])
        self._adopt(_tool_use(arguments='{"title": "Em'), [{}, {"arguments": "object"}])
        self._adopt(_tool_use(count=2), [{}, {"parallel_calls": False}])
        tool_format = self.tool_format()
        if tool_format and tool_format.has_channels:
            # Its template drops such text once an answer follows.
            self.capabilities = replace(self.capabilities, text_with_calls="before")
        elif self._failure(_tool_use(text="I will look."), self.capabilities):
            place: Any = "inline" if tool_format else "before"
            self.capabilities = replace(self.capabilities, text_with_calls=place)

    def _adopt(
        self, messages: Sequence[TemplateMessage], changes: Iterable[dict[str, Any]]
    ) -> bool:
        """Makes the first change under which the template keeps all of `messages`, if any does."""
        for change in changes:
            if not self._failure(messages, changed := replace(self.capabilities, **change)):
                self.capabilities = changed
                return True
        return False

    def _failure(self, messages: Sequence[TemplateMessage], capabilities: Capabilities) -> str:
        tagged = TaggedConversation(Conversation(messages, self._tools))
        try:
            tagged.check(self._run(tagged.conversation, capabilities))
        except ChatError as error:
            return str(error)
        return ""

    def _render(self, messages: Sequence[TemplateMessage]) -> str:
        """The prompt, or nothing if the template fails."""
        conversation = Conversation(messages, self._tools)
        try:
            return self._run(conversation, self.capabilities)
        except ChatError:
            return ""

    def _run(self, conversation: Conversation, capabilities: Capabilities) -> str:
        adapted = adapt(conversation, capabilities)
        return self._renderer.render(adapted, variables={}, ending=pb.CHAT_ENDING_UNSPECIFIED)

    @staticmethod
    def _parses(tool_format: ToolFormat, text: str) -> bool:
        response = pb.GenerateResponse(text=text)
        config = ParserConfig(
            tool_format=tool_format, tools={NAME: SCHEMA}, channels=tool_format.has_channels
        )
        OutputParser(config).split(response, last=True)
        calls = [(call.name, "".join(call.arguments.split())) for call in response.tool_calls]
        return calls == [(NAME, "".join(ARGUMENTS_JSON.split()))]


def _combinations(options: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(options, it, strict=True)) for it in itertools.product(*options.values())]
