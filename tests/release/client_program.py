"""A user's program, written against the first release's client. It prints what it got, as JSON.

Usage: client_program.py ADDRESS CACHE_SALT
"""

import asyncio
import json
import sys

import kvrelay
from kvrelay.v1 import errors_pb2

PROMPT = "A prompt that is long enough to fill several blocks of the KV cache."
SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 12, "ignore_eos": True}
GREEDY = SAMPLED | {"temperature": 0}
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5}
REQUESTS = {
    "greedy": GREEDY,
    "sampled": SAMPLED | {"top_k": 50, "top_p": 0.9},
    "several choices": SAMPLED | {"n": 3},
    "penalties": SAMPLED | PENALTIES | {"logit_bias": {5: 3}},
    "logprobs": SAMPLED | {"logprobs": 2},
    "grammar": SAMPLED | {"regex": "[a-f]{4}-[0-9]{4}", "ignore_eos": False},
    "beam search": GREEDY | {"beam_width": 3, "n": 2},
}


def describe(answer):
    scores = [score for choice in answer.choices for score in choice.logprobs]
    return {
        "choices": [[it.token_ids, it.text, it.finish_reason] for it in answer.choices],
        "logprobs": [it.logprob for score in scores for it in (score, *score.top)],
        "decode_node": answer.route.decode_node,
        "transferred_bytes": answer.route.transferred_bytes,
    }


def provoke_error(client):
    try:
        client.complete(prompt=PROMPT, sampling={"max_tokens": 1_000_000})
    except kvrelay.Error as error:
        return [type(error).__name__, error.code().name, errors_pb2.ErrorReason.Name(error.reason)]


async def stream_with_asyncio(address, **fields):
    async with kvrelay.AsyncClient(address) as client:
        return [list(message.token_ids) async for message in client.generate(**fields)]


def main(address, cache_salt):
    answers = {}
    streamed = {"prompt": PROMPT, "sampling": GREEDY}
    with kvrelay.Client(address) as client:
        for name, sampling in REQUESTS.items():
            salt = f"{cache_salt} {name}"
            answer = client.complete(prompt=PROMPT, sampling=sampling, cache_salt=salt)
            answers[name] = describe(answer)
        messages = client.generate(**streamed, cache_salt=f"{cache_salt} blocking")
        streams = {"blocking": [list(message.token_ids) for message in messages]}
        error = provoke_error(client)
    stream = stream_with_asyncio(address, **streamed, cache_salt=f"{cache_salt} asyncio")
    streams["asyncio"] = asyncio.run(stream)
    print(json.dumps({"answers": answers, "streams": streams, "error": error}))


if __name__ == "__main__":
    main(*sys.argv[1:])
