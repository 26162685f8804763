"""A chat request's parser config, and the grammar that enforces its tool calls and schema."""

from collections.abc import Iterator

from common.errors import invalid_field
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat import harmony
from prefill_server.chat.lark import LarkBuilder
from prefill_server.chat.messages import json_object, offered_tools
from prefill_server.chat.tool_formats import END_THINK, HERMES, THINK, ToolFormat
from prefill_server.chat.tool_parser import ParserConfig
from serving.tokenizer import Tokenizer

PROMPT_TAIL_TOKENS = 8  # searched for a `<think>` or `</think>` that the template added


def parser_config_and_grammar(
    message: pb.GenerateRequest,
    prompt: list[int],
    tokenizer: Tokenizer,
    tool_format: ToolFormat | None,
) -> tuple[ParserConfig | None, str]:
    """Returns the output parser's config, and a Lark grammar that replaces the request's own.

    The config is None if there is nothing to parse, and the grammar is empty if none is needed.
    If the model's `tool_format` is unknown, only calls that a grammar spells are parsed.
    """
    chat, sampling = message.chat, message.sampling
    channels = bool(tool_format and tool_format.has_channels) and message.HasField("chat")
    if not ((tools := offered_tools(chat)) or chat.separate_reasoning or channels):
        return None, ""
    required = bool(chat.required_tool) or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if _constrains_all_text(sampling):
        if required:
            raise invalid_field("a required tool call cannot go with a regex, grammar or one_of")
        return None, ""
    tail = tokenizer.decode(prompt[-PROMPT_TAIL_TOKENS:], keep_special=True).rstrip()
    just_opened = tail.endswith(THINK)
    begun = just_opened or _continues_thinking(chat)
    constrained = required or sampling.HasField("json_schema")
    tool_format = tool_format or (HERMES if constrained else None)
    schemas = {tool.name: json_object("parameters", tool.parameters) for tool in tools}
    parser_config = ParserConfig(
        thinking="no" if not chat.separate_reasoning else "begun" if begun else "may",
        tool_format=tool_format if tools else None,
        tools=schemas,
        single_call=chat.single_tool_call or bool(chat.required_tool),
        required=required,
        mid_thought=begun and not just_opened,
        constrained=constrained,
        earlier_call_ids={call.id for turn in chat.messages for call in turn.tool_calls},
        channels=channels,
    )
    opens_message = _opens_message(message, tool_format)
    if channels:
        thinks = opens_message and chat.separate_reasoning
    else:
        thinks = parser_config.thinking == "begun" or (
            parser_config.thinking == "may"
            and THINK in tokenizer.added
            and not tail.endswith(END_THINK)
        )
    if not (required or (sampling.HasField("json_schema") and (tools or thinks or opens_message))):
        return parser_config, ""
    lark, bodies = LarkBuilder(tokenizer.added), []
    if tools and tool_format:
        allowed = {tool.name: schemas[tool.name] for tool in _callable_tools(chat)}
        bodies.append(lark.calls(allowed, tool_format, single=parser_config.single_call))
    if not required:
        answer = lark.json(json_object("sampling.json_schema", sampling.json_schema))
        bodies.append(f"{lark.final_header()} {answer}" if opens_message else answer)
    reasoning = ""
    if thinks:
        is_begun = parser_config.thinking == "begun"
        reasoning = lark.analysis() if channels else lark.thinking(begun=is_begun)
    return parser_config, "\n".join([f"start: {reasoning} ({' | '.join(bodies)})", *lark.rules])


def answer_header(message: pb.GenerateRequest, tool_format: ToolFormat | None) -> str:
    """Markup that the prompt must end with, because the request's grammar would not allow it."""
    is_needed = _opens_message(message, tool_format) and _constrains_all_text(message.sampling)
    return harmony.FINAL + harmony.MESSAGE if is_needed else ""


def grammar_schemas(message: pb.GenerateRequest) -> Iterator[tuple[str, str]]:
    """The JSON schemas in the request's grammar, each after the field name for its errors."""
    for tool in _callable_tools(message.chat):
        yield f"chat.tools: the parameters of {tool.name[:100]!r}", tool.parameters or "{}"
    if message.sampling.json_schema:
        yield "sampling.json_schema", message.sampling.json_schema


def _opens_message(message: pb.GenerateRequest, tool_format: ToolFormat | None) -> bool:
    """Whether the output begins in the header of one of Harmony's messages."""
    is_new_turn = message.HasField("chat") and message.chat.ending == pb.CHAT_ENDING_UNSPECIFIED
    return bool(tool_format and tool_format.has_channels) and is_new_turn


def _constrains_all_text(sampling: pb.Sampling) -> bool:
    return sampling.HasField("regex") or sampling.HasField("grammar") or bool(sampling.one_of)


def _callable_tools(chat: pb.Chat) -> list[pb.Tool]:
    return [tool for tool in offered_tools(chat) if chat.required_tool in ("", tool.name)]


def _continues_thinking(chat: pb.Chat) -> bool:
    if chat.ending != pb.CHAT_ENDING_CONTINUE or not chat.messages:
        return False
    last = chat.messages[-1]
    content = last.content + "".join(part.text for part in last.parts)
    return content.lstrip().startswith(THINK) and END_THINK not in content
