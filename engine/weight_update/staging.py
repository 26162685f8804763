"""Reads a new checkpoint into host memory, in the kernels' layout, beside the running model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from common.settings import EngineSettings
from engine.config import WeightsInfo
from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import Kernels, Model
from engine.models import hub
from engine.models.checkpoint import TOKENIZER_FILES, Checkpoint, digest
from engine.models.llama import Llama
from engine.models.matrices import check_weights_fit, loaded_bytes
from engine.models.mtp import PredictionLayer, find_layer
from engine.models.projections import BaseWeight
from engine.models.registry import BuiltModel, build_model, describe_shape
from engine.models.weights_digest import TensorDigests
from engine.weight_update.tensors import Copies, plan_copies

if TYPE_CHECKING:
    from engine.models.vision import Vision

HOST = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class StagedWeights:
    info: WeightsInfo
    copies: Copies
    base_weight: BaseWeight


def describe_weights(
    checkpoint: Checkpoint, vision: "Vision | None", tower_digest: str = ""
) -> WeightsInfo:
    """Call it once the model has been read."""
    weights = checkpoint.weights_digest()
    return WeightsInfo(
        folder=checkpoint.folder.absolute(),
        digest=weights,
        version=digest([weights, tower_digest]) if vision else weights,
        vision_identity=vision.identity_with(tower_digest) if vision else b"",
    )


class Stager:
    """Every TP rank stages together, on a thread beside its steps."""

    def __init__(
        self,
        settings: EngineSettings,
        checkpoint: Checkpoint,
        *,
        model: BuiltModel,
        draft: Model | None,
        vision: "Vision | None",
        kernels: Kernels,
        dtype: torch.dtype,
        tp_group: TPGroup,
        local_ranks: int,
    ) -> None:
        """`checkpoint` is the one that `model` was built from."""
        self._settings, self._model, self._draft, self._vision = settings, model, draft, vision
        self._kernels, self._dtype, self._local_ranks = kernels, dtype, local_ranks
        self._shape = describe_shape(checkpoint, settings.max_model_len)
        self._tokenizer = checkpoint.tokenizer_digest()
        self._tp_group, self._threads = tp_group.for_other_thread(), torch.get_num_threads()

    def stage(self, path: str) -> StagedWeights:
        """Raises `StartupError` on every rank if any cannot load the checkpoint."""
        with self._tp_group.failing_together():
            return self._read(path)

    def _read(self, path: str) -> StagedWeights:
        settings, shard = self._settings, self._tp_group.shard
        digests = TensorDigests(
            shard, expert_parallel=settings.expert_parallel, threads=self._threads
        )
        checkpoint = Checkpoint(hub.locate(path, flag="the weights"), digests)
        self._check_same_model(checkpoint)
        size_bytes = loaded_bytes(checkpoint, self._dtype, settings.quantization)
        check_weights_fit(size_bytes * self._local_ranks // shard.ranks)
        kernels = self._kernels.on_host()
        built = build_model(
            checkpoint,
            kernels,
            device=HOST,
            dtype=self._dtype,
            max_model_len=settings.max_model_len,
            tp_group=self._tp_group,
            quantization=settings.quantization,
            kv_cache_dtype=settings.kv_cache_dtype,
            expert_parallel=settings.expert_parallel,
        )
        formats = [it.quantization or "none" for it in (built, self._model)]
        if formats[0] != formats[1]:
            raise checkpoint.error("its quantization is {}, not {}".format(*formats))
        if self._model.has_lm_head != built.has_lm_head:
            raise checkpoint.error(f"it has {'an' if built.has_lm_head else 'no'} LM head")
        live: dict[str, object] = {"text": self._model.model}
        staged: dict[str, object] = {"text": built.model}
        # Trainers often drop the MTP layer. The old one then stays, which costs only speed.
        if isinstance(self._draft, PredictionLayer) and find_layer(checkpoint):
            assert isinstance(built.model, Llama)
            built.model.keep_states(1, HOST)
            layer = PredictionLayer(
                built.model, Checkpoint(checkpoint.folder), kernels, settings.quantization
            )
            live["mtp"], staged["mtp"] = self._draft, layer
        tower_digest = ""
        if self._vision:
            live["vision"] = self._vision
            staged["vision"], tower_digest = self._vision.read_weights(checkpoint.folder)
        try:
            copies = plan_copies(live, staged)
        except ValueError as error:
            raise checkpoint.error(str(error)) from None
        # transformers' model reads its own tensors, and a tuned one its checkpoint.
        reader = built if isinstance(built.model, Llama) else self._model
        return StagedWeights(
            info=describe_weights(checkpoint, self._vision, tower_digest),
            copies=copies,
            base_weight=reader.lora_targets.base_weight,
        )

    def _check_same_model(self, checkpoint: Checkpoint) -> None:
        served, found = self._shape, describe_shape(checkpoint, self._settings.max_model_len)
        if name := next((it for it in served | found if served.get(it) != found.get(it)), None):
            difference = f"{name} is {found.get(name)!s:.200}, not {served.get(name)!s:.200}"
            raise checkpoint.error(f"it is another model: its {difference}")
        # A trainer need not save the tokenizer.
        has_tokenizer = any((checkpoint.folder / name).exists() for name in TOKENIZER_FILES)
        if has_tokenizer and checkpoint.tokenizer_digest() != self._tokenizer:
            raise checkpoint.error("its tokenizer differs from the served one")
