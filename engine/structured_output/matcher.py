"""Compiles grammars with llguidance, and computes the token mask of each step."""

import functools
from collections.abc import Collection
from concurrent.futures import Executor, ThreadPoolExecutor, wait

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from engine.sampling.params import SamplingError
from engine.structured_output.sandbox import CACHED_GRAMMARS, LIMITS

MASK_THREADS = 32  # One is enough, but a mask that times out keeps its thread busy.
# The timeout is a count of short waits, so that a pause of the process is not blamed on a grammar.
MASK_WAITS, MASK_WAIT_S = 10, 0.1


class LLGuidanceMatcher:
    """A `GrammarMatcher` that replays the output when asked, so it can take over at any token."""

    def __init__(self, matcher: LLMatcher, size: int, threads: Executor, consumed: int = 0) -> None:
        self._matcher, self._size, self._threads, self._consumed = matcher, size, threads, consumed

    def fork(self) -> "LLGuidanceMatcher":
        return LLGuidanceMatcher(
            self._matcher.deep_copy(), self._size, self._threads, self._consumed
        )

    def allowed(self, output: list[int]) -> NDArray[np.bool_]:
        """Computes the mask under a timeout, since llguidance's own limits miss some cases."""
        new, self._consumed = output[self._consumed :], len(output)
        mask = self._threads.submit(self._mask_after, new)
        if not any(wait([mask], MASK_WAIT_S).done for _ in range(MASK_WAITS)):
            raise SamplingError(f"the grammar took over {MASK_WAITS * MASK_WAIT_S:g} s for a token")
        bits = np.frombuffer(mask.result(), np.uint8)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def _mask_after(self, tokens: list[int]) -> bytes:
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise SamplingError(f"the grammar cannot go on: {self._matcher.get_error()}")
        return mask


class GrammarCompiler:
    """Compiles grammars for one vocabulary. `compile` can take seconds, and caches its result."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self.why_unsupported = ""
        self._vocabulary = vocab_size
        self._mask_threads = ThreadPoolExecutor(MASK_THREADS, thread_name_prefix="mask")
        self.compile = functools.lru_cache(CACHED_GRAMMARS)(self._compile)
        try:
            if not eos_tokens:
                raise ValueError("it has no end-of-sequence token")
            self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, sorted(eos_tokens))
        except ValueError as error:
            self.why_unsupported = f"this model cannot follow a grammar: {error}"

    def _compile(self, grammar: str) -> LLGuidanceMatcher:
        if self.why_unsupported:
            raise SamplingError(self.why_unsupported)
        compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        compiled.compute_bitmask()  # The first mask is the slowest, so compute it here.
        if compiled.is_error():
            raise SamplingError(compiled.get_error())
        return LLGuidanceMatcher(compiled, self._vocabulary, self._mask_threads)
