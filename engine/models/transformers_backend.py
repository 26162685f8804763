"""Runs a model of no tuned family: transformers' own code, with kvrelay's paged attention."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from engine.kernels.interface import AttentionSpec, TensorOps
from engine.models.checkpoint import Checkpoint
from engine.models.hf_config import layer_windows
from engine.models.projections import LoRATarget, LoRATargets, Span

ATTENTION_NAME = "kvrelay"
UNSUPPORTED = {"softcap": "capped scores", "s_aux": "attention sinks", "position_bias": "a bias"}
TRIAL_TOKENS = 12


@dataclass
class _ForwardPass:
    """The state of one forward pass. Without `ops` it is a dry run, which records the layers."""

    ops: TensorOps | None
    layers: int = 0
    windowed: bool = False
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    states: Tensor = field(default_factory=lambda: torch.empty(0))


class TransformersModel:
    """A step's rows go through the model as one sequence, so only attention may mix rows.

    Raises `ValueError` for a model that it cannot run.
    """

    replayable = paddable = False

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, context_length: int
    ) -> None:
        self.context_length = context_length
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            str(checkpoint.folder),
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            disable_mmap=checkpoint.is_serving or None,
        )
        model, report = loaded
        missing, prefix = set(report["missing_keys"]), f"{model.base_model_prefix}."
        self.has_lm_head = not missing
        # Only a base model, whose tensors' names lack the prefix, may lack its head.
        if not any(name.startswith(prefix) for name in checkpoint):
            missing = {name for name in missing if name.startswith(prefix)}
        if missing:
            raise ValueError(f"its weights have no {min(missing)}")
        if not model.is_backend_compatible() or model.config.is_encoder_decoder:
            raise ValueError(f"{type(model).__name__} has no attention that ours can replace")
        self._model: Any = model.eval().requires_grad_(False).to(device)
        if device.type == "cpu" and not checkpoint.is_serving:
            # They may map the checkpoint, which a trainer may overwrite.
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.clone()
        self._config = self._model.config.get_text_config()
        windows = layer_windows(self._config, self._config.num_hidden_layers)
        self.vocab_size, self.hidden_size = self._model.get_output_embeddings().weight.shape
        self.trial_tokens = [(7 + 13 * n) % self.vocab_size for n in range(TRIAL_TOKENS)]
        trial = torch.tensor([self.trial_tokens], device=device)
        self.trial_logits = self._original_logits(trial)
        masks_windows = any(windows) and self._masks_windows(trial)
        self.takes_virtual_tokens = not getattr(self._config, "hidden_size_per_layer_input", 0)
        self._pass = _ForwardPass(None)
        self._projections: dict[str, list[LoRATarget]] = {}
        self.lora_targets = LoRATargets(self._projections, self._model.state_dict().get)
        self._install_hooks()
        self._model(trial, use_cache=False)
        if self._pass.layers != len(windows) or len(self._pass.shapes) != 1:
            raise ValueError("its layers are not all the same attention, and need another cache")
        self.heads, self.kv_heads, self.head_dim = self._pass.shapes.pop()
        self.layers = len(windows)
        if not (masks_windows or self._pass.windowed):  # The model ignores its `sliding_window`.
            windows = (0,) * self.layers
        self.windows, self._specs = windows, [AttentionSpec(window) for window in windows]

    def weights(self) -> dict[str, Tensor]:
        return dict(self._model.state_dict())

    def forward(self, ops: TensorOps) -> tuple[Tensor, Tensor]:
        self._pass = _ForwardPass(ops)
        ids, positions = ops.tokens.long()[None], ops.positions.long()[None]
        logits = self._model(input_ids=ids, position_ids=positions, use_cache=False).logits[0]
        return self._pass.states, logits

    def _original_logits(self, trial: Tensor) -> Tensor:
        """The logits with transformers' own attention. Call it before `_install_hooks`."""
        logits: Tensor = self._model(trial, use_cache=False).logits[0]
        return logits.float().cpu()

    def _masks_windows(self, trial: Tensor) -> bool:
        """Whether the model obeys `sliding_window`, by trying one shorter than the trial."""
        window = self._config.sliding_window
        self._config.sliding_window = 3 if window == 2 else 2
        logits = self._original_logits(trial)
        self._config.sliding_window = window
        return not torch.equal(logits, self.trial_logits)

    def _install_hooks(self) -> None:
        AttentionInterface.register(ATTENTION_NAME, _attend)
        self._model.set_attn_implementation(ATTENTION_NAME)
        head = self._model.get_output_embeddings()
        head.register_forward_pre_hook(self._select)
        self._model.get_input_embeddings().register_forward_hook(self._insert_embeddings)
        for name, module in self._model.named_modules():
            module.paged_attention = self._attend
            # A subclass with a forward of its own, such as a router, is more than a projection.
            if type(module).forward in (nn.Linear.forward, Conv1D.forward) and module is not head:
                outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
                target = LoRATarget(
                    module,
                    Span.whole(inputs),
                    Span.whole(outputs),
                    first_row=0,
                    matrix_rows=outputs,
                )
                self._projections[name] = [target]
                module.register_forward_hook(self._add_lora)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Replaces a layer's attention. Each input is [1, head, row, dimension]."""
        current, (_, heads, rows, size) = self._pass, query.shape
        layer, current.layers = current.layers, current.layers + 1
        if not current.ops:
            for name in options.keys() & UNSUPPORTED.keys():
                if options[name] is not None:
                    raise ValueError(f"its attention has {UNSUPPORTED[name]} ({name})")
            if size % 2 or value.shape != key.shape:
                raise ValueError("its keys and values differ in size, or are of odd size")
            current.windowed |= bool(options.get("sliding_window"))
            current.shapes.add((heads, key.shape[1], size))
            return query.transpose(1, 2).contiguous()
        if (scaling := options.get("scaling")) not in (None, size**-0.5):
            query = query * (scaling * size**0.5)
        qkv = torch.cat([query[0], key[0], value[0]]).transpose(0, 1).reshape(rows, -1)
        qkv = qkv.to(value.dtype).contiguous()
        current.ops.write_kv(qkv, layer)  # The model has applied its own RoPE, if it has any.
        out: Tensor = current.ops.attention(qkv, layer, self._specs[layer])
        return out.to(value.dtype).view(1, rows, heads, size)

    def _insert_embeddings(self, module: nn.Module, inputs: object, embedded: Tensor) -> None:
        if ops := self._pass.ops:
            ops.insert_embeddings(embedded[0])

    def _add_lora(self, module: nn.Module, inputs: tuple[Tensor], out: Tensor) -> None:
        if ops := self._pass.ops:
            rows = partial(torch.flatten, end_dim=-2)
            ops.add_lora(rows(out), rows(inputs[0]).contiguous(), module)

    def _select(self, module: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if not (ops := self._pass.ops):
            return None
        self._pass.states = ops.select(inputs[0][0])
        return torch.unsqueeze(self._pass.states, 0)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
) -> tuple[Tensor, None]:
    return module.paged_attention(query, key, value, **options), None
