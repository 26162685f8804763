"""Checks a `GenerateRequest`, fills in its defaults, and builds the server's `Request` from it."""

import contextlib
import math
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from common.errors import RequestFailure, invalid_field
from engine.messages import PromptReadout
from engine.sampling.params import LogprobsParams, SamplingParams
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_grammar import answer_header, parser_config_and_grammar
from prefill_server.chat.tool_parser import ParserConfig
from prefill_server.input.grammars import GrammarLoader, grammar_kind
from prefill_server.input.limits import RequestLimits
from prefill_server.input.prompt import Prompt, PromptProcessor, SessionHistory, preprocessing_cost
from prefill_server.input.validation import check_request
from prefill_server.output.beam_search import BeamSearch
from prefill_server.output.detokenizer import Detokenizer, KnownTexts
from prefill_server.output.state import (
    MAX_HELD_LOGPROB_BYTES,
    ChoiceState,
    OutputState,
    TextDecoder,
)
from prefill_server.output.stops import AnswerStops
from prefill_server.request import Request
from prefill_server.timeline import Timeline
from serving import proto_convert
from serving.adapters import LoadedAdapter

MAX_CHOICES = 128
MAX_LOGPROB_BYTES_PER_STEP = 1 << 20  # unless one choice alone takes more


@dataclass(frozen=True, kw_only=True)
class RequestBuilder:
    inputs: PromptProcessor
    grammars: GrammarLoader
    defaults: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    processors: Collection[str]
    limits: RequestLimits
    has_lm_head: bool = True
    # By the special tokens that are kept: True for all.
    _known_texts: dict[object, KnownTexts] = field(default_factory=dict)

    @property
    def max_choices(self) -> int:
        return min(MAX_CHOICES, self.limits.scheduler.max_num_seqs)

    def prompt(
        self,
        message: pb.GenerateRequest,
        *,
        history: SessionHistory | None = None,
        adapter: LoadedAdapter | None,
    ) -> Prompt:
        """The prompt that the request runs with. Slow: call it off the event loop."""
        inputs = self.inputs
        header = answer_header(message, inputs.chat_template.tool_format)
        header_ids = inputs.tokenizer.encode(header, add_special_tokens=False) if header else []
        truncation = inputs.truncation(
            message.truncate_prompt_tokens,
            room=inputs.room_for(message.sampling) + len(header_ids),
            adapter=adapter,
        )
        prompt = inputs.prompt(message, history, adapter, truncation=truncation)
        return replace(prompt, token_ids=prompt.token_ids + header_ids) if header_ids else prompt

    async def build(
        self,
        message: pb.GenerateRequest,
        *,
        request_id: str,
        timeline: Timeline,
        history: SessionHistory | None,
        adapter: LoadedAdapter | None,
        held: contextlib.AsyncExitStack,
    ) -> Request:
        """The request's compiled grammar, if it has one, is freed when `held` closes."""
        if not self.has_lm_head:
            raise RequestFailure(
                errors.ERROR_REASON_UNSUPPORTED_FIELD,
                "this model has no LM head, so it gives embeddings but cannot generate or score",
            )

        def read() -> tuple[Prompt, Request, str]:
            check_request(message, self.max_choices)
            self._check_names(message.sampling)
            tokenizer, tool_format = self.inputs.tokenizer, self.inputs.chat_template.tool_format
            prompt = self.prompt(message, history=history, adapter=adapter)
            parser_config, chat_grammar = parser_config_and_grammar(
                message, prompt.token_ids, tokenizer, tool_format
            )
            request = self._request(
                message,
                prompt,
                request_id=request_id,
                timeline=timeline,
                parser_config=parser_config,
                constrained=bool(chat_grammar or grammar_kind(message.sampling)),
            )
            return prompt, request, chat_grammar

        size = math.inf if message.resume or history else preprocessing_cost(message)
        prompt, request, chat_grammar = await self.inputs.offload_if_large(size, read)
        if grammar := await self.grammars.load(message, chat_grammar):
            held.callback(self.grammars.discard, grammar)
            request.grammar_id = grammar.id
            request.sampling = replace(request.sampling, grammar=grammar.text)
        if prompt.prompt_images:
            timeline.enter("encode")
        request.input_embeddings = await self.inputs.embeddings(prompt)
        return request

    def _request(
        self,
        message: pb.GenerateRequest,
        prompt: Prompt,
        *,
        request_id: str,
        timeline: Timeline,
        parser_config: ParserConfig | None,
        constrained: bool,
    ) -> Request:
        asked, tokens = message.sampling, prompt.engine_token_ids()
        cache_extras = prompt.cache_extras(message.cache_salt)
        max_tokens = self.limits.max_tokens(len(tokens), message, cache_extras.adapter)
        sampling = self._sampling(asked, max_tokens=max_tokens, constrained=constrained)
        if sampling.logprobs_params:
            self._check_logprobs_size(sampling, max(1, asked.n, asked.beam_width), message.whole)
        new_text = self._text_factory(message, tokens, parser_config)
        choices = [ChoiceState(index, sampling, new_text()) for index in range(asked.n or 1)]
        for received in message.resume:
            self._replay(received.token_ids, choices[received.index], sampling)
        search = None
        if asked.beam_width:
            penalty = asked.length_penalty if asked.HasField("length_penalty") else 1.0
            search = BeamSearch(asked.beam_width, penalty)
        output = OutputState(choices, search)
        if asked.HasField("prompt_logprobs") and not output.output_tokens:
            output.readout = self._readout(asked.prompt_logprobs, prompt)
        return Request(
            id=request_id,
            prompt=tokens,
            cache_extras=cache_extras,
            sampling=sampling,
            output=output,
            local_only=message.local_only,
            timeline=timeline,
            priority=message.priority,
            retention=proto_convert.parse_retention(
                message.cache_retention, len(tokens), prompt.virtual_tokens
            ),
            virtual_tokens=prompt.virtual_tokens,
            routing_key=message.routing_key,
            parser_config=parser_config,
        )

    def _check_names(self, asked: pb.Sampling) -> None:
        for name in ("stop_token_ids", "logprob_token_ids", "logit_bias", "allowed_token_ids"):
            self.inputs.check_ids(f"sampling.{name}", getattr(asked, name))
        self.inputs.check_ids("sampling.prompt_logprobs.token_ids", asked.prompt_logprobs.token_ids)
        for call in asked.processors:
            if call.name not in self.processors:
                known = ", ".join(self.processors) or "none"
                raise invalid_field(
                    f"sampling.processors: {call.name[:100]!r} is unknown. Loaded: {known}"
                )

    def _sampling(
        self, asked: pb.Sampling, *, max_tokens: int, constrained: bool
    ) -> SamplingParams:
        has: Any = asked.HasField
        values = {
            name: getattr(asked, name) if has(name) else default
            for name, default in self.defaults.items()
        }
        values["top_k"], logprobs_params = max(0, values["top_k"]), None
        if has("logprobs") or asked.logprob_token_ids or asked.raw_logits:
            logprobs_params = LogprobsParams(
                asked.logprobs, tuple(asked.logprob_token_ids), asked.raw_logits
            )
        if asked.beam_width:
            values |= {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
        ends = frozenset() if asked.ignore_eos and not constrained else self.eos_token_ids
        stop_token_ids, allowed = (
            ends | frozenset(asked.stop_token_ids),
            set(asked.allowed_token_ids),
        )
        if allowed and constrained:
            raise invalid_field(
                "sampling.allowed_token_ids cannot go with structured output or a required call"
            )
        if allowed and asked.min_tokens and allowed <= stop_token_ids:
            raise invalid_field(
                "sampling.allowed_token_ids has only stop tokens, which min_tokens bans"
            )
        return SamplingParams(
            **values,
            max_tokens=max_tokens,
            seed=asked.seed if has("seed") else secrets.randbits(63),
            stop_token_ids=stop_token_ids,
            min_tokens=asked.min_tokens,
            presence_penalty=asked.presence_penalty,
            frequency_penalty=asked.frequency_penalty,
            logit_bias=tuple(asked.logit_bias.items()),
            processors=tuple((call.name, call.argument) for call in asked.processors),
            logprobs_params=logprobs_params,
            beam_width=asked.beam_width,
            allowed_token_ids=tuple(sorted(allowed)),
            bad_words=self._bad_words(asked.bad_words),
        )

    def _bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        spellings = (space + word.lstrip() for word in words for space in ("", " "))
        encoded = {
            tuple(self.inputs.tokenizer.encode(text, add_special_tokens=False))
            for text in spellings
        }
        return tuple(sorted(it for it in encoded if it and max(it) < self.inputs.vocab_size))

    def _text_factory(
        self, message: pb.GenerateRequest, prompt: list[int], parser_config: ParserConfig | None
    ) -> Callable[[], TextDecoder | None]:
        """Makes each choice's decoder. The choices share one copy of the stop strings."""
        asked, tokenizer = message.sampling, self.inputs.tokenizer
        if message.omit_text and not (asked.stop or message.session_id):
            return lambda: None
        decode: Any = partial(tokenizer.decode, keep_special=asked.keep_special_tokens)
        if parser_config and not asked.keep_special_tokens:
            decode = tokenizer.decoder_keeping(parser_config.markers)
        known = None
        if tokenizer.is_context_free:
            markers = frozenset(parser_config.markers if parser_config else ())
            known = self._known_texts.setdefault(asked.keep_special_tokens or markers, {})
        stops = () if parser_config and parser_config.required else tuple(asked.stop)
        thinking = parser_config.thinking if parser_config else "no"
        channels = bool(parser_config and parser_config.channels)
        return lambda: TextDecoder(
            detokenizer=Detokenizer(decode, prompt, known),
            stops=AnswerStops(
                stops, keep_match=asked.keep_stop, thinking=thinking, channels=channels
            ),
            special_tokens=tokenizer.special,
            keep_stop_token=asked.keep_stop,
        )

    def _replay(
        self, received: Sequence[int], choice: ChoiceState, sampling: SamplingParams
    ) -> None:
        """Rebuilds a resumed choice's text state, so that new text continues what was sent."""

        def too_many(count: int, reason: str) -> RequestFailure:
            return invalid_field(
                f"resume has {len(received)} tokens, but the answer ends after {count} ({reason})"
            )

        if len(received) > sampling.max_tokens:
            raise too_many(sampling.max_tokens, "length")
        self.inputs.check_ids("resume", received)
        for count, token in enumerate(received):
            if choice.finish_reason:
                raise too_many(count, choice.finish_reason)
            choice.add(token)
        choice.sent = len(choice.output)

    def _readout(self, asked: pb.PromptScoring, prompt: Prompt) -> PromptReadout:
        if asked.offset > (prompt_tokens := len(prompt.token_ids)):
            raise invalid_field(
                f"sampling.prompt_logprobs.offset is past the prompt's {prompt_tokens} tokens"
            )
        first, logprobs_params = max(1, asked.offset), proto_convert.parse_logprobs_params(asked)
        self._check_held("the scored part of the prompt", prompt_tokens - first, logprobs_params)
        return PromptReadout(prompt.virtual_tokens + first - 1, logprobs_params)

    def _check_logprobs_size(
        self, sampling: SamplingParams, num_sequences: int, whole: bool
    ) -> None:
        assert sampling.logprobs_params
        size = sampling.logprobs_params.size_bytes(self.inputs.vocab_size)
        if num_sequences > (limit := max(1, MAX_LOGPROB_BYTES_PER_STEP // size)):
            raise invalid_field(
                f"sampling.n and beam_width must be at most {limit} with these logprobs"
            )
        if whole or sampling.beam_width:
            self._check_held(
                "sampling.max_tokens", num_sequences * sampling.max_tokens, sampling.logprobs_params
            )

    def _check_held(self, remedy: str, positions: int, logprobs_params: LogprobsParams) -> None:
        size = positions * logprobs_params.size_bytes(self.inputs.vocab_size)
        if size > MAX_HELD_LOGPROB_BYTES:
            raise invalid_field(
                f"the logprobs held for sending would take {size:,} bytes, and the limit is "
                f"{MAX_HELD_LOGPROB_BYTES:,}: ask for less at each position, or reduce {remedy}"
            )
