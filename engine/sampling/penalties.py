"""Repetition, presence and frequency penalties, from token counts that stay on the device.

The counts are only a cache of each request's history, so there is no state to move in a failover.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.device import upload
from engine.plan import SampleRequest
from engine.sampling.table import ParamsTable

# An entry is a token id, plus IN_PROMPT if the prompt has it, plus IN_OUTPUT for each time that the
# output has it.
OUTPUT_SHIFT = 25
IN_PROMPT, IN_OUTPUT = 1 << OUTPUT_SHIFT - 1, 1 << OUTPUT_SHIFT
ENTRIES_PER_PASS = 1 << 21  # bounds the temporary tensors, however wide one row is
IDLE_STEPS = 3  # after which a sequence's slot may go to a new one


@dataclass(slots=True)
class _Slot:
    """One sequence's row of entries."""

    index: int
    history: Sequence[int]  # It only grows. This reference keeps its id from being reused.
    length: int  # of the history that has been counted
    columns: dict[int, int]  # by token


class Penalties:
    """Keeps an entry for each distinct token of each sequence. A step uploads only new tokens."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._step = device, 0
        self._slots: dict[int, _Slot] = {}  # by the id of the history
        self._used_at = np.zeros(0, np.int64)  # the step, by slot
        self._entries = torch.zeros(0, 0, dtype=torch.int64, device=device)

    def apply(self, logits: Tensor, table: ParamsTable) -> None:
        """The repetition penalty covers the prompt and the output, and the others the output."""
        if not (rows := table.rows_with("has_penalties")):
            return
        entries = self._entries_of([table.requests[row] for row in rows])
        if not (width := entries.shape[1]):
            return
        for start in range(0, len(rows), count := max(1, ENTRIES_PER_PASS // width)):
            part = slice(start, start + count)
            self._penalize(logits, table, rows[part], entries[part])

    def _penalize(
        self, logits: Tensor, table: ParamsTable, rows: list[int], entries: Tensor
    ) -> None:
        # An empty entry repeats the first, so that it writes the same value to the same logit.
        entries = torch.where(entries >= IN_PROMPT, entries, entries[:, :1])
        index = entries & (IN_PROMPT - 1)
        index += upload(np.array(rows)[:, None] * logits.shape[1], self._device)
        names = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        settings = np.array([table[name] for name in names])[:, rows, None]
        repetition, presence, frequency = upload(settings, self._device)
        values = logits.take(index)
        if (settings[0] != 1).any():
            repetition = repetition.float()
            values = torch.where(values > 0, values / repetition, values * repetition)
        if settings[1:].any():
            times = (entries >> OUTPUT_SHIFT).double()
            values -= (frequency * times).addcmul_(presence, times.sign_()).float()
        logits.view(-1).scatter_(0, index.view(-1), values.view(-1))

    def _entries_of(self, requests: list[SampleRequest]) -> Tensor:
        """A row for each request, which counts its draft too."""
        slots, changes = self._find_slots(requests), list[int]()
        for slot in slots:
            history, columns = slot.history, slot.columns
            while (length := slot.length) < len(history):
                token, slot.length = history[length], length + 1
                if token in columns:
                    changes += slot.index, columns[token], IN_OUTPUT
                else:
                    columns[token] = len(columns)
                    changes += slot.index, columns[token], IN_OUTPUT + token
        drafts: list[int] = []
        for row in [row for row, request in enumerate(requests) if request.draft]:
            columns = slots[row].columns
            for token in requests[row].draft:
                if token not in columns:
                    columns[token] = len(columns)
                    changes += slots[row].index, columns[token], token
                drafts += row, columns[token], IN_OUTPUT
        self._grow(columns=(width := max([len(slot.columns) for slot in slots])))
        self._add(self._entries, changes)
        self._used_at[indices := np.array([slot.index for slot in slots])] = self._step
        entries = self._entries[:, :width].index_select(0, upload(indices, self._device))
        self._add(entries, drafts)
        return entries

    def _find_slots(self, requests: list[SampleRequest]) -> list[_Slot]:
        self._step += 1
        try:
            return [self._slots[id(request.history)] for request in requests]
        except KeyError:
            found = (self._slots.get(id(request.history)) for request in requests)
            self._used_at[[slot.index for slot in found if slot]] = self._step
            return [self._slots.get(id(it.history)) or self._open(it) for it in requests]

    def _open(self, request: SampleRequest) -> _Slot:
        history = request.history
        counted = np.array(history, np.int64)
        prompt_length = len(history) + len(request.draft) - request.position
        if request.sampling.repetition_penalty == 1:
            counted, prompt_length = counted[prompt_length:], 0
        tokens, columns = np.unique(counted, return_inverse=True)
        entries = tokens + IN_OUTPUT * np.bincount(columns[prompt_length:], minlength=len(tokens))
        entries[columns[:prompt_length]] |= IN_PROMPT
        by_token = dict(zip(tokens.tolist(), range(len(tokens)), strict=True))
        slot = self._slots[id(history)] = _Slot(self._take_index(), history, len(history), by_token)
        self._grow(columns=len(tokens))
        self._used_at[slot.index] = self._step
        self._entries[slot.index].zero_()[: len(tokens)] = upload(entries, self._device)
        return slot

    def _take_index(self) -> int:
        if not self._slots:
            return 0
        index = int(self._used_at[: len(self._slots)].argmin())
        if self._used_at[index] > self._step - IDLE_STEPS:
            return len(self._slots)
        del self._slots[next(key for key, slot in self._slots.items() if slot.index == index)]
        return index

    def _grow(self, *, columns: int) -> None:
        """At least doubles a side that is too short."""
        height, width = self._entries.shape
        more_rows = max(height, 1) if len(self._slots) > height else 0
        more_columns = max(width, columns - width) if columns > width else 0
        if more_rows or more_columns:
            self._entries = functional.pad(self._entries, (0, more_columns, 0, more_rows))
            self._used_at = np.pad(self._used_at, (0, more_rows))

    def _add(self, entries: Tensor, changes: list[int]) -> None:
        """`changes` has a row, a column and what to add there, and so on."""
        if changes:
            row, column, added = np.fromiter(changes, np.int64, len(changes)).reshape(-1, 3).T
            both = upload(np.array([row * entries.shape[1] + column, added]), self._device)
            entries.view(-1).scatter_add_(0, both[0], both[1])
