"""Keeps a job out of the steps until its token masks are ready, so that it delays no other job."""

from collections.abc import Collection
from concurrent.futures import Future

from engine.sampling.params import GrammarMasks, GrammarMatcher, MaskRequest


class GrammarGate:
    """A job passes with all its sequences or with none, because beams must step together."""

    def __init__(self, masks: GrammarMasks, prompt_length: int, max_forced: int = 0) -> None:
        self._masks, self._prompt_length, self._max_forced = masks, prompt_length, max_forced
        self._update: Future[None] | None = None
        self.is_open = False

    def request_masks(
        self, sequences: Collection[tuple[GrammarMatcher, list[int]]]
    ) -> Future[None] | None:
        """Takes each sequence's matcher and tokens. Starts an update if a mask is out of date."""
        if self._update or all(matcher.length == len(tokens) for matcher, tokens in sequences):
            return None
        requests = [
            MaskRequest(
                matcher=matcher,
                tokens=tokens,
                prompt_length=self._prompt_length,
                length=len(tokens),
                max_forced=self._max_forced,
            )
            for matcher, tokens in sequences
        ]
        self._update, self.is_open = self._masks.update(requests), False
        return self._update

    def poll(self) -> str:
        """Opens the gate if its update has succeeded. Returns the cause if that has failed."""
        if self._update and self._update.done():
            if error := self._update.exception():
                return str(error)
            self._update, self.is_open = None, True
        return ""

    def close(self) -> None:
        self._masks.close()
