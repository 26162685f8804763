"""Turns a request's schema, regex, grammar or tools into a grammar that the engine has compiled."""

import json
from dataclasses import dataclass

from common.errors import RequestFailure, invalid_field
from engine.client import CallRejected, EngineClient
from engine.sampling.params import SamplingError
from engine.structured_output.sandbox import GrammarSandbox
from engine.structured_output.worker import Kind
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_grammar import grammar_schemas
from prefill_server.input.validation import GRAMMAR_FIELDS, MAX_GRAMMAR_BYTES, enforce


@dataclass(frozen=True)
class CompiledGrammar:
    text: str  # in llguidance's own format, for a decode node to compile
    id: int  # in this server's engine, until it is discarded


@dataclass(frozen=True, kw_only=True)
class GrammarLoader:
    engine: EngineClient
    sandbox: GrammarSandbox

    async def load(self, message: pb.GenerateRequest, chat_grammar: str) -> CompiledGrammar | None:
        """`chat_grammar`, which covers tool calls and reasoning, replaces the request's own."""
        if chat_grammar:
            return await self._load_chat_grammar(message, chat_grammar)
        if not (kind := grammar_kind(message.sampling)):
            return None
        value = getattr(message.sampling, kind)
        text = value if isinstance(value, str) else json.dumps(list(value))
        return await self._compile(kind, text, field=f"sampling.{kind}")

    def discard(self, grammar: CompiledGrammar) -> None:
        self.engine.discard(grammar.id)

    async def _load_chat_grammar(self, message: pb.GenerateRequest, lark: str) -> CompiledGrammar:
        field = "chat.tools" if message.chat.tools else "sampling.json_schema"
        enforce([(field, len(lark) > MAX_GRAMMAR_BYTES, f"under {MAX_GRAMMAR_BYTES} bytes")])
        try:
            return await self._compile("grammar", lark, field=field)
        except RequestFailure as failure:
            if failure.reason == errors.ERROR_REASON_INVALID_FIELD:
                # Compile each schema alone, so that the error names the one at fault.
                for name, schema in grammar_schemas(message):
                    self.discard(await self._compile("json_schema", schema, field=name))
            raise

    async def _compile(self, kind: Kind, text: str, *, field: str) -> CompiledGrammar:
        if why := self.sandbox.why_unsupported:
            raise RequestFailure(errors.ERROR_REASON_UNSUPPORTED_FIELD, f"{field}: {why}")
        try:
            grammar = await self.sandbox.translate(kind, text)
            return CompiledGrammar(grammar, await self.engine.compile_grammar(grammar))
        except (SamplingError, CallRejected) as error:
            raise invalid_field(f"{field}: {error}") from None


def grammar_kind(sampling: pb.Sampling) -> Kind | None:
    return "one_of" if sampling.one_of else next(filter(sampling.HasField, GRAMMAR_FIELDS), None)
