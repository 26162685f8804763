"""Finds the tensors of a loaded model, and pairs them with those of another of the same shape."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import zip_longest

import torch
from torch import Tensor

Copies = list[tuple[Tensor, Tensor]]  # each a target and its source


def leaves(part: object, name: str = "model") -> Iterator[tuple[str, object]]:
    """Each tensor and plain value, with its path. A `weights` method names an object's parts."""
    if hasattr(part, "weights") and callable(part.weights):
        part = part.weights()
    elif dataclasses.is_dataclass(part):
        part = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    if isinstance(part, Mapping | list | tuple):
        for key, child in part.items() if isinstance(part, Mapping) else enumerate(part):
            yield from leaves(child, f"{name}.{key}")
    elif isinstance(part, Tensor | int | float | str | range | Enum | None):
        yield name, part
    else:
        raise TypeError(f"{name} is a {type(part).__name__}, which has no `weights` method")


def tensors_of(model: object) -> list[Tensor]:
    return [leaf for _, leaf in leaves(model) if isinstance(leaf, Tensor)]


def plan_copies(live: object, staged: object) -> Copies:
    """What makes `live` equal `staged`. Raises `ValueError` if copying cannot, or must not."""
    copies: dict[tuple[torch.UntypedStorage, int], tuple[Tensor, Tensor]] = {}
    pairs = zip_longest(leaves(live), leaves(staged), fillvalue=("nothing", None))
    for (name, target), (new_name, source) in pairs:
        served, found = _describe(target), _describe(source)
        if (name, served) != (new_name, found):
            raise ValueError(f"it has {new_name} as {found}, but {name} is served as {served}")
        if not (isinstance(target, Tensor) and isinstance(source, Tensor) and source.numel()):
            continue
        place = target.untyped_storage(), int(target.storage_offset()) * target.itemsize
        _, first = copies.setdefault(place, (target, source))
        if first is not source and not torch.equal(first, source):
            raise ValueError(f"the served {name} is tied to another tensor, but its own is not")
        if first is source and not _is_finite(source):
            raise ValueError(f"its {name} holds a NaN or an infinity")
    return list(copies.values())


@torch.inference_mode()
def apply_copies(copies: Copies) -> None:
    """Empties the list as it goes, which frees the sources."""
    while copies:
        target, source = copies.pop()
        # A GPU without FP8 holds such codes as bytes.
        target.copy_(source.view(target.dtype) if source.itemsize == 1 else source)


def _describe(leaf: object) -> str:
    if not isinstance(leaf, Tensor):
        return repr(leaf)
    kind = "bytes" if leaf.itemsize == 1 else str(leaf.dtype).removeprefix("torch.")
    return f"{kind} {tuple(leaf.shape)}"


def _is_finite(tensor: Tensor) -> bool:
    """A single number may be an infinite limit, and a format's reader has checked its codes."""
    if not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.ndim):
        return True
    return all(it.isfinite() for it in tensor.aminmax())
