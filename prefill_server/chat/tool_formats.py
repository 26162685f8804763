"""How each family of models writes a tool call."""

import secrets
from dataclasses import dataclass, replace

THINK, END_THINK = "<think>", "</think>"
ARGS = "[ARGS]"


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # A call at the very start of the output needs no opener.
    listed: bool = False  # Calls come as one JSON list, or each as `name[ARGS]{...}`.
    prefers_names: bool = False  # The template uses `name[ARGS]{...}`, so a grammar forces that.

    def new_id(self) -> str:
        # Mistral's templates accept only ids of exactly nine letters and digits.
        return secrets.token_hex(5)[:9] if self.listed else f"call_{secrets.token_hex(12)}"


FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>"),
    "llama3_json": ToolFormat("<|python_tag|>", arguments_key="parameters", bare=True),
    "mistral": ToolFormat("[TOOL_CALLS]", listed=True),
}


def choose_tool_format(name: str, template: str) -> ToolFormat:
    if name == "auto":
        markers = {"<tool_call>": "hermes", "[TOOL_CALLS]": "mistral", "ipython": "llama3_json"}
        name = next((name for marker, name in markers.items() if marker in template), "hermes")
    return replace(FORMATS[name], prefers_names=name == "mistral" and ARGS in template)
