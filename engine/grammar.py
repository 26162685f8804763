"""Structured output, by llguidance."""

import asyncio
import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import llguidance
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from engine.sampling import SamplingError

Kind = Literal["json_schema", "regex", "grammar", "one_of"]

COMPILING_THREADS = 2
LIMITS = LLParserLimits(verbose_errors=False)


def translate(kind: Kind, given: str | list[str]) -> str:
    """To llguidance's own format."""
    try:
        if isinstance(given, list):
            options = (json.dumps(text, ensure_ascii=False) for text in given)
            return LLMatcher.grammar_from_lark(f"start: {' | '.join(options)}")
        if kind == "json_schema":
            # With free white space, a model may write nothing else. A schema can ask for it back.
            return LLMatcher.grammar_from_json_schema(
                given, {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
        return llguidance.grammar_from("regex" if kind == "regex" else "grammar", given)
    except ValueError as error:
        raise SamplingError(str(error)) from None


class Matcher:
    """A `Guide`. It catches up with the output when asked, so it can take over at any token."""

    def __init__(self, matcher: LLMatcher, vocabulary: int, consumed: int = 0) -> None:
        self._matcher, self._vocabulary, self._consumed = matcher, vocabulary, consumed

    def fork(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocabulary, self._consumed)

    def allowed(self, output: list[int]) -> NDArray[np.bool_]:
        self._matcher.consume_tokens(output[self._consumed :])
        self._consumed = len(output)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise SamplingError(f"the grammar cannot go on: {self._matcher.get_error()}")
        return np.unpackbits(mask, count=self._vocabulary, bitorder="little").view(np.bool_)


class Grammars:
    """Compiles grammars for one vocabulary. It may take seconds, so it has threads of its own."""

    def __init__(self, tokenizer_json: str, vocabulary: int, eos_tokens: Collection[int]) -> None:
        self.why_unsupported = ""
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(COMPILING_THREADS, thread_name_prefix="grammar")
        try:
            if not eos_tokens:
                raise ValueError("it has no end-of-sequence token")
            self._tokenizer = LLTokenizer(tokenizer_json, vocabulary, sorted(eos_tokens))
        except ValueError as error:
            self.why_unsupported = f"this model cannot follow a grammar: {error}"

    async def compile(self, grammar: str) -> Matcher:
        return await asyncio.wrap_future(self._threads.submit(self._compile, grammar))

    def _compile(self, grammar: str) -> Matcher:
        if self.why_unsupported:
            raise SamplingError(self.why_unsupported)
        compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        if compiled.is_error():
            raise SamplingError(compiled.get_error())
        matcher = Matcher(compiled, self._vocabulary)
        matcher.allowed([])  # The first mask is the dearest.
        return matcher
