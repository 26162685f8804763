"""Writes a request's new output to its client, as `GenerateResponse` messages."""

import asyncio
import functools
import sys
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from engine.sampling.params import LogprobsParams
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_parser import OutputParser
from prefill_server.output.state import ChoiceState
from prefill_server.request import Request
from serving import proto_convert

FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}
# Applies to prompt logprobs and to output logprobs separately. gRPC clients accept 4 MiB a message.
MAX_LOGPROB_BYTES_PER_MESSAGE = 1_750_000

Write = Callable[[pb.GenerateResponse], Awaitable[None]]
# Takes a choice's index, and the reasoning and the content of each of some tokens.
WriteTexts = Callable[[int, list[tuple[str, str]]], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Sink:
    """Where a request's messages go."""

    write: Write
    one_token_per_message: bool = False
    # If set, it takes the place of messages that would have nothing but text in them.
    write_texts: WriteTexts | None = None
    flush: Callable[[], Awaitable[None]] | None = None  # if `write` may return before it is done


class ResponseWriter:
    def __init__(
        self, request: Request, asked: pb.GenerateRequest, *, sink: Sink, vocab_size: int
    ) -> None:
        self._request, self._write, self._write_texts = request, sink.write, sink.write_texts
        self._flush = sink.flush
        self._whole, self._omit_text = asked.whole, asked.omit_text
        self._running_usage = asked.running_usage
        self._started = False
        self._open = list(request.output.choices)  # choices with no finish reason sent yet
        readout = request.output.readout
        self._max_prompt_logprobs = _logprobs_per_message(
            readout.logprobs_params if readout else None, vocab_size
        )
        self._max_tokens = (
            1
            if sink.one_token_per_message
            else _logprobs_per_message(request.sampling.logprobs_params, vocab_size)
        )
        has_calls = request.parser_config and request.parser_config.tool_format
        has_more = asked.whole or asked.omit_text or asked.running_usage or has_calls
        can_join = bool(sink.write_texts) or not sink.one_token_per_message
        self._has_only_text = can_join and not (has_more or request.sampling.logprobs_params)
        self._streams_text = False  # Every open choice has begun, and the next messages are text.
        self._parsers: dict[int, OutputParser] = {}
        if request.parser_config and not asked.omit_text:
            for choice in self._open:  # For a resumed choice, replay the text already sent.
                parser = self._parsers[choice.index] = OutputParser(request.parser_config)
                received = pb.GenerateResponse(text="".join(choice.pieces[: choice.sent]))
                parser.split(received, last=bool(choice.finish_reason))

    async def emit(self) -> None:
        request = self._request
        if self._streams_text and request.output.unfinished == len(self._open):
            for choice in self._open:
                if choice.sent < len(choice.output):
                    request.unread_s = 0
                    await self._write_text(choice)
        elif request.output.finished or not self._whole:
            for response in self._responses():
                request.unread_s = 0
                await (self._write(response) if self._started else self._write_first(response))
            is_under_way = self._has_only_text and self._started
            self._streams_text = is_under_way and all(choice.sent for choice in self._open)
            if self._flush and not self._open:
                await self._flush()
        request.unread_s = None

    def _write_text(self, choice: ChoiceState) -> Awaitable[None]:
        """A fast path of `_responses`, for most of a stream's messages."""
        start, choice.sent, index = choice.sent, len(choice.output), choice.index
        pieces, parser = choice.pieces[start:], self._parsers.get(index)
        if self._write_texts:
            texts = list(map(parser.split_text, pieces)) if parser else [("", it) for it in pieces]
            return self._write_texts(index, texts)
        text = "".join(pieces)
        reasoning, text = parser.split_text(text) if parser else ("", text)
        build = (
            _cached_text_message
            if len(pieces) == 1 and len(reasoning + text) < 32
            else _text_message
        )
        return self._write(build(index, reasoning, text, *choice.output[start:]))

    async def _write_first(self, response: pb.GenerateResponse) -> None:
        """Shields the first write: it carries the headers, without which no status can follow."""
        self._started = True
        response.request_id, response.seed = self._request.id, self._request.sampling.seed
        response.weights_version = self._request.weights_version
        first = asyncio.ensure_future(self._write(response))
        first.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.shield(first)
        except asyncio.CancelledError:
            await asyncio.wait([first], timeout=1)
            raise

    def _responses(self) -> Iterator[pb.GenerateResponse]:
        while len(self._request.output.unsent_prompt_logprobs) > self._max_prompt_logprobs:
            yield self._new_response(self._open[0])
        for choice in self._open.copy():
            while choice.sent < len(choice.output) or choice.finish_reason:
                response = self._new_response(choice)
                self._add_tokens(response, choice)
                finish_reason = choice.finish_reason if choice.sent == len(choice.output) else None
                if parser := self._parsers.get(choice.index):
                    parser.split(response, last=bool(finish_reason))
                if finish_reason:
                    called = finish_reason == "stop" and parser and parser.num_calls
                    reason = (
                        pb.FINISH_REASON_TOOL_CALLS if called else FINISH_REASONS[finish_reason]
                    )
                    yield self._finish(response, choice=choice, reason=reason)
                    break
                yield response

    def _new_response(self, choice: ChoiceState) -> pb.GenerateResponse:
        response = pb.GenerateResponse(index=choice.index)
        if logprobs := self._request.output.unsent_prompt_logprobs:
            for _ in range(min(len(logprobs), self._max_prompt_logprobs)):
                proto_convert.write_logprobs(logprobs.popleft(), response.prompt_logprobs.add())
        if self._running_usage:
            write_usage(self._request, response.usage)
        return response

    def _add_tokens(self, response: pb.GenerateResponse, choice: ChoiceState) -> None:
        new = slice(choice.sent, min(len(choice.output), choice.sent + self._max_tokens))
        choice.sent = new.stop
        response.token_ids.extend(choice.output[new])
        if not self._omit_text:
            response.text = "".join(choice.pieces[new])
        for _ in response.token_ids if choice.unsent_logprobs else ():
            proto_convert.write_logprobs(choice.unsent_logprobs.popleft(), response.logprobs.add())
        if self._running_usage:
            response.usage.completion_tokens = sum(it.sent for it in self._request.output.choices)

    def _finish(
        self, response: pb.GenerateResponse, choice: ChoiceState, reason: pb.FinishReason
    ) -> pb.GenerateResponse:
        request, route = self._request, self._request.route
        response.finish_reason, response.stop_string = reason, choice.stop_string
        if choice.beam_score is not None:
            response.beam_score = choice.beam_score
        self._open.remove(choice)
        if not self._open:
            response.request_id, response.weights_version = request.id, request.weights_version
            write_usage(request, response.usage)
            fields: dict[str, Any] = vars(route) | {
                "reason": f"ROUTE_REASON_{route.reason.upper()}",
                "placement": f"ROUTE_PLACEMENT_{route.placement.upper()}",
            }
            response.route.CopyFrom(pb.Route(disaggregated=bool(route.decode_node), **fields))
            upstream_ms = 1e3 * (request.upstream_s or 0)
            if request.ttft_s is not None:
                response.ttft_ms = 1e3 * request.ttft_s
            if request.upstream_s is not None:
                response.stages.add(name="upstream", duration_ms=upstream_ms)
            for stage in request.timeline.stages:
                start_ms, duration_ms = upstream_ms + 1e3 * stage.start_s, 1e3 * stage.duration_s
                response.stages.add(name=stage.name, start_ms=start_ms, duration_ms=duration_ms)
        return response


def _text_message(index: int, reasoning: str, text: str, *token_ids: int) -> pb.GenerateResponse:
    return pb.GenerateResponse(index=index, token_ids=token_ids, text=text, reasoning=reasoning)


# A few thousand tokens make up most text. Streams share their messages, which no sink may change.
_cached_text_message = functools.lru_cache(maxsize=8192)(_text_message)


def write_usage(request: Request, usage: pb.Usage) -> None:
    usage.prompt_tokens = len(request.prompt) - request.virtual_tokens
    usage.cached_tokens = max(0, (request.cached_tokens or 0) - request.virtual_tokens)
    usage.completion_tokens = request.output.output_tokens


def _logprobs_per_message(logprobs_params: LogprobsParams | None, vocab_size: int) -> int:
    if not logprobs_params:
        return sys.maxsize
    return max(1, MAX_LOGPROB_BYTES_PER_MESSAGE // logprobs_params.size_bytes(vocab_size))
