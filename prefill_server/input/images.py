"""Expands a chat's image placeholders, and runs the vision encoder behind an LRU cache."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from common.errors import RequestFailure, invalid_field
from engine.messages import InputEmbeddings
from kvrelay.v1 import errors_pb2 as errors

MAX_IMAGES = 16
MAX_CACHED_EMBEDDING_BYTES = 256 << 20  # Each turn of a chat sends its images again.
MAX_CACHED_TOKEN_LISTS = 256


class Vision(Protocol):
    """As `engine.models.vision.Vision`."""

    image_token: int
    chat_template: str | None
    identity: bytes

    def tokens(self, data: bytes) -> list[int]: ...

    def embed(self, data: bytes) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class PromptImage:
    data: bytes
    digest: bytes
    positions: list[int]  # in the prompt, one for each embedding


class ImageProcessor:
    def __init__(self, vision: Vision | None, max_wait_s: float) -> None:
        self._vision, self._max_wait_s = vision, max_wait_s
        self._encoder_lock, self._thread = asyncio.Lock(), ThreadPoolExecutor(1, "vision")
        self._embedding_cache: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()
        # Cached, since computing an image's tokens resizes it.
        self._token_cache: dict[bytes, list[int]] = {}

    def check_count(self, count: int) -> None:
        if count and not self._vision:
            raise RequestFailure(
                errors.ERROR_REASON_UNSUPPORTED_FIELD, "this model takes no images"
            )
        if count > MAX_IMAGES:
            raise invalid_field(f"chat has {count} images, and the limit is {MAX_IMAGES}")

    def expand(
        self, tokens: list[int], images: Sequence[bytes]
    ) -> tuple[list[int], list[PromptImage]]:
        """Expands each placeholder into its image's tokens. Slow: call it off the event loop."""
        vision = self._vision
        assert vision
        if (placeholders := tokens.count(vision.image_token)) != len(images):
            raise invalid_field(
                f"chat has {len(images)} images, but its text has the image token "
                f"{placeholders} times"
            )
        expanded: list[int] = []
        prompt_images: list[PromptImage] = []
        for token in tokens:
            if token != vision.image_token:
                expanded.append(token)
                continue
            digest = hashlib.sha256(vision.identity + (data := images[len(prompt_images)])).digest()
            try:
                image_tokens = self._token_cache.get(digest) or self._cache_tokens(
                    digest, vision.tokens(data)
                )
            except ValueError as error:
                raise _unusable(len(prompt_images) + 1, error) from None
            positions = [at for at, it in enumerate(image_tokens, len(expanded)) if it == token]
            prompt_images.append(PromptImage(data=data, digest=digest, positions=positions))
            expanded += image_tokens
        return expanded, prompt_images

    async def embed(
        self, prompt_images: Sequence[PromptImage], offset: int
    ) -> list[InputEmbeddings]:
        """`offset` is the number of virtual tokens that precede the prompt."""
        embeddings = []
        for number, image in enumerate(prompt_images, 1):
            if (rows := self._embedding_cache.get(image.digest)) is None:
                try:
                    rows = await self._encode(image)
                except ValueError as error:  # Decoding it again can meet a limit that it was near.
                    raise _unusable(number, error) from None
            self._embedding_cache.move_to_end(image.digest)
            for _, run in groupby(enumerate(image.positions), lambda pair: pair[1] - pair[0]):
                (first, position), *rest = run
                embeddings.append(
                    InputEmbeddings(offset + position, rows[first : first + 1 + len(rest)])
                )
        return embeddings

    def _cache_tokens(self, digest: bytes, tokens: list[int]) -> list[int]:
        if len(self._token_cache) >= MAX_CACHED_TOKEN_LISTS:
            self._token_cache.clear()
        self._token_cache[digest] = tokens
        return tokens

    async def _encode(self, image: PromptImage) -> NDArray[np.float32]:
        assert self._vision
        try:
            await asyncio.wait_for(self._encoder_lock.acquire(), self._max_wait_s)
        except TimeoutError:
            message = f"the image's turn did not come within {self._max_wait_s:g} s (--max-wait)"
            raise RequestFailure(errors.ERROR_REASON_WAITED_TOO_LONG, message) from None
        try:
            if (rows := self._embedding_cache.get(image.digest)) is None:
                work = self._thread.submit(self._vision.embed, image.data)
                rows = await asyncio.wrap_future(work)
                while (
                    sum(it.nbytes for it in self._embedding_cache.values())
                    > MAX_CACHED_EMBEDDING_BYTES
                ):
                    self._embedding_cache.popitem(last=False)
                self._embedding_cache[image.digest] = rows
            return rows
        finally:
            self._encoder_lock.release()


def _unusable(number: int, error: ValueError) -> RequestFailure:
    return invalid_field(f"image {number} cannot be used: {error}")
