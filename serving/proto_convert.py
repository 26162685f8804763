"""Converts between the engine's dataclasses and protobuf messages."""

from collections.abc import Iterable, Iterator

from engine.messages import BeamCandidate, BeamStep, Retention, Token
from engine.sampling.params import Logprobs, LogprobsParams, SamplingParams
from kvrelay.v1 import decode_pb2 as decode
from kvrelay.v1 import inference_pb2 as pb

# Fields that have the same name in `SamplingParams` and in `ResolvedSampling`.
COPIED_FIELDS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "frequency_penalty",
    "grammar",
    "beam_width",
)


def sampling_message(sampling: SamplingParams) -> decode.ResolvedSampling:
    message = decode.ResolvedSampling(
        **{name: getattr(sampling, name) for name in COPIED_FIELDS},
        stop_token_ids=sampling.stop_token_ids,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=dict(sampling.logit_bias),
        allowed_token_ids=sampling.allowed_token_ids,
        bad_words=[pb.TokenIds(ids=word) for word in sampling.bad_words],
        processors=[pb.ProcessorCall(name=n, argument=text) for n, text in sampling.processors],
    )
    if logprobs_params := sampling.logprobs_params:
        scoring = pb.PromptScoring(
            top=logprobs_params.top,
            token_ids=logprobs_params.token_ids,
            raw_logits=logprobs_params.logits,
        )
        message.scoring.CopyFrom(scoring)
    return message


def parse_sampling(message: decode.ResolvedSampling) -> SamplingParams:
    has = message.HasField
    return SamplingParams(
        **{name: getattr(message, name) for name in COPIED_FIELDS},
        stop_token_ids=frozenset(message.stop_token_ids),
        repetition_penalty=message.repetition_penalty if has("repetition_penalty") else 1.0,
        logit_bias=tuple(message.logit_bias.items()),
        allowed_token_ids=tuple(message.allowed_token_ids),
        bad_words=tuple(tuple(word.ids) for word in message.bad_words if word.ids),
        processors=tuple((call.name, call.argument) for call in message.processors),
        logprobs_params=parse_logprobs_params(message.scoring) if has("scoring") else None,
    )


def parse_logprobs_params(message: pb.PromptScoring) -> LogprobsParams:
    return LogprobsParams(
        top=message.top, token_ids=tuple(message.token_ids), logits=message.raw_logits
    )


def retention_message(retention: Retention) -> pb.CacheRetention:
    duration_ms = round(1000 * retention.duration_s)
    return pb.CacheRetention(
        start=retention.start,
        end=retention.end,
        priority=retention.priority,
        duration_ms=duration_ms,
    )


def parse_retention(
    ranges: Iterable[pb.CacheRetention], prompt_tokens: int, num_virtual_tokens: int = 0
) -> list[Retention]:
    """Shifts the ranges past the leading virtual tokens, which the client cannot see."""
    return [
        Retention(
            start=retention.start and retention.start + num_virtual_tokens,
            end=min(retention.end + num_virtual_tokens, prompt_tokens)
            if retention.HasField("end")
            else prompt_tokens,
            priority=retention.priority,
            duration_s=retention.duration_ms / 1000,
        )
        for retention in ranges
    ]


def write_logprobs(logprobs: Logprobs, message: pb.TokenLogprobs) -> None:
    message.token_id, message.logprob = logprobs.token_id, logprobs.logprob
    message.logits = logprobs.logits
    for field, entries in ((message.top, logprobs.top), (message.named, logprobs.named)):
        for token, logprob in entries:
            field.add(token_id=token, logprob=logprob)


def write_tokens(tag: int, event: Token | BeamStep, message: decode.FollowResponse) -> None:
    if isinstance(event, BeamStep):
        step = message.beam_steps.add(tag=tag)
        for candidate in event.candidates:
            pick = step.picks.add(
                parent=candidate.parent,
                token_id=candidate.token_id,
                total=candidate.total,
                ends=candidate.ends,
            )
            if candidate.logprobs:
                write_logprobs(candidate.logprobs, pick.logprobs)
    elif event.logprobs:
        write_logprobs(event.logprobs, message.scored.add(tag=tag).logprobs)
    else:
        message.tags.append(tag)
        message.token_ids.append(event.token_id)


def parse_tokens(message: decode.FollowResponse) -> Iterator[tuple[int, int | Logprobs | BeamStep]]:
    """Yields each token or beam step after its tag, which identifies the choice."""
    yield from zip(message.tags, message.token_ids, strict=True)
    for scored in message.scored:
        yield scored.tag, _parse_logprobs(scored.logprobs)
    for step in message.beam_steps:
        yield step.tag, BeamStep([_parse_candidate(pick) for pick in step.picks])


def _parse_candidate(pick: decode.BeamPick) -> BeamCandidate:
    return BeamCandidate(
        parent=pick.parent,
        token_id=pick.token_id,
        total=pick.total,
        ends=pick.ends,
        logprobs=_parse_logprobs(pick.logprobs) if pick.HasField("logprobs") else None,
    )


def _parse_logprobs(message: pb.TokenLogprobs) -> Logprobs:
    return Logprobs(
        token_id=message.token_id,
        logprob=message.logprob,
        top=[(it.token_id, it.logprob) for it in message.top],
        named=[(it.token_id, it.logprob) for it in message.named],
        logits=message.logits,
    )
