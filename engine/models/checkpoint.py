"""Reads a model's folder: its configuration, and its weights one tensor at a time."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from common.errors import StartupError

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self._json("config.json")
        self._sizes: dict[str, int] = {}
        self._files: dict[str, Path] = {}
        self._digests: dict[str, bytes] = {}
        if self.config.get("quantization_config") is not None:
            raise self.error("it is quantised; kvrelay runs float32, bfloat16 and float16 weights")
        index = "model.safetensors.index.json"
        names = ["model.safetensors"]
        if not (folder / names[0]).exists() and (folder / index).exists():
            names = sorted(set(self._json(index).get("weight_map", {}).values()))
        for name in names:
            try:
                with safe_open(folder / name, "pt") as file:
                    self._files |= dict.fromkeys(keys := file.keys(), folder / name)
                    self._sizes |= {k: math.prod(file.get_slice(k).get_shape()) for k in keys}
            except FileNotFoundError:
                raise self.error(f"{name} is missing") from None
            except (SafetensorError, OSError) as error:
                raise self.error(f"{name} is damaged or cut short ({error})") from None
        self.parameters = sum(self._sizes.values())

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def dtype_of(self, name: str) -> torch.dtype:
        with self._open(name) as file:
            stored = file.get_slice(name).get_dtype()
        if stored not in DTYPES:
            raise self.error(f"{name} is {stored}, not float32, bfloat16 or float16")
        return DTYPES[stored]

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """Maps the file anew for each tensor, so that dropping the tensor frees its pages."""
        self.dtype_of(name)
        with self._open(name) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise self.error(f"{name} has shape {tuple(tensor.shape)}; config.json implies {shape}")
        self._record_digest(name, tensor)
        return tensor

    def read_all(self) -> None:
        """Hashes every tensor for `weights_digest`, when transformers has loaded them itself."""
        for name in self._files:
            with self._open(name) as file:
                self._record_digest(name, file.get_tensor(name))

    def main_dtype(self) -> torch.dtype:
        """The dtype of the largest tensor."""
        if not self._sizes:
            raise self.error("it has no weights")
        return self.dtype_of(max(self._sizes, key=self._sizes.__getitem__))

    def weights_digest(self) -> str:
        """Covers every byte of the tensors that were read, however they are sharded."""
        return digest({name: value.hex() for name, value in self._digests.items()})

    def tokenizer_digest(self) -> str:
        """Covers what each token id means, whichever library version saved the file."""
        name = next((name for name in TOKENIZER_FILES if (self.folder / name).exists()), None)
        if name is None:
            raise self.error(f"it has no tokenizer: none of {', '.join(TOKENIZER_FILES)}")
        if name != "tokenizer.json":
            return digest((self.folder / name).read_bytes().hex())
        spec = self._json(name)
        added = {token["content"]: token["id"] for token in spec.get("added_tokens", [])}
        return digest([spec.get("model", {}).get("vocab"), added])

    def generation_config(self) -> dict[str, Any]:
        name = "generation_config.json"
        return self._json(name) if (self.folder / name).exists() else {}

    def eos_token_ids(self) -> frozenset[int]:
        ids = self.generation_config().get("eos_token_id")
        if ids is None:
            ids = (self.config.get("text_config", {}) | self.config).get("eos_token_id")
        return frozenset([ids] if isinstance(ids, int) else ids or [])

    def error(self, cause: str) -> StartupError:
        return StartupError(f"cannot load the model in {self.folder}: {cause}")

    def _record_digest(self, name: str, tensor: torch.Tensor) -> None:
        data = tensor.flatten().view(torch.uint8).numpy().data
        self._digests[name] = hashlib.sha256(data).digest()

    def _open(self, name: str) -> Any:
        if name not in self._files:
            raise self.error(f"its weights have no {name}")
        return safe_open(self._files[name], "pt")

    def _json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            raise self.error(f"{name} is missing") from None
        except (ValueError, OSError) as error:
            raise self.error(f"{name} cannot be read as JSON ({error})") from None
        if not isinstance(content, dict):
            raise self.error(f"{name} is not a JSON object")
        return content


def digest(content: object, characters: int = 16) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:characters]
