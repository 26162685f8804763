"""Pydantic models of the bodies of `/v1/messages`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from prefill_server.input import validation as limits
from prefill_server.openai_api.schemas import (
    FAIL_FAST,
    Body,
    Int,
    RequestModel,
    Schema,
    SingleAnswerBody,
    Strings,
    as_parts,
    at_most,
    few_parts,
    one_of,
)

# The fields that a block of each type needs.
NEEDED = {
    "text": ("text",),
    "image": ("source",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
}


class ImageSource(RequestModel):
    type: Annotated[str, one_of("base64", "url")]
    data: str = ""
    url: str = ""


class Part(RequestModel):
    type: Annotated[str, one_of("text", "image")]
    text: str = ""
    source: ImageSource | None = None

    @model_validator(mode="after")
    def _check_typed_fields(self) -> Self:
        return self.needing(*NEEDED[self.type], what=f"a block of type {self.type}")


Parts = Annotated[list[Part], FAIL_FAST, BeforeValidator(as_parts), at_most(limits.MAX_PARTS)]


class ContentBlock(Part):
    type: Annotated[str, one_of(*NEEDED)]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Schema = {}
    tool_use_id: str = ""
    content: Parts = []
    is_error: bool = False


class Message(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], FAIL_FAST, BeforeValidator(as_parts)]


class Tool(RequestModel):
    type: Annotated[str, one_of("custom", hint="the server runs no hosted tool")] = "custom"
    name: str
    description: str = ""
    input_schema: Schema = {}


class ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        return self.needing("name", what="the type tool") if self.type == "tool" else self


class Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(RequestModel):
    definition: Schema = Field(alias="schema")
    type: Literal["json_schema"] = "json_schema"


class OutputConfig(RequestModel):
    format: OutputFormat | None = None
    effort: str = ""


class CountTokensBody(Body):
    unsupported: ClassVar[tuple[str, ...]] = ("container", "mcp_servers")
    messages: Annotated[
        list[Message],
        FAIL_FAST,
        Field(min_length=1),
        few_parts("content"),
        at_most(limits.MAX_MESSAGES),
    ]
    system: Parts = []
    tools: Annotated[list[Tool], FAIL_FAST, at_most(limits.MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Schema = {}


class MessagesBody(SingleAnswerBody, CountTokensBody):
    unsupported = (*SingleAnswerBody.unsupported, *CountTokensBody.unsupported)
    max_tokens: Int
    stop_sequences: Annotated[Strings, at_most(limits.MAX_STOP_STRINGS)] = []
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
