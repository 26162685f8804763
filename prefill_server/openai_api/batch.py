"""The prompts of one HTTP request. They share one `GenerateRequest`, copied when each one runs."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from common.errors import RequestFailure
from kvrelay.fields import input_fields
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.input import validation
from prefill_server.input.prompt import PromptProcessor
from prefill_server.input.request_builder import RequestBuilder
from prefill_server.openai_api import schemas, to_proto
from prefill_server.output.state import MAX_HELD_LOGPROB_BYTES
from prefill_server.request_ids import MAX_ID_CHARACTERS

MAX_RUNNING_CHOICES = 512  # over the prompts of one batch
BYTES_PER_HELD_LOGPROB = 64


@dataclass(frozen=True)
class Batch:
    shared: pb.GenerateRequest
    adapters: Sequence[str]  # one for each prompt
    token_ids: Sequence[Sequence[int]] = ()  # empty if `shared` has the only prompt
    max_concurrency: int = 1

    @property
    def size(self) -> int:
        return len(self.adapters)

    def request(self, index: int) -> pb.GenerateRequest:
        request = self.shared
        if self.token_ids:
            request = pb.GenerateRequest()
            request.CopyFrom(self.shared)
            request.token_ids.ids.extend(self.token_ids[index])
        if self.size > 1:
            request.request_id = f"{request.request_id}-{index}"
        request.adapter = self.adapters[index]
        return request


def completion_batch(
    body: schemas.CompletionBody, *, request_id: str, adapters: list[str], builder: RequestBuilder
) -> Batch:
    """A batch is checked and tokenized up front, so that a bad prompt fails before any streams."""
    (first, *others), inputs = body.prompt, builder.inputs
    shared = to_proto.completion_request(
        body, request_id[: MAX_ID_CHARACTERS - 5] if others else request_id
    )
    validation.check_request(shared, builder.max_choices)
    repeats_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
    if isinstance(first, str) and body.add_special_tokens and not (others or repeats_prompt):
        shared.prompt = first
        return Batch(shared, adapters)
    token_ids, total = [], 0
    for index, prompt in enumerate(body.prompt):
        try:
            token_ids.append(array("i", _tokenize(prompt, body, inputs)))
        except RequestFailure as failure:
            raise RequestFailure(failure.reason, f"prompt[{index}]: {failure}") from None
        validation.check_batch_tokens(total := total + len(token_ids[-1]))
    max_concurrency = _max_concurrency(
        shared, longest_prompt=max(map(len, token_ids)), context=inputs.limit.tokens
    )
    return Batch(shared, adapters, token_ids=token_ids, max_concurrency=max_concurrency)


def _tokenize(
    prompt: str | list[int], body: schemas.CompletionBody, inputs: PromptProcessor
) -> list[int]:
    max_tokens = max(0, body.max_tokens or 0)
    truncation = inputs.truncation(
        body.truncate_prompt_tokens, room=inputs.room_for(pb.Sampling(max_tokens=body.max_tokens))
    )
    if isinstance(prompt, list):
        prompt = truncation.apply(prompt) if truncation else prompt
        if len(prompt) > inputs.limit.tokens:
            raise inputs.limit.too_long(f"the prompt has {len(prompt)} tokens")
    message = pb.EmbedInput(**input_fields(prompt))
    tokens = inputs.prompt(
        message, special=body.add_special_tokens, truncation=truncation
    ).token_ids
    if len(tokens) + max_tokens > inputs.limit.tokens:
        raise inputs.limit.too_long(f"it has {len(tokens)} tokens and max_tokens is {max_tokens}")
    return tokens


def _max_concurrency(shared: pb.GenerateRequest, *, longest_prompt: int, context: int) -> int:
    """How many prompts may run at once, holding no more logprobs than one request may hold."""
    sampling, logprobs = shared.sampling, 0
    choices = max(sampling.n, sampling.beam_width)
    if sampling.HasField("prompt_logprobs"):
        logprobs += longest_prompt * (1 + sampling.prompt_logprobs.top)
    if sampling.HasField("logprobs") and (shared.whole or sampling.beam_width):
        max_tokens = sampling.max_tokens if sampling.HasField("max_tokens") else context
        logprobs += choices * max_tokens * (1 + sampling.logprobs)
    by_memory = MAX_HELD_LOGPROB_BYTES // max(1, logprobs * BYTES_PER_HELD_LOGPROB)
    return min(by_memory, MAX_RUNNING_CHOICES // choices)
