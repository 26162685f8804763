"""Reads one TP rank's shard of linear projections, and records each as a target for LoRA."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.interface import AnyWeight, Kernels, Matrix, Stack
from engine.models.checkpoint import UNSERVED_TOWER, Checkpoint
from engine.models.matrices import MatrixReader
from engine.quantization.weight import Weight, stack_rows

# A multimodal model's language model, as Gemma's checkpoints name it and as transformers does.
TEXT_MODEL = ("language_model.model.", "model.language_model.")


@dataclass(frozen=True)
class Span:
    """One dimension of a projection, and the part of it that this rank holds."""

    size: int
    held: slice

    @classmethod
    def whole(cls, size: int) -> "Span":
        return cls(size, slice(0, size))

    @classmethod
    def of(cls, total: int, part: range, unit: int = 1) -> "Span":
        return cls(total * unit, slice(part.start * unit, part.stop * unit))

    def __len__(self) -> int:
        return int(self.held.stop - self.held.start)


@dataclass(frozen=True, eq=False)
class PickedRows:
    """A `Span` of a projection's outputs that is not one run, or is in another order."""

    size: int
    held: Tensor

    @classmethod
    def joined(cls, *spans: Span) -> "PickedRows":
        """Of a projection that holds several, one after another."""
        parts = torch.arange(size := sum(it.size for it in spans)).split([it.size for it in spans])
        return cls(size, torch.cat([part[it.held] for part, it in zip(parts, spans, strict=True)]))

    def __len__(self) -> int:
        return len(self.held)


OutputRows = Span | PickedRows
BaseWeight = Callable[[str], Tensor | None]  # one of the base model's tensors, whole, by its name


@dataclass(frozen=True)
class LoRATarget:
    """Where a checkpoint's projection lies within a matrix, which may fuse several."""

    matrix: Matrix
    inputs: Span
    outputs: OutputRows
    first_row: int
    matrix_rows: int


@dataclass(frozen=True)
class LoRATargets:
    """A model, as its adapters see it. Both members take the names of the model with its head."""

    projections: Mapping[str, list[LoRATarget]]  # A projection may be split over several matrices.
    base_weight: BaseWeight

    def find(self, module: str) -> list[LoRATarget]:
        """An adapter of the base model alone names its modules without their first part."""
        without_prefix = (
            it for name, it in self.projections.items() if name.partition(".")[2] == module
        )
        named = filter(None, map(self.projections.get, spellings(module)))
        return next(named, None) or next(without_prefix, [])

    def is_unserved(self, module: str) -> bool:
        """Whether it is in this model's vision tower, which no text passes through."""
        if not UNSERVED_TOWER.match(module):
            return False
        return any(name.startswith(TEXT_MODEL) for name in self.projections)


def spellings(name: str) -> tuple[str, ...]:
    stored, loaded = TEXT_MODEL
    # transformers also loads Qwen3.5's language model alone, as "model.".
    whole = name.replace("model.", loaded, 1)
    return name, name.replace(stored, loaded), name.replace(loaded, stored), whole


class Projections:
    def __init__(self, checkpoint: Checkpoint, matrices: MatrixReader, kernels: Kernels) -> None:
        self.lora_targets: dict[str, list[LoRATarget]] = {}
        self._checkpoint, self._matrices, self._kernels = checkpoint, matrices, kernels

    def stack(
        self, inputs: Span, experts: Sequence[Mapping[str, OutputRows]], gated: bool
    ) -> Stack:
        """The same projection of every expert. They are read one at a time."""

        def weights() -> Iterator[AnyWeight]:
            formats: dict[str, str] = {}
            for outputs in experts:
                weight = self._fused(inputs, outputs)
                formats.setdefault(_format_name(weight), next(iter(outputs)))
                self._check_one_format(formats, "a layer's experts")
                yield weight

        return self._kernels.stack(weights(), len(experts), gated=gated)

    def matrix(
        self, inputs: Span, outputs: Mapping[str, OutputRows], biased: bool, gated: bool = False
    ) -> Matrix:
        weight, bias, read = self._fused(inputs, outputs), None, self._checkpoint.tensor
        if biased:
            bias = torch.cat(
                [read(f"{name}.bias", it.size)[it.held] for name, it in outputs.items()]
            )
            if inputs.held.start:  # The output is all-reduced, so only the first rank adds it.
                bias = None
        matrix = (self._kernels.gated_matrix if gated else self._kernels.matrix)(weight, bias)
        row = 0
        for name, span in outputs.items():
            target = LoRATarget(
                matrix, inputs=inputs, outputs=span, first_row=row, matrix_rows=len(weight)
            )
            self.lora_targets.setdefault(name, []).append(target)
            row += len(span)
        return matrix

    def shard(self, name: str, whole: AnyWeight, *, inputs: Span, outputs: OutputRows) -> AnyWeight:
        rows = whole.rows(outputs.held) if isinstance(whole, Weight) else whole[outputs.held]
        # Whole rows are rounded, so that every TP size has the same weights.
        rows = self._matrices.rounded(name, rows)
        return rows.slice_inputs(inputs.held) if isinstance(rows, Weight) else rows[:, inputs.held]

    def _fused(self, inputs: Span, outputs: Mapping[str, OutputRows]) -> AnyWeight:
        """Fuses projections of the same input, by stacking their rows."""
        parts = {name: self._read(name, inputs, span) for name, span in outputs.items()}
        formats = {_format_name(part): name for name, part in parts.items()}
        self._check_one_format(formats, "fused projections")
        if tensors := [it for it in parts.values() if isinstance(it, Tensor)]:
            return torch.cat(tensors)
        try:
            return stack_rows([it for it in parts.values() if isinstance(it, Weight)])
        except ValueError as error:
            raise self._checkpoint.error(f"cannot fuse {', '.join(parts)}: {error}") from None

    def _read(self, name: str, inputs: Span, outputs: OutputRows) -> AnyWeight:
        whole = self._matrices.read(name, rows=outputs.size, inputs=inputs.size)
        return self.shard(name, whole, inputs=inputs, outputs=outputs)

    def _check_one_format(self, modules_by_format: Mapping[str, str], what: str) -> None:
        if len(modules_by_format) > 1:
            found = " and ".join(f"{name} is {it}" for it, name in modules_by_format.items())
            raise self._checkpoint.error(f"{what} must have one format, but {found}")


def _format_name(weight: AnyWeight) -> str:
    return weight.format.value if isinstance(weight, Weight) else "not quantised"
