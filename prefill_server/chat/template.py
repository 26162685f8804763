"""The model's chat template: probed at start, then given each conversation in a form it keeps."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from common.errors import invalid_field
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.adaptation import Capabilities, adapt
from prefill_server.chat.messages import Conversation, TemplateMessage, json_object, template_tools
from prefill_server.chat.omissions import TaggedConversation
from prefill_server.chat.probes import Prober
from prefill_server.chat.renderer import RESERVED_VARIABLES, ChatError, Renderer
from prefill_server.chat.tool_formats import FORMATS, HERMES, ToolFormat
from serving.tokenizer import Tokenizer

log = logging.getLogger(__name__)

NO_TEMPLATE = "this model has no chat template: send a prompt, or set --chat-template"


class ChatTemplate:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str = "auto") -> None:
        self.tool_format: ToolFormat | None = None  # None if the model's format is unknown
        self.error = ""  # why not even one user message renders
        self._renderer: Renderer | None = None
        if not tokenizer.chat_template:
            return
        self._renderer = Renderer(tokenizer.chat_template, tokenizer.special_tokens_map)
        probe = partial(Prober, self._renderer, prefers_parts=tokenizer.content_as_parts)
        plain, with_tools = probe(with_tools=False), probe(with_tools=True)
        self.error = with_tools.error and plain.error
        self._without_tools = list(_attempts(plain.capabilities))
        self._all_native = replace(self._without_tools[0], tools=True, calls=True)
        self._with_tools = [] if with_tools.error else list(_attempts(with_tools.capabilities))
        self.tool_format = _choose_tool_format(
            tool_call_parser, prober=plain if with_tools.error else with_tools
        )
        # DeepSeek's templates also come with distilled models, which may not know its markers.
        is_deepseek = self.tool_format and self.tool_format.syntax == "deepseek"
        self._adapt = partial(
            adapt,
            call_format=self.tool_format or HERMES,
            example_format=HERMES
            if is_deepseek and tool_call_parser == "auto"
            else self.tool_format,
        )

    def render(self, chat: pb.Chat, turns: Sequence[TemplateMessage]) -> str:
        """Renders `turns`, which are the session's history and then the chat's messages.

        What a template drops can depend on the whole conversation, which no probe foresees. So each
        form of the conversation is first rendered with tags, and used only if all of them appear.
        """
        if not chat.messages or not all(turn.role for turn in chat.messages):
            raise invalid_field("chat.messages needs at least one message, each with a role")
        conversation = Conversation(turns, template_tools(chat))
        variables = json_object("chat.template_kwargs", chat.template_kwargs)
        if not self._renderer:
            raise invalid_field(f"chat: {NO_TEMPLATE}")
        if reserved := RESERVED_VARIABLES & set(variables):
            raise invalid_field(
                f"chat: {min(reserved)} cannot be set as a variable of the template"
            )
        render = partial(self._renderer.render, variables=variables, ending=chat.ending)
        tagged, failed, reason = TaggedConversation(conversation), None, ""
        attempts = (self._with_tools if conversation.tools else []) + self._without_tools
        if variables:  # They may turn on what the probes, which set none, did not find.
            attempts.insert(0, self._all_native)
        for capabilities in attempts:
            rewrite = partial(self._adapt, capabilities=capabilities)
            if (trial := rewrite(tagged.conversation)) == failed:
                continue
            try:
                tagged.check(render(trial))
                return render(rewrite(conversation))
            except ChatError as error:
                failed, reason = trial, str(error)
        raise invalid_field(f"chat: {reason}")


def _attempts(probed: Capabilities) -> Iterator[Capabilities]:
    """The forms in which to offer a conversation, from the least changed to plain turns of text."""
    yield Capabilities(
        needs_parts=probed.needs_parts,
        needs_tool_list=probed.needs_tool_list,
        developer=probed.developer,
        tools=probed.tools,
        calls=probed.calls,
    )
    yield probed
    strict = replace(
        probed,
        needs_alternation=True,
        needs_short_ids=True,
        needs_result_names=True,
        developer=False,
        system="never" if probed.system == "never" else "first",
        arguments="string" if probed.arguments == "string" else "object",
    )
    for capabilities in (strict, replace(strict, calls=False, results=False)):
        yield capabilities
        yield replace(capabilities, system="never")


def _choose_tool_format(name: str, prober: Prober) -> ToolFormat | None:
    detected = prober.tool_format()
    if name != "auto":
        named = [it for it in FORMATS if it.name == name]
        return detected if detected in named else named[0]
    if detected:
        log.info("tool calls are parsed as %s, the chat template's format", detected.name)
        return detected
    shows_tools, sample = prober.capabilities.tools, prober.sample_call()
    if shows_tools or sample:
        log.warning(
            "the chat template's tool-call format is unknown%s. %s. --tool-call-parser sets one",
            f": it writes a call as {sample.strip()[:300]!r}" if sample else "",
            "Unless tool_choice requires a call, the model's calls are returned as text"
            if shows_tools
            else "The template shows no tools, so kvrelay describes them and asks for JSON calls",
        )
    # If kvrelay describes the tools, it also tells the model which format to use.
    return None if shows_tools else HERMES
