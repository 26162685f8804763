"""Turns images into tokens and embeddings, with transformers' processor and vision tower."""

import hashlib
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers import AutoConfig, AutoProcessor

from engine.models.checkpoint import Checkpoint

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 6000 * 6000
# Pillow warns at its limit, and refuses an image of twice that. A check after opening would come
# too late for a GIF, whose frame is allocated as it is opened.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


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
        for prefix, module in (("vision_model", self._tower), ("connector", self._connector)):
            for name, weight in module.state_dict().items():
                weight.copy_(checkpoint.tensor(f"model.{prefix}.{name}", *weight.shape))
            module.eval().to(device, self._dtype)
        settings = self._processor.image_processor.to_json_string()
        self._identity = f"{checkpoint.weights_digest()} {self._dtype} {settings}".encode()

    def digest(self, data: bytes) -> bytes:
        """The image's cache key. It covers the vision tower, which the fingerprint does not."""
        return hashlib.sha256(self._identity + data).digest()

    def tokens(self, data: bytes) -> list[int]:
        """The image's placeholder tokens, with `image_token` wherever an embedding goes."""
        tokens: list[int] = self._process(data)["input_ids"][0].tolist()
        return tokens

    @torch.inference_mode()
    def embed(self, data: bytes) -> NDArray[np.float32]:
        rows = []
        for tile in self._process(data)["pixel_values"][0]:  # one by one, to bound the memory
            states = self._tower(tile[None].to(self._device, self._dtype)).last_hidden_state
            rows.append(self._connector(states)[0].float().cpu())
        return torch.cat(rows).numpy()

    def _process(self, data: bytes) -> Any:
        try:
            with Image.open(io.BytesIO(data), formats=FORMATS) as image:
                upright = ImageOps.exif_transpose(image)
            return self._processor(
                text=self._processor.image_token,
                images=[upright],
                add_special_tokens=False,
                return_tensors="pt",
            )
        except Image.DecompressionBombError:
            raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
        except Exception as error:  # Each decoder has errors of its own.
            raise ValueError(str(error)) from None
