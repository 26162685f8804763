"""A finished answer, assembled from its streamed messages."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvrelay.v1 import inference_pb2 as pb

__all__ = ["Choice", "Completion"]


@dataclass
class Choice:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[pb.TokenLogprobs] = field(default_factory=list)
    finish_reason: str = ""  # "stop", "length" or "tool_calls"
    beam_score: float | None = None
    reasoning: str = ""
    tool_calls: list[pb.ToolCall] = field(default_factory=list)
    stop_string: str = ""  # that ended it, if one did


@dataclass
class Completion:
    choices: list[Choice]
    prompt_logprobs: list[pb.TokenLogprobs]
    request_id: str
    seed: int
    usage: pb.Usage
    route: pb.Route
    stages: list[pb.Stage]
    weights_version: str = ""

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        """The first choice's token ids."""
        return self.choices[0].token_ids

    @classmethod
    def of(cls, stream: Iterable[pb.GenerateResponse]) -> "Completion":
        """Assembles a completion from all the messages of one stream."""
        messages = list(stream)
        choices = [Choice() for _ in range(1 + max(message.index for message in messages))]
        for message in messages:
            choice = choices[message.index]
            choice.text += message.text
            choice.token_ids += message.token_ids
            choice.logprobs += message.logprobs
            choice.reasoning += message.reasoning
            for part in message.tool_calls:
                calls = choice.tool_calls  # In a resumed stream, the first index may be above 0.
                if not calls or calls[-1].index != part.index:
                    calls.append(pb.ToolCall(index=part.index, id=part.id, name=part.name))
                calls[-1].arguments += part.arguments
            if message.finish_reason:
                name = pb.FinishReason.Name(message.finish_reason)
                choice.finish_reason = name.removeprefix("FINISH_REASON_").lower()
                choice.stop_string = message.stop_string
            if message.HasField("beam_score"):
                choice.beam_score = message.beam_score
        last = messages[-1]
        return cls(
            choices=choices,
            prompt_logprobs=[it for message in messages for it in message.prompt_logprobs],
            request_id=last.request_id,
            seed=messages[0].seed,
            usage=last.usage,
            route=last.route,
            stages=list(last.stages),
            weights_version=last.weights_version,
        )
