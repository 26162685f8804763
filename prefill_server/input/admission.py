"""Checks a `GenerateRequest`, fills in its defaults, and makes the request's state of it."""

import json
import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from common.errors import RequestFailure, invalid_field
from engine.messages import PromptReadout
from engine.sampling.params import LogprobsParams, SamplingError, SamplingParams
from engine.structured_output.matcher import Grammars
from engine.structured_output.sandbox import Kind
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.output_parser import ParserConfig
from prefill_server.chat.tool_grammar import expect, schemas_in
from prefill_server.input.limits import RequestLimits
from prefill_server.input.prompt import History, Prompt, PromptProcessor, effort
from prefill_server.input.validation import (
    GRAMMAR_FIELDS,
    MAX_GRAMMAR_BYTES,
    check_request,
    enforce,
)
from prefill_server.output.beam_search import BeamSearch
from prefill_server.output.detokenizer import Detokenizer, StopStrings
from prefill_server.output.state import MAX_HELD_LOGPROB_BYTES, Choice, OutputState, Text
from prefill_server.request import Request, Timeline
from serving import proto_convert
from serving.adapters import LoadedAdapter

MAX_CHOICES = 128
MAX_SCORE_BYTES_A_STEP = 1 << 20  # unless one choice alone takes more


@dataclass(frozen=True)
class Admission:
    inputs: PromptProcessor
    grammars: Grammars
    defaults: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    processors: Collection[str]
    sizes: RequestLimits

    @property
    def max_choices(self) -> int:
        return min(MAX_CHOICES, self.sizes.scheduler.max_num_seqs)

    async def admit(
        self,
        message: pb.GenerateRequest,
        request_id: str,
        timeline: Timeline,
        history: History | None,
        adapter: LoadedAdapter | None,
    ) -> Request:
        def read() -> tuple[Prompt, Request, str]:
            check_request(message, self.max_choices)
            self._check_names(message.sampling)
            prompt = self.inputs.prompt(message, history, adapter)
            parser_config, lark = expect(
                message, prompt.own, self.inputs.tokenizer, self.inputs.tool_format
            )
            return (
                prompt,
                self._request(message, request_id, timeline, prompt, parser_config, bool(lark)),
                lark,
            )

        size = math.inf if message.resume or history else effort(message)
        prompt, request, lark = await self.inputs.offload_if_large(size, read)
        if lark:
            await self._add_chat_grammar(request, message, lark)
        elif kind := _grammar_kind(message.sampling):
            given = getattr(message.sampling, kind)
            await self._add_grammar(request, f"sampling.{kind}", kind, given)
        if prompt.prompt_images:
            timeline.enter("encode")
        request.input_embeddings = await self.inputs.embeddings(prompt)
        return request

    async def _add_chat_grammar(
        self, request: Request, message: pb.GenerateRequest, lark: str
    ) -> None:
        field = "chat.tools" if message.chat.tools else "sampling.json_schema"
        enforce([(field, len(lark) > MAX_GRAMMAR_BYTES, f"under {MAX_GRAMMAR_BYTES} bytes")])
        try:
            await self._add_grammar(request, field, "grammar", lark)
        except RequestFailure as failure:
            if failure.reason == errors.ERROR_REASON_INVALID_FIELD:
                # Alone, the schema at fault gets an error that names it.
                for name, schema in schemas_in(message):
                    await self._add_grammar(request, name, "json_schema", schema)
            raise

    async def _add_grammar(
        self, request: Request, field: str, kind: Kind, given: str | Sequence[str]
    ) -> None:
        if why_not := self.grammars.why_unsupported:
            raise RequestFailure(errors.ERROR_REASON_UNSUPPORTED_FIELD, f"{field}: {why_not}")
        try:
            text = given if isinstance(given, str) else json.dumps(list(given))
            grammar = await self.grammars.translate(kind, text)
            request.matcher = await self.grammars.compile(grammar)
        except SamplingError as error:
            raise invalid_field(f"{field}: {error}") from None
        request.sampling = replace(request.sampling, grammar=grammar)

    def _request(
        self,
        message: pb.GenerateRequest,
        request_id: str,
        timeline: Timeline,
        whole: Prompt,
        parser_config: ParserConfig | None,
        constrained: bool,
    ) -> Request:
        given, prompt, cache_extras = (
            message.sampling,
            whole.tokens(),
            whole.cache_extras(message.cache_salt),
        )
        max_tokens = self.sizes.max_tokens(len(prompt), message, cache_extras.adapter)
        sampling = self._sampling(given, max_tokens, constrained or bool(_grammar_kind(given)))
        choices = [
            Choice(index, sampling, self._text(message, prompt, parser_config))
            for index in range(given.n or 1)
        ]
        for received in message.resume:
            self._replay(received.token_ids, choices[received.index], sampling)
        search = None
        if given.beam_width:
            penalty = given.length_penalty if given.HasField("length_penalty") else 1.0
            search = BeamSearch(given.beam_width, penalty)
        output = OutputState(choices, search)
        if given.HasField("prompt_logprobs") and not output.output_tokens:
            output.readout = self._readout(given.prompt_logprobs, whole)
        if sampling.logprobs_params:
            self._check_scores(sampling, max(len(choices), given.beam_width), message.whole)
        return Request(
            *(request_id, prompt, cache_extras, sampling, output, message.local_only, timeline),
            priority=message.priority,
            retention=proto_convert.parse_retention(
                message.cache_retention, len(prompt), whole.virtual_tokens
            ),
            virtual_tokens=whole.virtual_tokens,
            routing_key=message.routing_key,
            parser_config=parser_config,
        )

    def _check_names(self, given: pb.Sampling) -> None:
        for name in ("stop_token_ids", "logprob_token_ids", "logit_bias"):
            self.inputs.check_ids(f"sampling.{name}", getattr(given, name))
        self.inputs.check_ids("sampling.prompt_logprobs.token_ids", given.prompt_logprobs.token_ids)
        for call in given.processors:
            if call.name not in self.processors:
                known = ", ".join(self.processors) or "none"
                raise invalid_field(
                    f"sampling.processors: {call.name[:100]!r} is unknown. Loaded: {known}"
                )

    def _sampling(self, given: pb.Sampling, max_tokens: int, constrained: bool) -> SamplingParams:
        has: Any = given.HasField
        values = {
            name: getattr(given, name) if has(name) else default
            for name, default in self.defaults.items()
        }
        values["top_k"], logprobs_params = max(0, values["top_k"]), None
        if has("logprobs") or given.logprob_token_ids or given.raw_logits:
            logprobs_params = LogprobsParams(
                given.logprobs, tuple(given.logprob_token_ids), given.raw_logits
            )
        if given.beam_width:
            values |= {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
        ends = frozenset() if given.ignore_eos and not constrained else self.eos_token_ids
        return SamplingParams(
            **values,
            max_tokens=max_tokens,
            seed=given.seed if has("seed") else secrets.randbits(63),
            stop_token_ids=ends | frozenset(given.stop_token_ids),
            min_tokens=given.min_tokens,
            presence_penalty=given.presence_penalty,
            frequency_penalty=given.frequency_penalty,
            logit_bias=tuple(given.logit_bias.items()),
            processors=tuple((call.name, call.argument) for call in given.processors),
            logprobs_params=logprobs_params,
            beam_width=given.beam_width,
        )

    def _text(
        self, message: pb.GenerateRequest, prompt: list[int], parser_config: ParserConfig | None
    ) -> Text | None:
        given = message.sampling
        if message.omit_text and not (given.stop or message.session_id):
            return None
        decode: Any = partial(self.inputs.tokenizer.decode, keep_special=given.keep_special_tokens)
        if parser_config and not given.keep_special_tokens:
            decode = self.inputs.tokenizer.decoder_showing(parser_config.markers)
        stops = StopStrings(
            () if parser_config and parser_config.required else tuple(given.stop), given.keep_stop
        )
        return Text(Detokenizer(decode, prompt), stops, given.keep_stop)

    def _replay(self, received: Sequence[int], choice: Choice, sampling: SamplingParams) -> None:
        """The text that has been sent depends only on the tokens, so the rest joins on to it."""
        self.inputs.check_ids("resume", received)
        for count, token in enumerate(received):
            if choice.finish_reason or not sampling.max_tokens:
                raise invalid_field(
                    f"resume has {len(received)} tokens, but the answer ends after {count} "
                    f"({choice.finish_reason or 'length'})"
                )
            choice.add(token)
        choice.sent = len(choice.output)

    def _readout(self, asked: pb.PromptScoring, prompt: Prompt) -> PromptReadout:
        if asked.offset > (prompt_tokens := len(prompt.own)):
            raise invalid_field(
                f"sampling.prompt_logprobs.offset is past the prompt's {prompt_tokens} tokens"
            )
        first, logprobs_params = max(1, asked.offset), proto_convert.parse_logprobs_params(asked)
        self._check_held("the scored part of the prompt", prompt_tokens - first, logprobs_params)
        return PromptReadout(prompt.virtual_tokens + first - 1, logprobs_params)

    def _check_scores(self, sampling: SamplingParams, num_sequences: int, whole: bool) -> None:
        assert sampling.logprobs_params
        size = sampling.logprobs_params.size_bytes(self.inputs.vocab_size)
        if num_sequences > (most := max(1, MAX_SCORE_BYTES_A_STEP // size)):
            raise invalid_field(
                f"sampling.n and beam_width must be at most {most} with these scores"
            )
        if whole or sampling.beam_width:
            self._check_held(
                "sampling.max_tokens", num_sequences * sampling.max_tokens, sampling.logprobs_params
            )

    def _check_held(self, remedy: str, positions: int, logprobs_params: LogprobsParams) -> None:
        if (
            size := positions * logprobs_params.size_bytes(self.inputs.vocab_size)
        ) > MAX_HELD_LOGPROB_BYTES:
            raise invalid_field(
                f"the scores that would be held for sending take {size:,} bytes, and the limit is "
                f"{MAX_HELD_LOGPROB_BYTES:,}: ask for less at each position, or reduce {remedy}"
            )


def _grammar_kind(given: pb.Sampling) -> Kind | None:
    return "one_of" if given.one_of else next(filter(given.HasField, GRAMMAR_FIELDS), None)
