"""Reads a new checkpoint into host memory, in the kernels' layout, beside the running model."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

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
        self._staging_group, self._threads = tp_group.for_other_thread(), torch.get_num_threads()

    def stage(self, path: str) -> StagedWeights:
        """Raises `StartupError` on every rank if any cannot load the checkpoint."""
        group, expert_parallel = self._staging_group, self._settings.expert_parallel
        digests = TensorDigests(group.shard, expert_parallel=expert_parallel, threads=self._threads)
        with group.failing_together():
            folder = hub.locate(path, flag="the weights")
            checkpoint = Checkpoint(folder, digests, is_serving=True)
            try:
                self._check_same_model(checkpoint)
                return self._read(checkpoint)
            finally:
                checkpoint.check_unchanged()

    def _read(self, checkpoint: Checkpoint) -> StagedWeights:
        kernels = self._kernels.on_host()
        built, served = self._build(checkpoint, kernels), self._model
        live: dict[str, object] = {"text": served.model}
        staged: dict[str, object] = {"text": built.model}
        base_weight, tower_digest = built.lora_targets.base_weight, ""
        # These parts' tensors stay out of the weights' digest.
        apart = partial(Checkpoint, checkpoint.folder, is_serving=True)
        if not isinstance(built.model, Llama):
            staged["text"] = _in_dtypes_of(served.model, built.model)
            base_weight = served.lora_targets.base_weight  # It reads the live tensors.
        elif isinstance(self._draft, PredictionLayer) and find_layer(checkpoint):
            # Trainers often drop the MTP layer. The old one then stays, which costs only speed.
            built.model.keep_states(1, HOST)
            layer = PredictionLayer(built.model, apart(), kernels, self._settings.quantization)
            live["mtp"], staged["mtp"] = self._draft, layer
        if self._vision:
            live["vision"] = self._vision
            staged["vision"], tower_digest = self._vision.read_weights(apart())
        try:
            copies = plan_copies(live, staged)
        except ValueError as error:
            raise checkpoint.error(str(error)) from None
        info = describe_weights(checkpoint, self._vision, tower_digest)
        return StagedWeights(info=info, copies=copies, base_weight=base_weight)

    def _build(self, checkpoint: Checkpoint, kernels: Kernels) -> BuiltModel:
        settings, served, group = self._settings, self._model, self._staging_group
        # While it loads, transformers makes its dtype torch's default, for the steps' thread too.
        dtype = self._dtype if isinstance(served.model, Llama) else torch.get_default_dtype()
        size_bytes = loaded_bytes(checkpoint, dtype, settings.quantization)
        check_weights_fit(size_bytes * self._local_ranks // group.shard.ranks)
        built = build_model(
            checkpoint,
            kernels,
            device=HOST,
            dtype=dtype,
            max_model_len=settings.max_model_len,
            tp_group=group,
            quantization=settings.quantization,
            kv_cache_dtype=settings.kv_cache_dtype,
            expert_parallel=settings.expert_parallel,
        )
        if built.quantization != served.quantization:
            found, wanted = built.quantization or "none", served.quantization or "none"
            raise checkpoint.error(f"its quantization is {found}, not {wanted}")
        if built.has_lm_head != served.has_lm_head:
            raise checkpoint.error(f"it has {'an' if built.has_lm_head else 'no'} LM head")
        return built

    def _check_same_model(self, checkpoint: Checkpoint) -> None:
        served, found = self._shape, describe_shape(checkpoint, self._settings.max_model_len)
        if name := next((it for it in served | found if served.get(it) != found.get(it)), None):
            difference = f"{name} is {found.get(name)!s:.200}, not {served.get(name)!s:.200}"
            raise checkpoint.error(f"it is another model: its {difference}")
        # A trainer need not save the tokenizer.
        has_tokenizer = any((checkpoint.folder / name).exists() for name in TOKENIZER_FILES)
        if has_tokenizer and checkpoint.tokenizer_digest() != self._tokenizer:
            raise checkpoint.error("its tokenizer differs from the served one")


def _in_dtypes_of(served: Any, built: Any) -> dict[str, torch.Tensor]:
    """The tensors of a model that transformers runs, each in the dtype in which it is served."""
    dtypes = {name: it.dtype for name, it in served.weights().items()}
    return {name: it.to(dtypes.get(name, it.dtype)) for name, it in built.weights().items()}
