"""Turns images into tokens and embeddings, with transformers' processor and vision tower."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoProcessor

from common.machine import usable_cores
from engine.models.checkpoint import Checkpoint
from engine.models.image_sandbox import decode_image

MIN_SHRUNK_EDGE = 2048
DECODER_VERSION = 2  # Raise it when a file decodes to other pixels, as decode nodes cache its KV.


class Vision:
    """A bad image raises `ValueError`."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        from transformers.models.idefics3 import modeling_idefics3 as idefics  # slow to import

        checkpoint, config = Checkpoint(folder), AutoConfig.from_pretrained(folder)
        # Most CPUs only emulate 16-bit matmuls.
        self._device, self._dtype = device, dtype if device.type == "cuda" else torch.float32
        try:
            self._processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise checkpoint.error(f"its image processor: {' '.join(str(error).split())}") from None
        self.image_token: int = config.image_token_id
        self.chat_template: str | None = self._processor.chat_template
        self._tower: Any = idefics.Idefics3VisionTransformer._from_config(config.vision_config)
        self._connector: Any = idefics.Idefics3Connector(config)
        for module in (self._tower, self._connector):
            module.eval().to(device, self._dtype)
        tensors, self.tower_digest = self.read_weights(checkpoint)
        for name, weight in self.weights().items():
            weight.copy_(tensors.pop(name))
        # It covers the tower, which the fingerprint does not. New weights replace it.
        self.identity = self.identity_with(self.tower_digest)
        edge = self._processor.image_processor.size.get("longest_edge") or 0
        self._longest_edge = max(edge, MIN_SHRUNK_EDGE)
        self._decoders = threading.Semaphore(max(1, usable_cores() // 2))

    def weights(self) -> dict[str, torch.Tensor]:
        """By their names in a checkpoint."""
        return {
            f"model.{prefix}.{name}": weight
            for prefix, module in (("vision_model", self._tower), ("connector", self._connector))
            for name, weight in module.state_dict().items()
        }

    def read_weights(self, checkpoint: Checkpoint) -> tuple[dict[str, torch.Tensor], str]:
        """An unread checkpoint's counterparts of `weights`, in host memory, and their digest."""
        tensors = {
            name: checkpoint.tensor(name, *weight.shape).to(weight.dtype, copy=True)
            for name, weight in self.weights().items()
        }
        return tensors, checkpoint.weights_digest()

    def identity_with(self, tower_digest: str) -> bytes:
        settings = self._processor.image_processor.to_json_string()
        return f"{tower_digest} {self._dtype} {DECODER_VERSION} {settings}".encode()

    def tokens(self, data: bytes) -> list[int]:
        """The image's placeholder tokens, with `image_token` wherever an embedding goes."""
        tokens: list[int] = self._split(data)["input_ids"][0]
        return tokens

    @torch.inference_mode()
    def embed(self, data: bytes) -> NDArray[np.float32]:
        rows = []
        for tile in self._split(data)["pixel_values"][0]:  # one by one, to bound the memory
            pixels = self._processor.image_processor(
                tile,
                do_resize=False,
                do_image_splitting=False,
                input_data_format="channels_first",
                return_tensors="pt",
            )["pixel_values"][0]
            states = self._tower(pixels.to(self._device, self._dtype)).last_hidden_state
            rows.append(self._connector(states)[0].float().cpu())
        return torch.cat(rows).numpy()

    def _split(self, data: bytes) -> Any:
        """The image's tokens, and its tiles. These are left as bytes, which take less memory."""
        with self._decoders:
            return self._processor(
                text=self._processor.image_token,
                images=[decode_image(data, self._longest_edge)],
                add_special_tokens=False,
                do_rescale=False,
                do_normalize=False,
                do_pad=False,
            )
