"""Any other causal model: transformers' own code, with our paged attention in the place of its."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from engine.kernels.interface import AttentionSpec, TensorOps
from engine.models.config import layer_windows
from engine.models.projections import LoRATarget, Span

PAGED = "kvrelay"
BEYOND_US = {"softcap": "capped scores", "s_aux": "attention sinks", "position_bias": "a bias"}
TRIAL_TOKENS = 12


@dataclass
class _Pass:
    """One call of the model. Without operations, it only notes what attention is asked."""

    ops: TensorOps | None
    layers: int = 0
    windowed: bool = False
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    states: Tensor = field(default_factory=lambda: torch.empty(0))


class TransformersModel:
    """All of a step's rows pass as one sequence, so only attention may look from row to row.

    Raises `ValueError` for a model that it cannot run.
    """

    replayable = paddable = False

    def __init__(
        self, folder: object, device: torch.device, dtype: torch.dtype, context_length: int
    ) -> None:
        self.context_length = context_length
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            str(folder), dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        model, report = loaded
        if report["missing_keys"]:
            raise ValueError(f"its weights have no {min(report['missing_keys'])}")
        if not model.is_backend_compatible() or model.config.is_encoder_decoder:
            raise ValueError(f"{type(model).__name__} has no attention that ours can replace")
        self._model: Any = model.eval().requires_grad_(False).to(device)
        self._config = self._model.config.get_text_config()
        windows = layer_windows(self._config, self._config.num_hidden_layers)
        self.vocab_size, self.hidden_size = self._model.get_output_embeddings().weight.shape
        self.trial_tokens = [(7 + 13 * n) % self.vocab_size for n in range(TRIAL_TOKENS)]
        trial = torch.tensor([self.trial_tokens], device=device)
        self.trial_logits = self._own_logits(trial)
        masks_windows = any(windows) and self._masks_windows(trial)
        self.takes_virtual_tokens = not getattr(self._config, "hidden_size_per_layer_input", 0)
        self._pass = _Pass(None)
        self.lora_targets: dict[str, LoRATarget] = {}
        self._plug_in()
        self._model(trial, use_cache=False)
        if self._pass.layers != len(windows) or len(self._pass.shapes) != 1:
            raise ValueError("its layers are not all the same attention, and need another cache")
        self.heads, self.kv_heads, self.head_dim = self._pass.shapes.pop()
        self.layers = len(windows)
        if not (masks_windows or self._pass.windowed):  # The model ignores its `sliding_window`.
            windows = (0,) * self.layers
        self._specs = [AttentionSpec(window) for window in windows]

    def forward(self, ops: TensorOps) -> tuple[Tensor, Tensor]:
        self._pass = _Pass(ops)
        ids, positions = ops.tokens.long()[None], ops.positions.long()[None]
        logits = self._model(input_ids=ids, position_ids=positions, use_cache=False).logits[0]
        return self._pass.states, logits

    def _own_logits(self, trial: Tensor) -> Tensor:
        """Before our attention is plugged in."""
        logits: Tensor = self._model(trial, use_cache=False).logits[0]
        return logits.float().cpu()

    def _masks_windows(self, trial: Tensor) -> bool:
        """Whether `sliding_window` matters. The trial is too short to show it at its own size."""
        window = self._config.sliding_window
        self._config.sliding_window = 3 if window == 2 else 2
        logits = self._own_logits(trial)
        self._config.sliding_window = window
        return not torch.equal(logits, self.trial_logits)

    def _plug_in(self) -> None:
        AttentionInterface.register(PAGED, _attend)
        self._model.set_attn_implementation(PAGED)
        head = self._model.get_output_embeddings()
        head.register_forward_pre_hook(self._select)
        self._model.get_input_embeddings().register_forward_hook(self._insert_embeddings)
        for name, module in self._model.named_modules():
            module.paged_attention = self._attend
            # A subclass with a forward of its own, such as a router, is more than a projection.
            if type(module).forward in (nn.Linear.forward, Conv1D.forward) and module is not head:
                outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
                self.lora_targets[name] = LoRATarget(
                    module, Span.whole(inputs), Span.whole(outputs), 0, outputs
                )
                module.register_forward_hook(self._adapt)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **asked: Any) -> Tensor:
        """Each is [1, head, row, dimension]."""
        now, (_, heads, rows, size) = self._pass, query.shape
        layer, now.layers = now.layers, now.layers + 1
        if not now.ops:
            for name in asked.keys() & BEYOND_US.keys():
                if asked[name] is not None:
                    raise ValueError(f"its attention has {BEYOND_US[name]} ({name})")
            if size % 2 or value.shape != key.shape:
                raise ValueError("its keys and values differ in size, or are of odd size")
            now.windowed |= bool(asked.get("sliding_window"))
            now.shapes.add((heads, key.shape[1], size))
            return query.transpose(1, 2).contiguous()
        if (scaling := asked.get("scaling")) not in (None, size**-0.5):
            query = query * (scaling * size**0.5)
        qkv = torch.cat([query[0], key[0], value[0]]).transpose(0, 1).reshape(rows, -1)
        qkv = qkv.to(value.dtype).contiguous()
        now.ops.write_kv(qkv, layer)  # The model has applied its own RoPE, if it has any.
        out: Tensor = now.ops.attention(qkv, layer, self._specs[layer])
        return out.to(value.dtype).view(1, rows, heads, size)

    def _insert_embeddings(self, module: nn.Module, inputs: object, embedded: Tensor) -> None:
        if ops := self._pass.ops:
            ops.insert_embeddings(embedded[0])

    def _adapt(self, module: nn.Module, inputs: tuple[Tensor], out: Tensor) -> None:
        if ops := self._pass.ops:
            rows = partial(torch.flatten, end_dim=-2)
            ops.add_lora(rows(out), rows(inputs[0]).contiguous(), module)

    def _select(self, module: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if not (ops := self._pass.ops):
            return None
        self._pass.states = ops.select(inputs[0][0])
        return torch.unsqueeze(self._pass.states, 0)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **asked: Any
) -> tuple[Tensor, None]:
    return module.paged_attention(query, key, value, **asked), None
