"""A request's output so far, and how much of it has been sent."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from engine.messages import BeamStep, PooledStates, Progress, PromptLogprobs, PromptReadout, Token
from engine.sampling.params import Logprobs, SamplingParams
from prefill_server.output.beam_search import BeamSearch
from prefill_server.output.detokenizer import Detokenizer
from prefill_server.output.stops import AnswerStops

MAX_HELD_LOGPROB_BYTES = 64 << 20
TOKENS_PER_YIELD = 256


@dataclass(frozen=True, slots=True)
class TextDecoder:
    """How one choice's tokens become text."""

    detokenizer: Detokenizer
    stops: AnswerStops
    special_tokens: Mapping[int, str]
    keep_stop_token: bool = False


class ChoiceState:
    def __init__(
        self, index: int, sampling: SamplingParams, text: TextDecoder | None = None
    ) -> None:
        self.index = index
        self.output: list[int] = []
        self.pieces: list[str] = []  # the text that each token released
        self.unsent_logprobs: deque[Logprobs] = deque()
        self.sent = 0  # output tokens that the client has been sent
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stop_string = ""  # that ended it
        self.beam_score: float | None = None
        self._sampling, self._text = sampling, text

    def add(self, token: int, logprobs: Logprobs | None = None) -> None:
        self.output.append(token)
        if logprobs:
            self.unsent_logprobs.append(logprobs)
        piece, stopped = "", token in self._sampling.stop_token_ids
        last = stopped or len(self.output) >= self._sampling.max_tokens
        if (text := self._text) and not (last or text.stops.has_any):  # the usual case
            return self.pieces.append(text.detokenizer.add(token))
        if text:
            if text.keep_stop_token or not stopped:
                piece = text.detokenizer.add(token)
            if len(self.output) > self._sampling.min_tokens:
                special = text.special_tokens.get(token, "")
                piece = text.stops.add(piece, hidden="" if special in piece else special)
            else:
                text.stops.skip(piece)
            if last and not text.stops.matched:
                piece += text.stops.flush()
            self.stop_string = text.stops.matched
            stopped |= bool(self.stop_string)
        if stopped or last:
            self.finish_reason = "stop" if stopped else "length"
        self.pieces.append(piece)


class OutputState:
    def __init__(
        self,
        choices: list[ChoiceState],
        search: BeamSearch | None = None,
        readout: PromptReadout | None = None,
    ) -> None:
        self.choices = choices
        self.unfinished = sum(not choice.finish_reason for choice in choices)
        self.readout = readout  # the prompt positions whose logprobs or states are still due
        self.unsent_prompt_logprobs: deque[Logprobs] = deque()
        self.hidden_state_sum: Any = 0.0  # the sum of the hidden states so far, for pooling
        self.num_hidden_states = 0  # how many that sum holds
        self._search = search

    @property
    def finished(self) -> bool:
        return not self.unfinished

    @property
    def has_output(self) -> bool:
        return self.length > 0

    @property
    def length(self) -> int:
        """Of the longest choice or running beam."""
        if self._search:
            return max((len(beam.tokens) for beam in self._search.running), default=0)
        return max(len(choice.output) for choice in self.choices)

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.output) for choice in self.choices)

    @property
    def beam_totals(self) -> Sequence[float]:
        return [beam.total for beam in self._search.running] if self._search else ()

    def unfinished_outputs(self) -> dict[int, list[int]]:
        """The tokens of each unfinished choice or beam, from which a new placement resumes."""
        if self._search:
            return {index: beam.tokens for index, beam in enumerate(self._search.running)}
        return {it.index: it.output.copy() for it in self.choices if not it.finish_reason}

    def apply(self, progress: Progress) -> int | None:
        """Applies an engine event. If its token finished a choice, returns that choice's index."""
        if isinstance(progress, Token):
            self.readout, choice = None, self.choices[progress.choice]
            if choice.finish_reason:
                return None  # The engine ran on past a stop string.
            choice.add(progress.token_id, progress.logprobs)
            if not choice.finish_reason:
                return None
            self.unfinished -= 1
            return choice.index
        if isinstance(progress, BeamStep):
            self._advance_beams(progress)
        elif isinstance(progress, PromptLogprobs):
            self.unsent_prompt_logprobs += progress.logprobs
            self._advance_readout(len(progress.logprobs))
        elif isinstance(progress, PooledStates):
            self.hidden_state_sum = self.hidden_state_sum + progress.total
            self.num_hidden_states += progress.rows
            self._advance_readout(progress.rows)
        else:
            self._finish("length")
        return None

    def _advance_readout(self, rows: int) -> None:
        assert self.readout
        self.readout = PromptReadout(self.readout.first + rows, self.readout.logprobs_params)

    def _advance_beams(self, step: BeamStep) -> None:
        search = self._search
        assert search
        self.readout = None
        search.advance(step.candidates)
        if search.finished:
            self.unfinished = 0

    def finalize_beams(self) -> Iterator[None]:
        """Turns a finished search's beams into choices. Yields often, as detokenizing is slow."""
        if search := self._search:
            for choice, beam in zip(self.choices, search.best, strict=False):
                choice.beam_score = search.score(beam)
                for position in range(len(choice.output), len(beam.tokens)):
                    choice.add(beam.tokens[position], beam.logprobs[position])
                    if position % TOKENS_PER_YIELD == 0:
                        yield
            self._finish("stop")

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self.unfinished = 0
        for choice in self.choices:
            choice.finish_reason = choice.finish_reason or reason
