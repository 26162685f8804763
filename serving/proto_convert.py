"""The engine's plain data as protobuf messages, and back."""

from collections.abc import Iterable, Iterator

from engine.messages import Branched, Pick, Retention, Token
from engine.sampling.params import Sampling, Scores, Scoring
from kvrelay.v1 import decode_pb2 as decode
from kvrelay.v1 import inference_pb2 as pb

SAME_NAMES = (
    *("max_tokens", "temperature", "top_p", "top_k", "seed", "min_p", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "grammar", "beam_width"),
)


def sampling_message(sampling: Sampling) -> decode.ResolvedSampling:
    message = decode.ResolvedSampling(
        **{name: getattr(sampling, name) for name in SAME_NAMES},
        stop_token_ids=sampling.stop_token_ids,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=dict(sampling.logit_bias),
        processors=[pb.ProcessorCall(name=n, argument=text) for n, text in sampling.processors],
    )
    if scoring := sampling.scoring:
        wanted = pb.PromptScoring(
            top=scoring.top, token_ids=scoring.token_ids, raw_logits=scoring.logits
        )
        message.scoring.CopyFrom(wanted)
    return message


def parse_sampling(message: decode.ResolvedSampling) -> Sampling:
    has = message.HasField
    return Sampling(
        **{name: getattr(message, name) for name in SAME_NAMES},
        stop_token_ids=frozenset(message.stop_token_ids),
        repetition_penalty=message.repetition_penalty if has("repetition_penalty") else 1.0,
        logit_bias=tuple(message.logit_bias.items()),
        processors=tuple((call.name, call.argument) for call in message.processors),
        scoring=parse_scoring(message.scoring) if has("scoring") else None,
    )


def parse_scoring(message: pb.PromptScoring) -> Scoring:
    return Scoring(message.top, tuple(message.token_ids), message.raw_logits)


def retention_message(wish: Retention) -> pb.CacheRetention:
    duration_ms = round(1000 * wish.duration_s)
    return pb.CacheRetention(
        start=wish.start, end=wish.end, priority=wish.priority, duration_ms=duration_ms
    )


def parse_retention(
    wishes: Iterable[pb.CacheRetention], prompt_tokens: int, virtual: int = 0
) -> list[Retention]:
    """The wishes do not count the prompt's leading virtual tokens."""
    return [
        Retention(
            start=wish.start and wish.start + virtual,
            end=min(wish.end + virtual, prompt_tokens) if wish.HasField("end") else prompt_tokens,
            priority=wish.priority,
            duration_s=wish.duration_ms / 1000,
        )
        for wish in wishes
    ]


def write_scores(scores: Scores, message: pb.TokenLogprobs) -> None:
    message.token_id, message.logprob = scores.token_id, scores.logprob
    message.logits = scores.logits
    for field, options in ((message.top, scores.top), (message.named, scores.named)):
        for token, logprob in options:
            field.add(token_id=token, logprob=logprob)


def write_tokens(tag: int, event: Token | Branched, message: decode.FollowResponse) -> None:
    if isinstance(event, Branched):
        step = message.beam_steps.add(tag=tag)
        for it in event.picks:
            pick = step.picks.add(parent=it.parent, token_id=it.token_id, total=it.total)
            pick.ends = it.ends
            if it.scores:
                write_scores(it.scores, pick.logprobs)
    elif event.scores:
        write_scores(event.scores, message.scored.add(tag=tag).logprobs)
    else:
        message.tags.append(tag)
        message.token_ids.append(event.token_id)


def parse_tokens(message: decode.FollowResponse) -> Iterator[tuple[int, int | Scores | Branched]]:
    """Each with its tag, which tells its choice."""
    yield from zip(message.tags, message.token_ids, strict=True)
    for scored in message.scored:
        yield scored.tag, _parse_scores(scored.logprobs)
    for step in message.beam_steps:
        yield step.tag, Branched([_parse_pick(pick) for pick in step.picks])


def _parse_pick(pick: decode.BeamPick) -> Pick:
    scores = _parse_scores(pick.logprobs) if pick.HasField("logprobs") else None
    return Pick(pick.parent, pick.token_id, pick.total, pick.ends, scores)


def _parse_scores(message: pb.TokenLogprobs) -> Scores:
    top, named = ([(it.token_id, it.logprob) for it in of] for of in (message.top, message.named))
    return Scores(message.token_id, message.logprob, top, named, message.logits)
