"""Runs a chat template in transformers' Jinja sandbox, within limits on CPU time and output.

It gives what `apply_chat_template` gives. That method cannot be interrupted, and it drops the null
`content` by which DeepSeek's templates recognise a tool call.
"""

import inspect
import time
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from common.errors import RequestFailure
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.messages import Conversation, TemplateMessage, as_parts

# Some templates scan the whole conversation for each message, or repeat the tools in each turn.
MAX_RENDER_S, MAX_RENDER_S_PER_MESSAGE = 1.0, 1e-4
MAX_PROMPT_CHARACTERS = 20_000_000
READS_PER_CLOCK_CHECK = 32
END_OF_MESSAGE = "kvrelay0continues0here "  # Its space shows whether the template trims messages.
_PARAMETERS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
RESERVED_VARIABLES = {*_PARAMETERS, "messages", "conversations"} - {"documents"}


class ChatError(Exception):
    """The template fails on a conversation, or leaves part of it out."""


class Renderer:
    """Safe to call from several threads."""

    def __init__(self, source: str | Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        """`source` is one template, or several by name."""
        self._sources = {"default": source} if isinstance(source, str) else source
        self._special_tokens = special_tokens

    def mentions(self, word: str) -> bool:
        return any(word in source for source in self._sources.values())

    def render(
        self,
        conversation: Conversation,
        *,
        variables: Mapping[str, Any],
        ending: pb.ChatEnding,
    ) -> str:
        """The result already has a BOS, so encode it without special tokens."""
        name = "tool_use" if conversation.tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            names = ", ".join(self._sources)
            raise ChatError(f"none of the chat templates ({names}) is named default")
        budget = _CpuBudget(len(conversation.messages))
        messages = [_template_view(message, budget) for message in conversation.messages]
        continued = _mark_end(messages[-1]) if ending == pb.CHAT_ENDING_CONTINUE else None
        context = {"documents": None, **self._special_tokens, **_metered(variables, budget)} | {
            "messages": messages,
            "tools": _metered(conversation.tools, budget),
            "add_generation_prompt": ending == pb.CHAT_ENDING_UNSPECIFIED,
        }
        pieces, size = [], 0
        try:
            for piece in _compile_jinja_template(self._sources[name]).generate(context):
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_PROMPT_CHARACTERS:
                    raise _too_long(f"writes over {MAX_PROMPT_CHARACTERS:,} characters")
        except RequestFailure:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise ChatError(f"the chat template failed: {str(error)[:500]}") from None
        text = "".join(pieces)
        return text if continued is None else _cut_at_end(text, continued)


class _CpuBudget:
    def __init__(self, num_messages: int) -> None:
        self._limit_s = MAX_RENDER_S + MAX_RENDER_S_PER_MESSAGE * num_messages
        self._deadline, self._reads = time.thread_time() + self._limit_s, 0

    def charge(self) -> None:
        self._reads += 1
        if not self._reads % READS_PER_CLOCK_CHECK and time.thread_time() > self._deadline:
            raise _too_long(f"takes over {self._limit_s:.1f} s")


class _MeteredDict(dict[str, Any]):
    """Checks the budget whenever the template reads it, since Jinja has no timeout."""

    __slots__ = ("_budget",)

    def __init__(self, items: Mapping[str, Any], budget: _CpuBudget) -> None:
        super().__init__(items)
        self._budget = budget

    def __getitem__(self, key: str) -> Any:
        self._budget.charge()
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._budget.charge()
        return super().get(key, default)

    def items(self) -> Any:
        self._budget.charge()
        return super().items()


def _metered(value: Any, budget: _CpuBudget) -> Any:
    """A copy of a JSON value. Templates walk schemas, some in exponential time."""
    if isinstance(value, dict):
        return _MeteredDict({key: _metered(it, budget) for key, it in value.items()}, budget)
    return [_metered(it, budget) for it in value] if isinstance(value, list) else value


def _template_view(message: TemplateMessage, budget: _CpuBudget) -> TemplateMessage:
    """A copy of the message as transformers would show it to the template."""
    if "reasoning_content" in message:
        message = {"thinking": message["reasoning_content"], **message}
    view = _MeteredDict(message, budget)
    if isinstance(parts := message["content"], list):
        view["content"] = [it | {"image": "<bytes>"} if "image" in it else dict(it) for it in parts]
    if "tool_calls" in message:
        view["tool_calls"] = _metered(message["tool_calls"], budget)
    return view


def _mark_end(message: TemplateMessage) -> str:
    """Appends `END_OF_MESSAGE` to the message's last text, and returns that text."""
    content = message["content"] or ""
    if not (texts := [part for part in as_parts(content) if "text" in part]):
        raise ChatError("the last message has no text to continue")
    text: str = texts[-1]["text"]
    if isinstance(content, str):
        message["content"] = text + END_OF_MESSAGE
    else:
        texts[-1]["text"] = text + END_OF_MESSAGE
    return text


def _cut_at_end(prompt: str, continued: str) -> str:
    end = prompt.rfind(END_OF_MESSAGE.strip())
    if end < 0 or continued.strip() not in prompt:
        raise ChatError("the chat template changes the last message, so it cannot be continued")
    return prompt[:end] if prompt.startswith(END_OF_MESSAGE, end) else prompt[:end].rstrip()


def _too_long(what: str) -> RequestFailure:
    message = f"chat: the chat template {what} for this conversation: send fewer messages or tools"
    return RequestFailure(errors.ERROR_REASON_TOO_LONG, message)
