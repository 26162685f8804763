"""`truncation: "auto"`: drops a conversation's oldest turns until its answer has room."""

from bisect import bisect_left
from itertools import takewhile

from common.errors import RequestFailure
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.errors_pb2 import ERROR_REASON_TOO_LONG
from prefill_server.input.request_builder import RequestBuilder
from serving.adapters import LoadedAdapter


def drop_oldest_turns(
    request: pb.GenerateRequest, builder: RequestBuilder, adapter: LoadedAdapter | None
) -> None:
    """Keeps the tools, the leading system messages, and all from the last user message on."""
    roles = [message.role for message in request.chat.messages]
    first = len(list(takewhile(lambda role: role in ("system", "developer"), roles)))
    starts = [first, *(at for at, role in enumerate(roles) if at > first and role == "user")]
    max_tokens = builder.inputs.limit.tokens - builder.inputs.room_for(request.sampling)

    def fits(start: int) -> bool:
        trial = pb.GenerateRequest(chat=request.chat, sampling=request.sampling)
        del trial.chat.messages[first:start]
        try:
            return len(builder.prompt(trial, adapter=adapter).engine_token_ids()) <= max_tokens
        except RequestFailure as failure:
            if failure.reason != ERROR_REASON_TOO_LONG:
                raise
            return False

    if not fits(first):
        start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
        del request.chat.messages[first:start]
