"""Speculation's part in a server's start, in the order in which `load_model` calls it."""

from collections.abc import Callable
from functools import partial

import torch

from common.errors import StartupError
from common.settings import DEFAULT_SPECULATIVE_TOKENS, EngineSettings
from engine.config import SpeculationConfig
from engine.kernels.interface import MAX_PADDING_ROWS, Kernels, Model
from engine.kv_cache.draft_index import DraftIndex
from engine.kv_cache.storage import KVShape
from engine.models.checkpoint import Checkpoint
from engine.models.llama import Llama
from engine.models.mtp import PredictionLayer
from engine.models.registry import BuiltModel
from engine.speculation.draft_model import DraftModelProposer
from engine.speculation.draft_runner import DraftRunner
from engine.speculation.drafter import Drafter, load_drafter, open_draft
from engine.speculation.mtp import MTPProposer
from engine.speculation.ngram import NgramProposer
from engine.speculation.proposer import Proposer
from engine.step_timing.calibration import calibrate, profile_run
from engine.worker import Worker

MAX_VERIFIED_ROWS = 256  # With a low --max-num-seqs, a step may have so many rows of logits in all.


class SpeculationSetup:
    """With speculation off, or on a follower rank, most of it does nothing."""

    def __init__(
        self,
        settings: EngineSettings,
        target: Checkpoint,
        *,
        kernels: Kernels,
        token_budget: int,
        sequences: int,
        is_leader: bool,
    ) -> None:
        self._settings, self._kernels = settings, kernels
        self._token_budget, self._sequences = token_budget, sequences
        self._max_tokens = settings.num_speculative_tokens or DEFAULT_SPECULATIVE_TOKENS
        self._uses_mtp = settings.proposer == "draft" and not settings.draft_model
        has_draft = settings.proposer == "draft" and is_leader
        self._checkpoint = open_draft(settings, target) if has_draft else None
        self._drafter: Drafter | None = None
        self.draft_worker: Worker | None = None  # once it has started
        self._vocab_size, self.max_sampled = 0, sequences
        if settings.proposer:
            wanted = min(sequences * (1 + self._max_tokens), MAX_VERIFIED_ROWS, token_budget)
            self.max_sampled = max(sequences, wanted)

    @property
    def shared_by_ranks(self) -> dict[str, str]:
        return {"--speculative": f"{self.max_sampled} {self._uses_mtp}"}

    @property
    def draft_shape(self) -> KVShape | None:
        return self._drafter.shape if self._drafter else None

    @property
    def draft(self) -> Model | None:
        return self._drafter.model if self._drafter else None

    @property
    def config(self) -> SpeculationConfig | None:
        if not self._settings.proposer:
            return None
        return SpeculationConfig(
            max_tokens=self._max_tokens,
            max_rows=self.max_sampled,
            is_adaptive=not self._settings.fixed_speculation,
            draft_digest=self._drafter.digest if self._drafter else "",
        )

    def load(self, target: BuiltModel, *, device: torch.device, dtype: torch.dtype) -> None:
        if self._uses_mtp:
            if not isinstance(target.model, Llama):
                raise StartupError("only a tuned family's MTP layer is run: give --draft-model")
            target.model.keep_states(self._token_budget + MAX_PADDING_ROWS, device)
        if self._checkpoint:
            self._vocab_size = target.vocab_size
            self._drafter = load_drafter(
                self._settings,
                self._checkpoint,
                target=target,
                kernels=self._kernels,
                device=device,
                dtype=dtype,
            )

    def profile_run(self, target: Worker, *, length: int) -> None:
        if self._drafter:
            length = min(length, self._drafter.model.context_length)
            profile_run(self._worker(target), sequences=self._sequences, length=length)

    def start(self, target: Worker) -> Callable[[DraftIndex], Proposer]:
        """Warms up the draft, and times it."""
        if not self._drafter:
            return lambda index: NgramProposer()
        model = self._drafter.model
        worker = self.draft_worker = self._worker(target)
        worker.warm_up()
        profile_run(worker, sequences=1, length=1)
        calibration = calibrate(
            worker,
            max_tokens=self._token_budget,
            max_sequences=self._sequences,
            context_length=model.context_length,
            on_all_ranks=lambda seconds: [seconds],
        )
        runner = DraftRunner(
            worker,
            target=target,
            calibration=calibration,
            vocab_sizes=(self._drafter.vocab_size, self._vocab_size),
        )
        if isinstance(model, PredictionLayer):
            return partial(MTPProposer, runner, layer=model)
        return partial(
            DraftModelProposer,
            runner,
            context_length=model.context_length,
            max_rows=self._token_budget,
        )

    def _worker(self, target: Worker) -> Worker:
        assert self._drafter and target.storage.draft
        model, storage = self._drafter.model, target.storage.draft
        return Worker(
            self._kernels.runner(
                model, storage, max_rows=self._token_budget, max_sampled=self._sequences
            ),
            storage,
        )
