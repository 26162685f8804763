"""The fields of a request as keyword arguments, for type checkers. The protos document them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from kvrelay.v1 import inference_pb2 as pb

__all__ = ["Input", "RequestFields", "SamplingFields"]

Fields = Mapping[str, Any]
Input = str | Sequence[int] | Sequence[Fields]  # text, token ids or chat messages
Pooling = Literal["mean", "last"]


class SamplingFields(TypedDict, total=False):
    max_tokens: int | None
    min_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    n: int | None
    beam_width: int
    length_penalty: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    allowed_token_ids: Sequence[int]
    bad_words: Sequence[str]
    processors: Sequence[pb.ProcessorCall | Fields]
    ignore_eos: bool | None
    stop: Sequence[str]
    stop_token_ids: Sequence[int]
    keep_stop: bool
    keep_special_tokens: bool
    json_schema: str | None
    regex: str | None
    grammar: str | None
    one_of: Sequence[str]
    logprobs: int | None
    logprob_token_ids: Sequence[int]
    raw_logits: bool
    prompt_logprobs: pb.PromptScoring | Fields


class RequestFields(TypedDict, total=False):
    prompt: str
    token_ids: pb.TokenIds | Fields
    chat: pb.Chat | Fields
    sampling: pb.Sampling | SamplingFields | Fields
    request_id: str
    session_id: str
    local_only: bool
    adapter: str
    cache_salt: str
    cache_retention: Sequence[pb.CacheRetention | Fields]
    routing_key: str
    priority: int
    timeout_ms: int
    arrival_unix_ms: float
    resume: Sequence[pb.ReceivedChoice | Fields]
    whole: bool
    omit_text: bool
    running_usage: bool
    truncate_prompt_tokens: int
    weights_version: str


def generate_request(*layers: Fields) -> pb.GenerateRequest:
    """Merges the layers, later ones overriding earlier ones. `sampling` merges field by field."""
    fields: dict[str, Any] = {}
    sampling: dict[str, Any] = {}
    for layer in layers:
        fields |= layer
        overrides = fields.pop("sampling", None) or {}
        if isinstance(overrides, pb.Sampling):
            overrides = {field.name: value for field, value in overrides.ListFields()}
        sampling |= overrides
    return pb.GenerateRequest(**fields, sampling=pb.Sampling(**sampling))


def input_fields(given: Input) -> dict[str, Any]:
    if isinstance(given, str):
        return {"prompt": given}
    if len(given) and isinstance(given[0], Mapping):
        return {"chat": {"messages": given}}
    return {"token_ids": {"ids": given}}


def embed_request(
    inputs: Sequence[Input], pooling: Pooling, normalize: bool, cache_salt: str, adapter: str = ""
) -> pb.EmbedRequest:
    if isinstance(inputs, str):
        raise TypeError("embed takes a list of inputs; for one text, pass [text]")
    return pb.EmbedRequest(
        inputs=[input_fields(item) for item in inputs],
        pooling=f"POOLING_{pooling.upper()}",
        normalize=normalize,
        cache_salt=cache_salt,
        adapter=adapter,
    )
