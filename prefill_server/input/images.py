"""Puts a conversation's images into its prompt, and has each encoded once."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from common.errors import RequestFailure, invalid_field
from engine.messages import InputEmbeddings
from kvrelay.v1 import errors_pb2 as errors

if TYPE_CHECKING:
    from engine.models.vision import Vision

MAX_IMAGES = 16
REMEMBERED_BYTES = 256 << 20  # of embeddings, since each turn of a chat sends its images again
REMEMBERED_TOKEN_LISTS = 256


@dataclass(frozen=True)
class PromptImage:
    data: bytes
    digest: bytes
    places: list[int]  # in the prompt, one for each embedding


class Images:
    def __init__(self, vision: "Vision | None", max_wait_s: float) -> None:
        self._vision, self._max_wait_s = vision, max_wait_s
        self._turn, self._thread = asyncio.Lock(), ThreadPoolExecutor(1, "vision")
        self._encoded: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()
        self._tokens: dict[bytes, list[int]] = {}  # Counting them means resizing the image.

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
        """Replaces the template's token for each image. It is slow, so call it on a thread."""
        vision = self._vision
        assert vision
        if (marks := tokens.count(vision.image_token)) != len(images):
            raise invalid_field(
                f"chat has {len(images)} images, but its text has the image token {marks} times"
            )
        expanded: list[int] = []
        prompt_images: list[PromptImage] = []
        for token in tokens:
            if token != vision.image_token:
                expanded.append(token)
                continue
            digest = vision.digest(data := images[len(prompt_images)])
            try:
                own = self._tokens.get(digest) or self._remember(digest, vision.tokens(data))
            except ValueError as error:
                raise invalid_field(
                    f"image {len(prompt_images) + 1} cannot be used: {error}"
                ) from None
            places = [at for at, it in enumerate(own, len(expanded)) if it == token]
            prompt_images.append(PromptImage(data, digest, places))
            expanded += own
        return expanded, prompt_images

    async def embed(
        self, prompt_images: Sequence[PromptImage], offset: int
    ) -> list[InputEmbeddings]:
        """`offset` counts the tokens that have been put before the prompt."""
        given = []
        for image in prompt_images:
            if (rows := self._encoded.get(image.digest)) is None:
                rows = await self._encode(image)
            self._encoded.move_to_end(image.digest)
            for _, run in groupby(enumerate(image.places), lambda pair: pair[1] - pair[0]):
                (first, place), *rest = run
                given.append(InputEmbeddings(offset + place, rows[first : first + 1 + len(rest)]))
        return given

    def _remember(self, digest: bytes, tokens: list[int]) -> list[int]:
        if len(self._tokens) >= REMEMBERED_TOKEN_LISTS:
            self._tokens.clear()
        self._tokens[digest] = tokens
        return tokens

    async def _encode(self, image: PromptImage) -> NDArray[np.float32]:
        assert self._vision
        try:
            await asyncio.wait_for(self._turn.acquire(), self._max_wait_s)
        except TimeoutError:
            message = f"the image's turn did not come within {self._max_wait_s:g} s (--max-wait)"
            raise RequestFailure(errors.ERROR_REASON_WAITED_TOO_LONG, message) from None
        try:
            if (rows := self._encoded.get(image.digest)) is None:
                work = self._thread.submit(self._vision.embed, image.data)
                rows = await asyncio.wrap_future(work)
                while sum(it.nbytes for it in self._encoded.values()) > REMEMBERED_BYTES:
                    self._encoded.popitem(last=False)
                self._encoded[image.digest] = rows
            return rows
        finally:
            self._turn.release()
