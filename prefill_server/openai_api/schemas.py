"""Pydantic models of the request bodies. Value limits are in `input/validation.py`, as for gRPC."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

from common.server.http_errors import HttpError
from prefill_server.input import validation as limits
from prefill_server.openai_api.json_body import MAX_VALUES_AT_ONCE, parse_object

MAX_QUOTED_CHARACTERS = 100  # of a caller's input that an error message repeats
UNION_MEMBERS = ("str", "Tool", "AllowedToolsChoice", "ToolChoice")  # left out of an error's path


def at_most(limit: int) -> BeforeValidator:
    """Counts a list or a map before its items are validated. `max_length` would count after."""

    def check(value: Any) -> Any:
        if isinstance(value, (list, dict)) and len(value) > limit:
            raise ValueError(f"it has {len(value):,} items, and the limit is {limit:,}")
        return value

    return BeforeValidator(check)


def _in_slices(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Pydantic holds the GIL for a whole list, which is over 100 ms for a million items."""
    if not isinstance(value, list) or len(value) <= MAX_VALUES_AT_ONCE:
        return validate(value)
    for start in range(0, len(value), MAX_VALUES_AT_ONCE):
        try:
            validate(value[start : start + MAX_VALUES_AT_ONCE])
        except ValidationError as errors:
            error: Any = errors.errors()[0]
            error["loc"] = (start + error["loc"][0],)
            raise ValidationError.from_exception_data(errors.title, [error]) from None
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_batch(value: Any) -> Any:
    single = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if single else _as_list(value)


def as_parts(value: Any) -> Any:
    if not isinstance(value := _as_list(value), list):
        return value
    return [{"type": "text", "text": it} if isinstance(it, str) else it for it in value]


def few_parts(*names: str) -> BeforeValidator:
    """Counts the lists of these names in a list of messages, and in those lists' items."""

    def lists_in(items: Iterable[Any]) -> Iterator[list[Any]]:
        values = (it.get(name) for it in items if isinstance(it, dict) for name in names)
        return (value for value in values if isinstance(value, list))

    def check(messages: Any) -> Any:
        parts = list(lists_in(messages if isinstance(messages, list) else ()))
        if (count := sum(map(len, parts))) <= limits.MAX_PARTS:
            count += sum(map(len, lists_in(chain.from_iterable(parts))))
        if count > limits.MAX_PARTS:
            raise ValueError(
                f"they have {count:,} content parts and tool calls, and the limit is "
                f"{limits.MAX_PARTS:,}"
            )
        return messages

    return BeforeValidator(check)


def one_of(*known: str, hint: str = "") -> AfterValidator:
    """As `Literal`, but its error names the value."""

    def check(value: str) -> str:
        if value not in known:
            why = hint or f"there are {', '.join(known)}"
            raise ValueError(f"{value[:MAX_QUOTED_CHARACTERS]!r} is not supported: {why}")
        return value

    return AfterValidator(check)


# Validators run from last to first. An error takes a kilobyte, so a list stops at its first one.
FAIL_FAST = Field(fail_fast=True)
Int = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Ids = Annotated[
    list[Annotated[StrictInt, Field(ge=-(2**31), lt=2**31)]], FAIL_FAST, WrapValidator(_in_slices)
]
Strings = Annotated[list[str], FAIL_FAST]
Choices = Annotated[Strings, at_most(limits.MAX_GRAMMAR_CHOICES)]
Prompts = Annotated[
    list[Annotated[str | Ids, at_most(limits.MAX_BATCH_TOKENS)]],
    FAIL_FAST,
    Field(min_length=1),
    at_most(limits.MAX_BATCH_PROMPTS),
    BeforeValidator(_as_batch),
]
Schema = dict[str, Any]


class RequestModel(BaseModel):
    """A null counts as absent. An unknown field is ignored, unless that would change the answer."""

    unsupported: ClassVar[tuple[str, ...]] = ()
    nullable: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in filter(data.get, cls.unsupported):
            raise HttpError(400, "unsupported_field", f"{name} is not supported", param=name)
        return {name: it for name, it in data.items() if it is not None or name in cls.nullable}

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        return cls.checked(parse_object(body))

    @classmethod
    def checked(cls, data: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            # A union gives one error per member. The one with the longest path is the most useful.
            all_errors = errors.errors(
                include_url=False, include_context=False, include_input=False
            )
            field_errors = [it for it in all_errors if it["loc"][:1] == all_errors[0]["loc"][:1]]
            deepest = max(field_errors, key=lambda it: len(it["loc"]))
            steps = [str(step)[:MAX_QUOTED_CHARACTERS] for step in deepest["loc"]]
            path = ".".join(it for it in steps if it not in UNION_MEMBERS and "[" not in it)
            reason = re.sub(r"^Value error, | or instance of \w+$", "", deepest["msg"])
            raise HttpError(400, "invalid_field", f"{path}: {reason}", param=path) from None

    def needing(self, *names: str, what: str) -> Self:
        for name in names:
            if name not in self.model_fields_set:
                raise ValueError(f"{what} needs the field {name}")
        return self


class Body(RequestModel):
    model: str = ""
    # SGLang's way to name an adapter: one name, or one for each prompt of a completion.
    lora_path: Annotated[
        list[str | None], FAIL_FAST, at_most(limits.MAX_BATCH_PROMPTS), BeforeValidator(_as_list)
    ] = []


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(RequestModel):
    definition: Schema = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(JsonSchema):
    """As in llama.cpp, a json_object may have a `schema` of its own."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @classmethod
    def of_schema(cls, schema: Schema) -> Self:
        return cls.checked({"type": "json_object", "schema": schema})


class StructuredOutputs(RequestModel):
    unsupported = ("structural_tag",)
    json_schema: Schema | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices = []
    grammar: str | None = None


class GenerationBody(Body):
    unsupported: ClassVar[tuple[str, ...]] = (
        "custom_logit_processor",
        "input_ids",
        "logits_processors",
        "prompt_embeds",
        "session_params",
        "stop_regex",
        "truncation_side",
    )
    max_tokens: Int | None = None
    temperature: float | None = None
    top_p: float | None = None
    n: Int = 1
    best_of: Int | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Strings, at_most(limits.MAX_STOP_STRINGS), BeforeValidator(_as_list)] = []
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[Int, float], at_most(limits.MAX_BIASES)] = {}
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str = ""
    return_timings: bool = False  # kvrelay's own
    # vLLM's extensions.
    allowed_token_ids: (
        Annotated[Ids, Field(min_length=1), at_most(limits.MAX_ALLOWED_TOKENS)] | None
    ) = None
    bad_words: Annotated[Strings, at_most(limits.MAX_BAD_WORDS)] = []
    truncate_prompt_tokens: Int = 0
    top_k: Int | None = None
    min_p: float | None = None
    min_tokens: Count = 0
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[Ids, at_most(limits.MAX_TOKEN_IDS)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    use_beam_search: bool = False
    length_penalty: float | None = None
    prompt_logprobs: Count | None = None
    priority: Int = 0
    cache_salt: str = ""
    weights_version: str = ""
    request_id: str = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices = []
    guided_grammar: str | None = None
    # SGLang's extensions. llama.cpp also has `json_schema`, and calls `ebnf` `grammar`.
    json_schema: Schema | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None
    no_stop_trim: bool = False


class SingleAnswerBody(GenerationBody):
    """For the APIs that have no place for more choices, or for logprobs."""

    unsupported = (
        *GenerationBody.unsupported,
        "top_logprobs",
        "use_beam_search",
    )
    n: Annotated[int, Field(ge=1, le=1)] = 1
    prompt_logprobs: None = None


class CompletionBody(GenerationBody):
    unsupported = (*GenerationBody.unsupported, "suffix")
    nullable = ("max_tokens",)  # An explicit null means as many tokens as fit.
    prompt: Prompts
    max_tokens: Int | None = 16
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True


class ImageUrl(RequestModel):
    url: str


class Part(RequestModel):
    type: Literal["text", "refusal", "image_url"]
    image_url: ImageUrl | str = ""
    text: str = ""
    refusal: str = ""

    @model_validator(mode="after")
    def _check_typed_field(self) -> Self:
        return self.needing(self.type, what=f"a part of type {self.type}")


class FunctionCall(RequestModel):
    name: str
    arguments: str | Schema = ""


class ToolCall(RequestModel):
    id: str = ""
    function: FunctionCall


class Message(RequestModel):
    unsupported = ("function_call", "audio")
    role: str
    content: Annotated[list[Part], FAIL_FAST, BeforeValidator(as_parts)] = []
    name: str = ""
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""

    @model_validator(mode="after")
    def _check_user_content(self) -> Self:
        if self.role == "user" and "content" not in self.model_fields_set:
            raise ValueError("a user's message needs content")
        return self


class Function(RequestModel):
    name: str
    description: str = ""
    parameters: Schema = {}


class Tool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


Tools = Annotated[list[Tool], FAIL_FAST, at_most(limits.MAX_TOOLS)]


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools


class AllowedToolsChoice(RequestModel):
    type: Literal["allowed_tools"] = "allowed_tools"
    allowed_tools: AllowedTools


Messages = Annotated[
    list[Message], FAIL_FAST, few_parts("content", "tool_calls"), at_most(limits.MAX_MESSAGES)
]


class Conversation(RequestModel):
    messages: Messages
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    chat_template_kwargs: Schema = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatBody(GenerationBody, Conversation):
    unsupported = (
        *GenerationBody.unsupported,
        "audio",
        "chat_template",
        "documents",
        "echo",
        "function_call",
        "functions",
        "web_search_options",
    )
    max_completion_tokens: Int | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    separate_reasoning: bool = True


class EmbeddingBody(Body):
    unsupported = ("truncation_side",)
    input: Prompts
    truncate_prompt_tokens: Int = 0
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Int | None = None
    pooling: Literal["mean", "last"] = "mean"
    normalize: bool = True
    cache_salt: str = ""


class TokenizeBody(Body, Conversation):
    unsupported = ("chat_template", "documents")
    prompt: str | None = None
    messages: Messages = []
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Annotated[Ids, at_most(limits.MAX_DETOKENIZED)]
