"""`Embed`: each input is a local request that reads its prompt's states and generates nothing."""

import asyncio
import math
import uuid

import numpy as np

from common.errors import RequestFailure
from engine.messages import Reading
from engine.sampling import Sampling
from kvrelay.v1 import inference_pb2 as pb
from prefill_server import checks, life
from prefill_server.answer import Answer, Choice
from prefill_server.fan_out import fan_out
from prefill_server.inputs import Inputs
from prefill_server.registry import MOST_ID_CHARACTERS, Registry
from prefill_server.request import Request, Timeline
from prefill_server.router import Router

MOST_INPUTS = 2048
NOTHING = Sampling(max_tokens=0)


async def embed(
    message: pb.EmbedRequest, inputs: Inputs, registry: Registry, router: Router, traceparent: str
) -> pb.EmbedResponse:
    checks.enforce(
        [
            checks.within("the number of inputs", len(message.inputs), 1, MOST_INPUTS),
            checks.short("request_id", message.request_id, MOST_ID_CHARACTERS),
            checks.short("cache_salt", message.cache_salt, checks.MOST_SALT_CHARACTERS),
            ("pooling", message.pooling not in pb.Pooling.values(), "mean or last"),
        ]
    )
    response = pb.EmbedResponse(embeddings=[pb.Embedding()] * len(message.inputs))
    async with registry.hold(
        message.request_id or uuid.uuid4().hex, math.inf, traceparent
    ) as entry:
        prompts = await inputs.without_stalling(
            message.ByteSize(), lambda: [_prompt(inputs, *it) for it in enumerate(message.inputs)]
        )
        entry.timeline.enter("prefill")

        async def embed_one(index: int) -> None:
            request = _request(entry.id, prompts[index], message)
            await life.live(request, router, lambda: asyncio.sleep(0))
            vector = request.answer.state_total / request.answer.states
            if message.normalize or not message.HasField("normalize"):
                vector /= max(float(np.linalg.norm(vector)), 1e-12)
            response.embeddings[index].values.extend(vector.tolist())
            response.usage.prompt_tokens += len(request.prompt)
            response.usage.cached_tokens += request.cached_tokens or 0

        await fan_out(embed_one, len(prompts))
    return response


def _prompt(inputs: Inputs, index: int, given: pb.EmbedInput) -> list[int]:
    try:
        if len(prompt := inputs.prompt(given)) > inputs.limit.tokens:
            raise inputs.limit.refusal(f"it has {len(prompt)} tokens")
    except RequestFailure as failure:
        raise RequestFailure(failure.reason, f"inputs[{index}]: {failure}") from None
    return prompt


def _request(name: str, prompt: list[int], message: pb.EmbedRequest) -> Request:
    first = len(prompt) - 1 if message.pooling == pb.POOLING_LAST else 0
    answer = Answer([Choice(0, NOTHING)], reading=Reading(first, scoring=None))
    timeline = Timeline(name, asyncio.get_running_loop().time)
    return Request(name, prompt, message.cache_salt, NOTHING, answer, True, timeline)
