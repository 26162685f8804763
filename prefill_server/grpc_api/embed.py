"""`Embed`: each input is a local request that pools its hidden states and generates nothing."""

import asyncio
import contextlib
import math
import uuid

import numpy as np

from common.errors import RequestFailure
from engine.messages import PromptReadout
from engine.sampling.params import SamplingParams
from kvrelay.v1 import inference_pb2 as pb
from prefill_server import lifecycle
from prefill_server.fan_out import fan_out
from prefill_server.generation import GenerateHandler
from prefill_server.input import validation
from prefill_server.input.prompt import Prompt, PromptProcessor, Truncation, preprocessing_cost
from prefill_server.output.responses import write_usage
from prefill_server.output.state import ChoiceState, OutputState
from prefill_server.request import Request
from prefill_server.request_ids import MAX_ID_CHARACTERS
from prefill_server.timeline import Timeline
from serving.adapters import LoadedAdapter

NO_TOKENS = SamplingParams(max_tokens=0)


async def embed(
    message: pb.EmbedRequest, generation: GenerateHandler, traceparent: str
) -> pb.EmbedResponse:
    validation.enforce(
        [
            validation.in_range(
                "the number of inputs", len(message.inputs), 1, validation.MAX_BATCH_PROMPTS
            ),
            validation.max_length("request_id", message.request_id, MAX_ID_CHARACTERS),
            validation.max_length("cache_salt", message.cache_salt, validation.MAX_SALT_CHARACTERS),
            ("pooling", message.pooling not in pb.Pooling.values(), "mean or last"),
        ]
    )
    response = pb.EmbedResponse(embeddings=[pb.Embedding()] * len(message.inputs))
    inputs, request_id = generation.request_builder.inputs, message.request_id or uuid.uuid4().hex
    async with (
        generation.request_table.hold(
            request_id, timeout_s=math.inf, traceparent=traceparent
        ) as entry,
        generation.gate.hold() as weights,
        contextlib.AsyncExitStack() as held,
    ):
        response.weights_version = await weights.acquire(entry.timeline)
        adapter = await held.enter_async_context(generation.adapters.using(message.adapter))
        prompts = await inputs.offload_if_large(
            preprocessing_cost(*message.inputs),
            lambda: _prompts(inputs, adapter, message),
        )
        entry.timeline.enter("prefill")

        async def embed_one(index: int) -> None:
            request = _request(entry.id, prompts[index], message)
            request.input_embeddings = await inputs.embeddings(prompts[index])
            await lifecycle.run_request(request, generation.router, emit=lambda: asyncio.sleep(0))
            vector = request.output.hidden_state_sum / request.output.num_hidden_states
            if message.normalize or not message.HasField("normalize"):
                vector /= max(float(np.linalg.norm(vector)), 1e-12)
            response.embeddings[index].values.extend(vector.tolist())
            write_usage(request, usage := pb.Usage())
            response.usage.prompt_tokens += usage.prompt_tokens
            response.usage.cached_tokens += usage.cached_tokens

        await fan_out(embed_one, len(prompts))
    return response


def _prompts(
    inputs: PromptProcessor, adapter: LoadedAdapter | None, message: pb.EmbedRequest
) -> list[Prompt]:
    prompts, tokens = [], 0
    truncation = inputs.truncation(
        message.truncate_prompt_tokens, room=0, adapter=adapter, keep_start=True
    )
    for index, value in enumerate(message.inputs):
        prompts.append(
            prompt := _prompt(inputs, adapter, index=index, value=value, truncation=truncation)
        )
        validation.check_batch_tokens(tokens := tokens + len(prompt.token_ids))
    return prompts


def _prompt(
    inputs: PromptProcessor,
    adapter: LoadedAdapter | None,
    *,
    index: int,
    value: pb.EmbedInput,
    truncation: Truncation | None,
) -> Prompt:
    try:
        prompt = inputs.prompt(value, adapter=adapter, truncation=truncation)
        if (length := len(prompt.engine_token_ids())) > inputs.limit.tokens:
            raise inputs.limit.too_long(f"it has {length} tokens")
    except RequestFailure as failure:
        raise RequestFailure(failure.reason, f"inputs[{index}]: {failure}") from None
    return prompt


def _request(name: str, prompt: Prompt, message: pb.EmbedRequest) -> Request:
    tokens, virtual = prompt.engine_token_ids(), prompt.virtual_tokens
    first = len(tokens) - 1 if message.pooling == pb.POOLING_LAST else virtual
    output = OutputState(
        [ChoiceState(0, NO_TOKENS)], readout=PromptReadout(first, logprobs_params=None)
    )
    timeline = Timeline(name, asyncio.get_running_loop().time)
    return Request(
        id=name,
        prompt=tokens,
        cache_extras=prompt.cache_extras(message.cache_salt),
        sampling=NO_TOKENS,
        output=output,
        local_only=True,
        timeline=timeline,
        virtual_tokens=virtual,
    )
