"""Reads a model's folder: its configuration, and its weights one tensor at a time."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from common.errors import StartupError
from common.machine import free_memory_bytes
from engine.models.weights_digest import TensorDigests

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
BASE_PREFIX = "model."
LM_HEAD = "lm_head"
MODELOPT_CONFIG = "hf_quant_config.json"
MAX_JSON_DEPTH = 64
SPARE_BYTES, COPIES_WHILE_PACKING = 128 << 20, 3
VISION_PREFIXES = ("model.vision_model.", "model.connector.")  # of the tensors that vision.py reads
UNSERVED_TOWER = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual)\.")
LAYER_NUMBER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True)
class TensorHeader:
    dtype: str  # as safetensors names it, such as BF16 or F8_E4M3
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return {"16": 2, "32": 4, "64": 8}.get(self.dtype[-2:], 1)


class Checkpoint:
    def __init__(
        self, folder: Path, digests: TensorDigests | None = None, *, is_serving: bool = False
    ) -> None:
        """A process that `is_serving` must survive the read, so it maps no file and spares memory.

        Reading a mapped file that a trainer has cut short raises SIGBUS.
        """
        self.folder, self.digests, self.is_serving = folder, digests or TensorDigests(), is_serving
        self._backend = "pread" if is_serving else "mmap"
        self._stamps: dict[Path, object] = {}
        self.config = read_json(self.folder, "config.json")
        self.quantization_config = self._quantization_config()
        self.headers: dict[str, TensorHeader] = {}
        self._files: dict[str, Path] = {}
        index = "model.safetensors.index.json"
        names = ["model.safetensors"]
        if not (folder / names[0]).exists() and (folder / index).exists():
            shards = read_json(self.folder, index).get("weight_map", {})
            if not (isinstance(shards, dict) and all(type(it) is str for it in shards.values())):
                raise self.error(f"{index}: weight_map must map tensors to file names")
            names = sorted(set(shards.values()))
        for name in names:
            try:
                self._stamps[folder / name] = _stamp(folder / name)
                with safe_open(folder / name, "pt", backend=self._backend) as file:
                    self._files |= dict.fromkeys(keys := file.keys(), folder / name)
                    for key in keys:
                        stored = file.get_slice(key)
                        self.headers[key] = TensorHeader(stored.get_dtype(), (*stored.get_shape(),))
            except FileNotFoundError:
                raise self.error(f"{name} is missing") from None
            except (SafetensorError, OSError) as error:
                raise self.error(f"{name} is damaged or cut short ({error})") from None
        # `AutoModel` saves the base model alone, whose tensors' names lack the prefix.
        self.base_only = not any(name.startswith(BASE_PREFIX) for name in self._files)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def stored_dtype(self, name: str) -> str:
        return self.headers[self._existing_name(name)].dtype

    def is_plain_weight(self, name: str) -> bool:
        """Whether this is a module's weight, stored in 16 or 32 bits."""
        return name.endswith(".weight") and name in self and self.stored_dtype(name) in DTYPES

    def is_unserved(self, name: str) -> bool:
        """Whether a tensor is of a part that is not run: a tower, or an extra prediction layer."""
        layer, layers = LAYER_NUMBER.match(name), self.config.get("num_hidden_layers")
        is_extra = layer and isinstance(layers, int) and int(layer[1]) >= layers
        return bool(is_extra or name.startswith("mtp.") or UNSERVED_TOWER.match(name))

    def dtype_of(self, name: str) -> torch.dtype:
        if (stored := self.stored_dtype(name)) not in DTYPES:
            raise self.error(f"{name} is {stored}, not float32, bfloat16 or float16")
        return DTYPES[stored]

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Checks the shape, and the dtype, by default a float. Adds it to `weights_digest`."""
        dtype = dtype or self.dtype_of(name)
        if (tensor := self.read_hashed(name)).dtype != dtype:
            raise self.error(f"{name} is {tensor.dtype}, not {dtype}".replace("torch.", ""))
        if tensor.shape != shape:
            raise self.error(f"{name} has shape {tuple(tensor.shape)}; config.json implies {shape}")
        return tensor

    def read_hashed(self, name: str) -> torch.Tensor:
        """A tensor of any dtype and shape, which is added to `weights_digest`."""
        self.digests.add(name, tensor := self.read(name))
        return tensor

    def read(self, name: str) -> torch.Tensor:
        """Opens the file anew for each tensor, so that dropping the tensor frees its pages."""
        header = self.headers[stored := self._existing_name(name)]
        # Other servers on this machine may be reading the same checkpoint.
        needed_bytes = SPARE_BYTES + COPIES_WHILE_PACKING * header.size * header.item_bytes
        if self.is_serving and free_memory_bytes() < needed_bytes:
            raise self.error("there is no memory for it beside the weights that are served")
        with safe_open(self._files[stored], "pt", backend=self._backend) as file:
            tensor: torch.Tensor = file.get_tensor(stored)
        return tensor

    def read_all(self) -> None:
        """Hashes every tensor for `weights_digest`, when transformers has loaded them itself."""
        for name in self._files:
            self.read_hashed(name)

    def check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if not path.exists() or _stamp(path) != stamp:
                raise self.error(f"{path.name} was written to while it was being read")

    def unread(self) -> list[str]:
        """The tensors that `weights_digest` does not cover yet."""
        return sorted(self._files.keys() - map(self._stored_name, self.digests.by_name))

    def main_dtype(self) -> torch.dtype:
        """The dtype of the largest tensor that is no part of a quantised matrix."""
        quantized = self.quantization_config is not None
        names = [name for name in self if not quantized or self.is_plain_weight(name)]
        if not names:
            raise self.error("it has no weights")
        return self.dtype_of(max(names, key=lambda name: self.headers[name].size))

    def weights_digest(self) -> str:
        """Covers every byte of the tensors that were read, however they are sharded."""
        return digest(self.digests.by_name)

    def tokenizer_digest(self, *, added: bool = True) -> str:
        """Covers what each token id means, whichever library version saved the file.

        Without `added`, it leaves out the added tokens, such as a chat template's.
        """
        name = next((name for name in TOKENIZER_FILES if (self.folder / name).exists()), None)
        if name is None:
            raise self.error(f"it has no tokenizer: none of {', '.join(TOKENIZER_FILES)}")
        if name != "tokenizer.json":
            return digest((self.folder / name).read_bytes().hex())
        spec = read_json(self.folder, name)
        try:
            ids = {token["content"]: token["id"] for token in spec.get("added_tokens", [])}
            return digest([spec.get("model", {}).get("vocab"), ids if added else {}])
        except (AttributeError, KeyError, TypeError):
            raise self.error(f"{name} has no valid model or added_tokens") from None

    def generation_config(self) -> dict[str, Any]:
        name = "generation_config.json"
        return read_json(self.folder, name) if (self.folder / name).exists() else {}

    def eos_token_ids(self, vocab_size: int) -> frozenset[int]:
        """The EOS ids that the configs name, and that the model can produce."""
        name, ids = "generation_config.json", self.generation_config().get("eos_token_id")
        if ids is None:
            text = self.config.get("text_config")
            config = (text if isinstance(text, dict) else {}) | self.config
            name, ids = "config.json", config.get("eos_token_id")
        ids = ids if isinstance(ids, list) else [] if ids is None else [ids]
        if not all(isinstance(it, int) for it in ids):
            raise self.error(f"{name}: eos_token_id must be a token id or a list of them")
        return frozenset(it for it in ids if 0 <= it < vocab_size)

    def error(self, cause: str) -> StartupError:
        return _cannot_load(self.folder, cause)

    def _quantization_config(self) -> dict[str, Any] | None:
        text, key = self.config.get("text_config"), "quantization_config"
        if (config := self.config.get(key)) is None and isinstance(text, dict):
            config = text.get(key)
        if not isinstance(config, dict | None):
            raise self.error(f"config.json: {key} is not a JSON object")
        if not (config or {}).get("quant_method") and (self.folder / MODELOPT_CONFIG).exists():
            return read_json(self.folder, MODELOPT_CONFIG) | {"quant_method": "modelopt"}
        return config

    def _stored_name(self, name: str) -> str:
        return name.removeprefix(BASE_PREFIX) if self.base_only else name

    def _existing_name(self, name: str) -> str:
        if name not in self:
            raise self.error(f"its weights have no {name}")
        return self._stored_name(name)


def read_json(folder: Path, name: str) -> dict[str, Any]:
    try:
        return json_object((folder / name).read_bytes())
    except FileNotFoundError:
        raise _cannot_load(folder, f"{name} is missing") from None
    except (ValueError, OSError) as error:
        raise _cannot_load(folder, f"{name} cannot be read as JSON ({error})") from None


def json_object(data: bytes) -> dict[str, Any]:
    """Raises `ValueError` for anything else, and for nesting that recursive code cannot take."""
    too_deep = ValueError(f"it is nested over {MAX_JSON_DEPTH} levels deep")
    try:
        content = json.loads(data)
    except RecursionError:
        raise too_deep from None
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    level: list[Any] = [content]
    for _ in range(MAX_JSON_DEPTH):
        children = (it.values() if isinstance(it, dict) else it for it in level)
        level = [it for values in children for it in values if isinstance(it, dict | list)]
    if level:
        raise too_deep
    return content


def digest(content: object, characters: int = 16) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:characters]


def _stamp(path: Path) -> object:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _cannot_load(folder: Path, cause: str) -> StartupError:
    return StartupError(f"cannot load the model in {folder}: {cause}")
