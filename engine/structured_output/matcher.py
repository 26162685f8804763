"""Compiles grammars with llguidance, and computes the token mask of each step."""

import contextlib
import json
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from engine.sampling.params import SamplingError

# The limits on a child process's CPU time and memory replace llguidance's limits on its lexer.
# It refills fuel only when it computes a mask, so a long replay would run out. And all the matchers
# of a grammar share one lexer, so a job that exhausted it would break the grammar for later jobs.
UNLIMITED = 1 << 60
LIMITS = LLParserLimits(
    initial_lexer_fuel=UNLIMITED,
    step_lexer_fuel=UNLIMITED,
    max_lexer_states=UNLIMITED,
    verbose_errors=False,
)


class LLGuidanceMatcher:
    """How far one output has advanced through a grammar. The output may only grow."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, consumed: int = 0) -> None:
        self._matcher, self._vocab_size, self._consumed = matcher, vocab_size, consumed

    def fork(self) -> "LLGuidanceMatcher":
        return LLGuidanceMatcher(self._matcher.deep_copy(), self._vocab_size, self._consumed)

    def replay(self, output: Sequence[int]) -> Iterator[None]:
        """Consumes the tokens that are new, and yields after each."""
        for token in output[self._consumed :]:
            self._matcher.consume_token(token)
            self._consumed += 1
            self._check()
            yield

    def allowed(self, output: Sequence[int]) -> NDArray[np.bool_]:
        """The tokens that may follow `output`."""
        for _ in self.replay(output):
            pass
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def forced(self, allowed: NDArray[np.bool_]) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        """Yields each token that the grammar forces next, with the mask after it."""
        ahead, tokens = None, list[int]()
        with contextlib.suppress(SamplingError):  # The real output raises it later.
            while np.count_nonzero(allowed) == 1 and not (ahead or self)._matcher.is_stopped():
                ahead = ahead or LLGuidanceMatcher(self._matcher.deep_copy(), self._vocab_size)
                tokens.append(int(allowed.argmax()))
                yield tokens[-1], (allowed := ahead.allowed(tokens))

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SamplingError(self._matcher.get_error())


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Raises `ValueError` if llguidance cannot use it."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_tokens: Collection[int]) -> None:
        if not (ends := sorted(token for token in eos_tokens if token < vocab_size)):
            raise ValueError("it has no end-of-sequence token")
        self._vocab_size = vocab_size
        self._tokenizer = LLTokenizer(_truncated(tokenizer_json, vocab_size), vocab_size, ends)

    def compile(self, grammar: str) -> LLGuidanceMatcher:
        compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        return LLGuidanceMatcher(compiled, self._vocab_size)


def _truncated(tokenizer_json: str, vocab_size: int) -> str:
    """Removes the tokens that the model has no logit for, such as Gemma 3 1B's image token.

    Cutting them off the mask would not do: for fixed text, llguidance allows only the token that
    the tokenizer would choose.
    """
    tokenizer = json.loads(tokenizer_json)
    model, added = tokenizer["model"], tokenizer["added_tokens"]
    if len(model["vocab"]) <= vocab_size and all(it["id"] < vocab_size for it in added):
        return tokenizer_json
    tokenizer["added_tokens"] = [it for it in added if it["id"] < vocab_size]
    if isinstance(model["vocab"], list):  # Unigram
        del model["vocab"][vocab_size:]
    else:
        kept = model["vocab"] = {text: n for text, n in model["vocab"].items() if n < vocab_size}
        model["merges"] = [
            (left, right)
            for left, right in model.get("merges", ())
            if left in kept and right in kept and left + right in kept
        ]
    return json.dumps(tokenizer)
