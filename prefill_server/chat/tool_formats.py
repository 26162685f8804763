"""How each family of models writes a tool call. The parser and the grammar both follow this."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

THINK, END_THINK = "<think>", "</think>"
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # the only ids that Mistral's templates accept
FUNCTION, END_FUNCTION = "<function=", "</function>"
# DeepSeek's markers have full-width bars.
DEEPSEEK_CALLS, DEEPSEEK_END_CALLS, DEEPSEEK_CALL, DEEPSEEK_END_CALL, DEEPSEEK_SEPARATOR = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
MARKER = re.compile(r"(<[^<>=\s]+[>=]|\[[A-Z_]+\])")  # markup that may be a token of its own


@dataclass(frozen=True, kw_only=True)
class ParameterTags:
    """The text around each argument, in formats that do not write the arguments as JSON."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written as `begin`, then each call with `separator` between them, then `end`."""

    name: str  # for --tool-call-parser. Variants of a format share it.
    syntax: Literal["json", "mistral", "deepseek", "xml", "glm", "harmony"]  # which parser reads it
    opener: str  # the marker that ends the content
    closer: str = ""
    begin: str = ""
    before_name: str
    after_name: str
    after_arguments: str = ""
    separator: str = "\n"
    end: str = ""
    tags: ParameterTags | None = None
    bare: bool = False  # A call at the very start of the output needs no opener.
    instruction: str = ""  # a regex for how a template's own instructions show the format

    @property
    def markers(self) -> list[str]:
        texts = [self.opener, self.begin, self.before_name, self.after_name, self.after_arguments]
        texts += [self.end, *(vars(self.tags).values() if self.tags else ())]
        texts += [ARGS, CALL_ID] if self.syntax == "mistral" else []
        texts += HERMES.markers if self.syntax == "deepseek" else []
        return list(dict.fromkeys(MARKER.findall(" ".join(texts))))

    def new_id(self) -> str:
        short = self.syntax == "mistral"
        return secrets.token_hex(5)[:9] if short else f"call_{secrets.token_hex(12)}"

    def spell_name(self, name: str) -> str:
        return _json(name) if self.before_name.endswith('"name": ') else name

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """The text of calls, each given by its `name` and `arguments`."""
        after_name = self.after_name.replace(CALL_ID, CALL_ID + "0" * 9)
        calls = (
            f"{self.before_name}{self.spell_name(it['name'])}{after_name}"
            f"{self._write_arguments(it['arguments'])}{self.after_arguments}"
            for it in functions
        )
        return self.begin + self.separator.join(calls) + self.end

    def _write_arguments(self, arguments: object) -> str:
        if not (tags := self.tags):
            return _json(arguments)
        named = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        return "".join(
            f"{tags.before_key}{key}{tags.before_value}"
            f"{value if isinstance(value, str) else _json(value)}{tags.after_value}"
            for key, value in named.items()
        )

    @property
    def has_channels(self) -> bool:
        """Whether the whole output is Harmony's messages, of which calls are one kind."""
        return self.syntax == "harmony"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


HERMES = ToolFormat(
    name="hermes",
    syntax="json",
    opener="<tool_call>",
    closer="</tool_call>",
    before_name='<tool_call>\n{"name": ',
    after_name=', "arguments": ',
    after_arguments="}\n</tool_call>",
    instruction=r"""<tool_call>(\s|\\n)*(\{+\s*\\?["']|</tool_call>)""",
)
LLAMA3_JSON = ToolFormat(
    name="llama3_json",
    syntax="json",
    opener="<|python_tag|>",
    before_name='{"name": ',
    after_name=', "parameters": ',
    after_arguments="}",
    bare=True,
    instruction=r'\{"name": [^"{}]+, "parameters": ',
)
MISTRAL_LIST = ToolFormat(
    name="mistral",
    syntax="mistral",
    opener="[TOOL_CALLS]",
    begin="[TOOL_CALLS][",
    before_name='{"name": ',
    after_name=', "arguments": ',
    after_arguments="}",
    separator=", ",
    end="]",
    instruction=r"\[TOOL_CALLS\]|\[AVAILABLE_TOOLS\]",
)
MISTRAL_ARGS = ToolFormat(
    name="mistral",
    syntax="mistral",
    opener="[TOOL_CALLS]",
    before_name="[TOOL_CALLS]",
    after_name=ARGS,
    separator="",
)
MISTRAL_CALL_ID = replace(MISTRAL_ARGS, after_name=CALL_ID + ARGS)
QWEN3_CODER = ToolFormat(
    name="qwen3_coder",
    syntax="xml",
    opener="<tool_call>",
    closer="</tool_call>",
    before_name=f"<tool_call>\n{FUNCTION}",
    after_name=">\n",
    after_arguments=f"{END_FUNCTION}\n</tool_call>",
    tags=ParameterTags(
        before_key="<parameter=", before_value=">\n", after_value="\n</parameter>\n"
    ),
    instruction=r"<tool_call>\s*<function=",
)
GLM45 = ToolFormat(
    name="glm45",
    syntax="glm",
    opener="<tool_call>",
    closer="</tool_call>",
    before_name="<tool_call>",
    after_name="\n",
    after_arguments="</tool_call>",
    tags=ParameterTags(
        before_key="<arg_key>", before_value="</arg_key>\n<arg_value>", after_value="</arg_value>\n"
    ),
    instruction=r"<tool_call>[^<\n]+\n<arg_key>",
)
GLM47 = replace(
    GLM45,
    name="glm47",
    after_name="",
    separator="",
    tags=ParameterTags(
        before_key="<arg_key>", before_value="</arg_key><arg_value>", after_value="</arg_value>"
    ),
    instruction=r"<tool_call>[^<\n]+<arg_key>",
)
DEEPSEEK_V3 = ToolFormat(
    name="deepseek_v3",
    syntax="deepseek",
    opener=DEEPSEEK_CALLS,
    closer=DEEPSEEK_END_CALLS,
    begin=DEEPSEEK_CALLS,
    before_name=f"{DEEPSEEK_CALL}function{DEEPSEEK_SEPARATOR}",
    after_name="\n```json\n",
    after_arguments=f"\n```{DEEPSEEK_END_CALL}",
    end=DEEPSEEK_END_CALLS,
    instruction=f"{DEEPSEEK_CALL}function{DEEPSEEK_SEPARATOR}",
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    name="deepseek_v31",
    before_name=DEEPSEEK_CALL,
    after_name=DEEPSEEK_SEPARATOR,
    after_arguments=DEEPSEEK_END_CALL,
    separator="",
    instruction=f"{DEEPSEEK_CALL}[^<]+{DEEPSEEK_SEPARATOR}",
)
HARMONY = ToolFormat(
    name="harmony",
    syntax="harmony",
    opener="to=functions.",
    before_name="<|channel|>commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
    separator="<|end|><|start|>assistant",
)
# Where several match a template, the first is chosen. The XML parsers also read Hermes' JSON.
FORMATS = (
    HERMES,
    QWEN3_CODER,
    GLM45,
    GLM47,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    MISTRAL_LIST,
    MISTRAL_ARGS,
    MISTRAL_CALL_ID,
    HARMONY,
    LLAMA3_JSON,
)
