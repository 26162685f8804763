"""Rewrites a conversation into the forms that a template supports, losing none of it.

Each step is one pass over the messages. None reorders their contents, so images keep their order.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from prefill_server.chat.messages import Content, Conversation, TemplateMessage, as_parts
from prefill_server.chat.tool_formats import HERMES, SHORT_ID, ToolFormat

Messages = Iterable[TemplateMessage]

RESULT_ROLES = ("tool", "function", "ipython")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a template takes. With the defaults, a conversation is passed on as it was sent."""

    needs_parts: bool = False  # Content must be a list of parts, not a string.
    needs_tool_list: bool = False  # `tools` must be a list, even if it is empty.
    needs_reasoning: bool = False  # An assistant's message must have it, even if it is empty.
    needs_alternation: bool = False  # User and assistant must take turns, and the user starts.
    system: Literal["anywhere", "first", "never"] = "anywhere"
    developer: bool = True
    tools: bool = True
    calls: bool = True
    results: bool = True
    parallel_calls: bool = True
    arguments: Literal["any", "object", "string"] = "any"
    # Where the text of a message that also has calls goes. "inline" writes the calls into it.
    text_with_calls: Literal["beside", "inline", "before"] = "beside"
    needs_null_content: bool = False  # in a message that has only calls
    needs_short_ids: bool = False  # nine letters and digits
    needs_result_names: bool = False  # A result must have its function's `name`.


def adapt(
    conversation: Conversation,
    capabilities: Capabilities,
    *,
    call_format: ToolFormat = HERMES,
    example_format: ToolFormat | None = HERMES,
) -> Conversation:
    """Calls that the template cannot render are written in `call_format`.

    Tools that it cannot show are described, with a sample call in `example_format` if there is one.
    """
    can, messages = capabilities, iter(conversation.messages)
    tools = conversation.tools if can.tools else None
    if not can.developer:
        messages = (_with_role(it, "system") if _is_system(it) else it for it in messages)
    if conversation.tools and not can.tools:
        messages = _describe_tools(messages, _tools_text(conversation.tools, example_format))
    if can.system != "anywhere":
        messages = _move_system_messages(messages, keep_first=can.system == "first")
    messages = _adapt_tool_use(messages, can=can, tool_format=call_format)
    if can.needs_alternation:
        messages = _alternate(messages)
    if can.text_with_calls == "before":
        messages = _text_before_calls(messages)
    return Conversation(
        [_spell(message, can) for message in messages],
        tools or ([] if can.needs_tool_list else None),
    )


def _tools_text(tools: Sequence[dict[str, Any]], tool_format: ToolFormat | None) -> str:
    lines = ["You can call these functions:"]
    lines += (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    if tool_format:
        example = {"name": "its name", "arguments": {"a parameter": "its value"}}
        lines += ["To call one, answer in this form:", tool_format.write([example])]
    return "\n".join(lines)


def _describe_tools(messages: Messages, text: str) -> Iterator[TemplateMessage]:
    first, *rest = messages
    if first["role"] != "system":
        first, rest = {"content": ""}, [first, *rest]
    yield {"role": "system", "content": _join([first["content"], text])}
    yield from rest


def _move_system_messages(messages: Messages, keep_first: bool) -> Iterator[TemplateMessage]:
    """Merges the leading system messages. Those that cannot stay become the user's, in place."""
    for at, (is_system, run) in enumerate(itertools.groupby(messages, _is_system)):
        if is_system:
            yield _with_role(_merge(list(run)), "system" if keep_first and not at else "user")
        else:
            yield from run


def _adapt_tool_use(
    messages: Messages, can: Capabilities, tool_format: ToolFormat
) -> Iterator[TemplateMessage]:
    for message, results in _with_results(messages):
        calls = message.get("tool_calls", [])
        inline = not can.calls or (can.text_with_calls == "inline" and message.get("content"))
        split = len(calls) > 1 and not (inline or can.parallel_calls)
        if can.needs_result_names:
            names = {call["id"]: call["function"]["name"] for call in calls}
            results = [_with_name(it, names.get(it.get("tool_call_id", ""))) for it in results]
        if calls and (split or not can.results):
            # Only their order will tell which result answers which call.
            order = {result.get("tool_call_id"): at for at, result in enumerate(results)}
            calls = sorted(calls, key=lambda call: order.get(call["id"], len(results)))
            message = message | {"tool_calls": calls}
        if not can.results:
            results = [_result_as_text(result) for result in results]
        if calls and inline:
            text = tool_format.write([call["function"] for call in calls])
            yield {"role": message["role"], "content": _join([message["content"], text], "\n")}
        elif split:
            for at, call in enumerate(calls):
                rest = {"role": message["role"], "content": ""} if at else message
                yield rest | {"tool_calls": [call]}
                yield from results[at : at + 1]
            results = results[len(calls) :]
        elif message:
            yield message
        yield from results


def _with_results(messages: Messages) -> list[tuple[TemplateMessage, list[TemplateMessage]]]:
    """Pairs each message with the tool results after it. Leading results get an empty message."""
    pairs: list[tuple[TemplateMessage, list[TemplateMessage]]] = []
    for message in messages:
        if message["role"] not in RESULT_ROLES or "tool_calls" in message:
            pairs.append((message, []))
        elif pairs:
            pairs[-1][1].append(message)
        else:
            pairs.append(({}, [message]))
    return pairs


def _result_as_text(result: TemplateMessage) -> TemplateMessage:
    content = _join(["<tool_response>", result["content"], "</tool_response>"], "\n")
    return {"role": "user", "content": content}


def _alternate(messages: Messages) -> Iterator[TemplateMessage]:
    """Merges neighbours of one role, and adds an empty turn where the other role's is missing."""
    *earlier, last = messages
    spoken = [it for it in earlier if it["role"] != "assistant" or _says_something(it)]
    previous = "system"
    for role, group in itertools.groupby([*spoken, last], lambda message: message["role"]):
        run = list(group)
        if role == "assistant" and previous in ("system", "developer"):
            yield {"role": "user", "content": ""}
        elif role == "user" and previous in RESULT_ROLES:
            yield {"role": "assistant", "content": ""}
        yield from [_merge(run)] if role in ("user", "assistant") else run
        previous = role


def _text_before_calls(messages: Messages) -> Iterator[TemplateMessage]:
    for message in messages:
        if message["content"] and "tool_calls" in message:
            yield {"role": message["role"], "content": message["content"]}
            yield message | {"content": ""}
        else:
            yield message


def _spell(message: TemplateMessage, can: Capabilities) -> TemplateMessage:
    """Gives the message's fields the types and shapes that the template reads."""
    message = dict(message)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_spell_call(call, can) for call in calls]
    if can.needs_reasoning and message["role"] == "assistant":
        message.setdefault("reasoning_content", "")
    if can.needs_short_ids and message["role"] in RESULT_ROLES:
        message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
    if calls and can.needs_null_content and not message["content"]:
        message["content"] = None
    elif can.needs_parts:
        message["content"] = as_parts(message["content"])
    return message


def _spell_call(call: dict[str, Any], can: Capabilities) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if can.arguments == "string" and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif can.arguments == "object" and not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    return call | {
        "id": _short_id(call["id"]) if can.needs_short_ids else call["id"],
        "function": call["function"] | {"arguments": arguments},
    }


def _short_id(call_id: str) -> str:
    """The same in every request, so that the prefix cache still hits."""
    if SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _merge(run: list[TemplateMessage]) -> TemplateMessage:
    if len(run) == 1:
        return run[0]
    merged = run[0] | {"content": _join([message["content"] for message in run])}
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if thoughts := [it["reasoning_content"] for it in run if "reasoning_content" in it]:
        merged["reasoning_content"] = _join(thoughts)
    return merged


def _join(contents: Sequence[Content], separator: str = "\n\n") -> Content:
    contents = [content for content in contents if content]
    if len(texts := [it for it in contents if isinstance(it, str)]) == len(contents):
        return separator.join(texts)
    parts = list(as_parts(contents[0]))
    for content in contents[1:]:
        if isinstance(content, str):
            parts += as_parts(separator + content)
        else:
            parts += as_parts(separator) + content
    return parts


def _says_something(message: TemplateMessage) -> bool:
    return bool(message["content"] or "tool_calls" in message)


def _is_system(message: TemplateMessage) -> bool:
    return message["role"] in ("system", "developer")


def _with_role(message: TemplateMessage, role: str) -> TemplateMessage:
    return message | {"role": role}


def _with_name(result: TemplateMessage, name: str | None) -> TemplateMessage:
    return {"name": name, **result} if name else result
