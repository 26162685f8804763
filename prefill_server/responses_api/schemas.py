"""Pydantic models of the body of `/v1/responses`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from prefill_server.input import validation as limits
from prefill_server.openai_api.schemas import (
    FAIL_FAST,
    Int,
    JsonSchema,
    RequestModel,
    Schema,
    SingleAnswerBody,
    Strings,
    as_parts,
    at_most,
    few_parts,
    one_of,
)

HOSTED = "the server runs no hosted tool"
TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
# The fields that an item of each type needs.
NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
}


class Part(RequestModel):
    unsupported = ("file_id",)
    type: Annotated[str, one_of(*TEXT_TYPES, "refusal", "input_image")]
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    @model_validator(mode="after")
    def _check_typed_field(self) -> Self:
        name = {"refusal": "refusal", "input_image": "image_url"}.get(self.type, "text")
        return self.needing(name, what=f"a part of type {self.type}")


Parts = Annotated[list[Part], FAIL_FAST, BeforeValidator(as_parts)]


class Item(RequestModel):
    unsupported = ("tool_calls",)  # In this API a call is an item.
    type: Annotated[str, one_of(*NEEDED)] = "message"
    role: Literal["user", "assistant", "system", "developer"] = "assistant"
    content: Parts = []
    summary: Parts = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Parts = []

    @model_validator(mode="after")
    def _check_typed_fields(self) -> Self:
        return self.needing(*NEEDED[self.type], what=f"an item of type {self.type}")


class NamedTool(RequestModel):
    type: Annotated[str, one_of("function", hint=HOSTED)] = "function"
    name: str


class Tool(NamedTool):
    description: str = ""
    parameters: Schema = {}
    strict: bool = False


class ToolChoice(RequestModel):
    type: Annotated[str, one_of("function", "allowed_tools", hint=HOSTED)]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], FAIL_FAST, at_most(limits.MAX_TOOLS)] = []

    @model_validator(mode="after")
    def _check_typed_field(self) -> Self:
        name = "name" if self.type == "function" else "tools"
        return self.needing(name, what=f"the type {self.type}")


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    strict: bool = False

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and "definition" not in self.model_fields_set:
            raise ValueError("the type json_schema needs the field schema")
        return self


class Text(RequestModel):
    format: TextFormat = TextFormat()


class Reasoning(RequestModel):
    effort: str | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(SingleAnswerBody):
    unsupported = (
        *SingleAnswerBody.unsupported,
        "background",
        "context_management",
        "conversation",
        "prompt",
    )
    input: Annotated[
        list[Item],
        FAIL_FAST,
        few_parts("content", "summary", "output"),
        at_most(limits.MAX_MESSAGES),
        BeforeValidator(_as_items),
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Int | None = None
    tools: Annotated[list[Tool], FAIL_FAST, at_most(limits.MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Annotated[Strings, at_most(64)] = []
    metadata: Annotated[dict[str, Annotated[str, Field(max_length=512)]], at_most(16)] = {}
    chat_template_kwargs: Schema = {}
