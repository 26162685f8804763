"""Checks ALLOCATE and GENERATE for whatever could crash the engine, and other requests with it."""

import itertools
import math

from common.errors import RequestFailure, invalid_field
from common.settings import MAX_RANKS
from decode_server.state import NodeState
from engine.config import ModelInfo
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2 as errors


def check_allocate(node: NodeState, request: pb.Allocate) -> None:
    if node.draining:
        raise RequestFailure(errors.ERROR_REASON_DRAINING, "it is draining")
    node.check_weights(request.fingerprint)
    if request.transport not in node.receivers:
        raise invalid_field(f"allocate.transport must be one of {', '.join(node.receivers)}")
    indices = {choice.index for choice in request.choices}
    if request.ranks > MAX_RANKS or len(request.images) > len(request.prompt):
        raise invalid_field("allocate has too many ranks or images")
    links = len(node.head_routes(request))
    if not (request.prompt and indices) or len(request.epochs) != links:
        raise invalid_field(f"allocate needs a prompt, a choice and {links} epochs")
    if len(indices) < len(request.choices):
        raise invalid_field("allocate.choices has an index twice")
    if request.prefill_on_node and request.images:
        raise invalid_field("allocate.prefill_on_node cannot be set for a prompt with images")
    if not 0 <= request.target_itl_s < math.inf:
        raise invalid_field("allocate.target_itl_s must be finite, and not negative")
    _check_sampling(node.model, request)
    _check_size(node.model, request)


def check_generate(node: NodeState, allocate: pb.Allocate, generate: pb.Generate) -> None:
    outputs = {choice.index: list(choice.token_ids) for choice in generate.choices}
    if not allocate.prefill_on_node:
        _check_first_tokens(node.model, allocate, list(outputs.values()))
    elif generate.choices != allocate.choices:
        raise invalid_field("generate.choices must be those of allocate, with prefill_on_node")
    if generate.feed_id not in node.feeds or len(generate.tags) != len(outputs):
        raise invalid_field("generate needs an open feed, and a tag for each choice")


def _check_first_tokens(model: ModelInfo, allocate: pb.Allocate, outputs: list[list[int]]) -> None:
    earlier, sampling = [list(it.token_ids) for it in allocate.choices], allocate.sampling
    if not 0 < len(outputs) <= max(len(earlier), sampling.beam_width) or not all(
        0 < len(output) < sampling.max_tokens and output[:-1] in earlier for output in outputs
    ):
        raise invalid_field("generate.choices must add one token, and stay under max_tokens")
    if not all(0 <= output[-1] < model.vocab_size for output in outputs):
        raise invalid_field("generate.choices has a token outside the vocabulary")


def _check_sampling(model: ModelInfo, request: pb.Allocate) -> None:
    sampling = request.sampling
    probabilities_in_range = 0 < sampling.top_p <= 1 and 0 <= sampling.min_p <= 1
    if not (0 <= sampling.temperature < math.inf and probabilities_in_range):
        raise invalid_field("allocate.sampling has a temperature, top_p or min_p out of range")
    if any(len(choice.token_ids) >= sampling.max_tokens for choice in request.choices):
        raise invalid_field("allocate.choices has already reached max_tokens")
    for call in sampling.processors:
        if call.name not in model.logits_processors:
            raise invalid_field(f"it has no logits processor {call.name!r}")
    named = (
        sampling.logit_bias,
        sampling.scoring.token_ids,
        sampling.stop_token_ids,
        sampling.allowed_token_ids,
        *(word.ids for word in sampling.bad_words),
    )
    ids = list(itertools.chain(request.prompt, *named, *(c.token_ids for c in request.choices)))
    if min(ids) < 0 or max(ids) >= model.vocab_size:
        raise invalid_field("allocate has a token outside the vocabulary")


def _check_size(model: ModelInfo, request: pb.Allocate) -> None:
    config, prompt_tokens = model.scheduler, len(request.prompt)
    num_sequences = max(len(request.choices), request.sampling.beam_width)
    if num_sequences > config.max_num_seqs:
        message = f"it takes {config.max_num_seqs} choices, not {num_sequences}"
        raise RequestFailure(errors.ERROR_REASON_TOO_LONG, message)
    in_pool = config.max_tokens_per_choice(prompt_tokens=prompt_tokens, choices=num_sequences)
    limit = min(in_pool, model.max_request_tokens)
    if (length := prompt_tokens + request.sampling.max_tokens) > limit:
        message = f"it takes requests of {limit} tokens, not {length}"
        raise RequestFailure(errors.ERROR_REASON_TOO_LONG, message)
