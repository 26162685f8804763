"""Reads tool calls in each format's syntax, and streams their arguments as JSON."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import from_json

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat import tool_formats as formats
from prefill_server.chat.parameters import Parameter, listed_parameters
from prefill_server.chat.scanner import Scan, Scanner, Sink
from prefill_server.chat.tool_formats import ParameterTags, ToolFormat

MAX_NAME_CHARACTERS = 256  # of a tool's or a parameter's name that is written without quotes
NAME_STOPS, KEY_STOPS = "<>[{\n", "<>\n"
PLAIN_JSON = re.compile(r'[^"\\{}<\n]+')  # a run that opens and closes nothing
PLAIN_NAME = re.compile(r"[\w.-]+")
# A call that starts with its name has its arguments streamed. Others are buffered until complete.
STREAMABLE_START = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)
# Qwen3-Coder sometimes leaves its opener out. DeepSeek's models may be asked for Hermes' JSON.
OTHER_OPENERS = {"xml": [formats.FUNCTION], "deepseek": [formats.HERMES.opener]}
# Qwen3-Coder sometimes leaves a value unclosed, and goes on with one of these.
UNCLOSED_VALUE_ENDS = ("\n<parameter=", f"\n{formats.END_FUNCTION}")
AFTER_UNCLOSED_VALUE = re.compile(r"\n<parameter=([^<>\n]*)>|\n</function>\s*(</tool_call>|\Z)")


class CallReader:
    def __init__(
        self,
        text: Scanner,
        *,
        tool_format: ToolFormat,
        tools: Mapping[str, dict[str, Any]],
        constrained: bool,
        earlier_ids: Collection[str],
    ) -> None:
        self.tool_format, self.count = tool_format, 0
        self.openers = [tool_format.opener, *OTHER_OPENERS.get(tool_format.syntax, ())]
        self._text, self._tools, self._constrained = text, tools, constrained
        self._earlier_ids = earlier_ids
        self._ids: set[str] = set()
        self._deltas: list[tuple[pb.ToolCall, list[str]]] = []

    def pop_deltas(self) -> list[pb.ToolCall]:
        deltas, self._deltas = self._deltas, []
        for call, arguments in deltas:
            call.arguments = "".join(arguments)
        return [call for call, _ in deltas]

    def read(self) -> Scan[str]:
        """Consumes an opener and the calls after it. Returns the text that was no call."""
        text, form, before = self._text, self.tool_format, self.count
        if form.syntax == "deepseek" and (yield from text.peek(formats.HERMES.opener)):
            form = formats.HERMES
        text.taken.clear()
        syntax, opened = form.syntax, (yield from text.skip(form.opener))
        in_list = syntax == "mistral" and (yield from text.skip("["))
        if syntax == "json" or in_list or (yield from text.peek("{")):
            yield from self._json_calls()
        elif syntax == "mistral":
            yield from self._mistral_call()
        elif syntax == "deepseek":
            yield from self._deepseek_calls()
        elif syntax == "xml":
            yield from self._xml_calls(opened)
        else:
            yield from self._glm_call()
        rest = "".join(text.taken)
        if self.count > before:
            yield from text.skip("]" if in_list else form.closer)
        return rest

    def begin_named(self, name: str) -> Sink:
        """Starts a call that the caller has found. Returns where its arguments go."""
        self._begin(name)
        return self._send

    def _json_calls(self) -> Scan[None]:
        text = self._text
        while (yield from text.peek("{")) and (yield from self._json_call()):
            yield from text.skip("}")  # Small models often write one too many.
            _ = (yield from text.skip(",")) or (yield from text.skip(";"))
            text.taken.clear()

    def _json_call(self) -> Scan[bool]:
        """Consumes a JSON object. Returns whether it was a tool call."""
        yield from self._text.skip()
        taken, start = self._text.taken, len(self._text.taken)
        if not (yield from self._json(stop_at_depth=2)):
            streamable = STREAMABLE_START.fullmatch("".join(taken[start:]))
            if streamable and self._is_json_name(streamable[1]):
                self._begin(streamable[1])
                yield from self._json(sink=self._send)
                yield from self._json(depth=1)
                return True
            yield from self._json(depth=1)
        try:
            call = from_json("".join(taken[start:]))
        except ValueError:
            return False
        if not self._is_json_name(name := call.get("name")):
            return False
        if not ({"arguments", "parameters"} & call.keys() or call.keys() <= {"name", "id", "type"}):
            return False  # Treating the object as a call would drop its other keys.
        arguments = call.get("arguments", call.get("parameters")) or {}
        self._begin(name)
        self._send(arguments if isinstance(arguments, str) else _dump(arguments))
        return True

    def _mistral_call(self) -> Scan[None]:
        text, name, call_id = self._text, (yield from self._name()), ""
        if (yield from text.skip(formats.CALL_ID)):
            call_id = yield from text.word(NAME_STOPS, MAX_NAME_CHARACTERS)
        yield from text.skip(formats.ARGS)
        if name and (yield from text.peek("{")):
            yield from text.skip()
            self._begin(name, call_id)
            yield from self._json(sink=self._send)
            text.taken.clear()

    def _deepseek_calls(self) -> Scan[None]:
        """R1 and V3 write the type, the separator, the name and a code block. V3.1 has neither."""
        text = self._text
        while (yield from text.skip(formats.DEEPSEEK_CALL)):
            typed = yield from text.word(NAME_STOPS, MAX_NAME_CHARACTERS)
            if not (yield from text.skip(formats.DEEPSEEK_SEPARATOR)):
                return
            if typed == "function" and not (yield from text.peek("{")):
                name = yield from self._name()
            else:
                name = self._as_name(typed)
            _ = (yield from text.skip("```json")) or (yield from text.skip("```"))
            has_arguments = yield from text.peek("{")
            if not (name and (has_arguments or (yield from text.peek(formats.DEEPSEEK_END_CALL)))):
                return
            yield from text.skip()
            self._begin(name)
            if has_arguments:
                yield from self._json(sink=self._send)
            else:
                self._send("{}")
            yield from text.skip("```")
            yield from text.skip(formats.DEEPSEEK_END_CALL)
            text.taken.clear()

    def _xml_calls(self, opened: bool) -> Scan[None]:
        text = self._text
        while (yield from text.skip(formats.FUNCTION)):
            name = yield from self._name()
            if not (name and (opened or name in self._tools) and (yield from text.skip(">"))):
                return
            if not (yield from self._tagged_call(name)):
                return
            yield from text.skip(formats.END_FUNCTION)
            text.taken.clear()

    def _glm_call(self) -> Scan[None]:
        text, name = self._text, (yield from self._name())
        if name and ((yield from text.peek("<arg_key>")) or (yield from text.peek("</tool_call>"))):
            yield from self._tagged_call(name)

    def _tagged_call(self, name: str) -> Scan[bool]:
        """Returns whether the call was complete. If not, its JSON stays unclosed too."""
        text, tags, schema = self._text, self.tool_format.tags, self._tools.get(name, {})
        assert tags
        unseen, separator = set(listed_parameters(schema)), ""
        self._begin(name)
        self._send("{")
        text.taken.clear()
        while (yield from text.skip(tags.before_key)):
            key = (yield from text.word(KEY_STOPS, MAX_NAME_CHARACTERS)).strip()
            for marker in tags.before_value.replace("><", "> <").split():
                if not (yield from text.skip(marker)):
                    return False
            if tags.before_value.endswith("\n") and (yield from text.upcoming()) == "\n":
                text.take(1)
            self._send(f"{separator}{_dump(key)}: ")
            unseen.discard(key)
            separator = ", "
            closed = yield from self._value(Parameter.of(schema, key), tags=tags, unseen=unseen)
            text.taken.clear()
            if not closed:
                return False
        self._send("}")
        return True

    def _value(self, parameter: Parameter, tags: ParameterTags, unseen: set[str]) -> Scan[bool]:
        """Sends one argument as JSON. Returns whether it was complete."""
        if self._constrained and not parameter.is_text:
            yield from self._json(sink=self._send, depth=1, until_tag=True)
            return (yield from self._text.skip(tags.after_value.strip()))
        if parameter.types == {"string"}:
            self._send('"')
            closed = yield from self._text_value(
                lambda piece: self._send(_dump(piece)[1:-1]), tags=tags, unseen=unseen
            )
            self._send('"' * closed)
            return closed
        pieces: list[str] = []
        closed = yield from self._text_value(pieces.append, tags=tags, unseen=unseen)
        self._send(parameter.to_json("".join(pieces)))
        return closed

    def _text_value(self, sink: Sink, tags: ParameterTags, unseen: set[str]) -> Scan[bool]:
        """Nothing in a value is escaped, so a tag ends it only if the call's markup goes on."""
        text, ends = self._text, value_ends(self.tool_format)
        while end := (yield from text.until(ends, sink, keep_space=True)):
            if end in UNCLOSED_VALUE_ENDS:
                after = AFTER_UNCLOSED_VALUE.match((yield from text.upcoming(MAX_NAME_CHARACTERS)))
                if after and (after[1] is None or after[1] in unseen):
                    return True
                sink(text.take(len(end)))
                continue
            text.take(len(end))
            for markup in (tags.before_key, formats.END_FUNCTION, self.tool_format.closer):
                if (yield from text.peek(markup, cut_short=True)):
                    return True
            sink(end)
        return False

    def _json(
        self,
        *,
        depth: int = 0,
        sink: Sink | None = None,
        stop_at_depth: int = 0,
        until_tag: bool = False,
    ) -> Scan[bool]:
        """Consumes the rest of an object. Returns False if it stopped at `stop_at_depth`."""
        quoted = escaped = False
        stops = "<\n" if until_tag else "<"  # not valid outside a string
        while character := (yield from self._text.upcoming()):
            if depth and not escaped and (run := self._text.take_match(PLAIN_JSON)):
                if sink:
                    sink(run)
                continue
            if quoted:
                quoted, escaped = escaped or character != '"', character == "\\" and not escaped
            elif character in stops:
                break
            elif character == "{" and depth + 1 == stop_at_depth:
                return False
            else:
                quoted = character == '"'
                depth += (character == "{") - (character == "}")
            self._text.take(1)
            if sink:
                sink(character)
            if not depth:
                break
        return True

    def _name(self) -> Scan[str]:
        """Consumes a name that has no quotes. Returns nothing if it does not look like a tool's."""
        yield from self._text.skip()
        return self._as_name((yield from self._text.word(NAME_STOPS, MAX_NAME_CHARACTERS)))

    def _as_name(self, word: str) -> str:
        name = word.strip()
        return name if name in self._tools or PLAIN_NAME.fullmatch(name) else ""

    def _is_json_name(self, name: object) -> bool:
        """In a format with no opener, only a known tool name tells a call from plain JSON."""
        return isinstance(name, str) and (
            name in self._tools if self.tool_format.bare else bool(name)
        )

    def _begin(self, name: str, call_id: str = "") -> None:
        """Keeps an id that the model wrote, unless another call in the conversation has it."""
        taken = call_id in self._ids or call_id in self._earlier_ids
        if taken or not formats.SHORT_ID.fullmatch(call_id):
            call_id = self.tool_format.new_id()
        self._ids.add(call_id)
        self._deltas.append((pb.ToolCall(index=self.count, id=call_id, name=name), []))
        self.count += 1

    def _send(self, arguments: str) -> None:
        if not self._deltas:
            self._deltas.append((pb.ToolCall(index=self.count - 1), []))
        self._deltas[-1][1].append(arguments)


def value_ends(tool_format: ToolFormat) -> list[str]:
    """The markup that may end a value between tags."""
    assert tool_format.tags
    closer = tool_format.tags.after_value.rstrip()
    return [closer, closer.lstrip(), *UNCLOSED_VALUE_ENDS * (tool_format.syntax == "xml")]


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
