"""What every route does with a call: reads its body, and finds its adapters, its id and trace."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from aiohttp import web

from common.errors import invalid_field
from common.rpc import checked_traceparent
from common.server.host import REQUEST_ID
from common.server.http_body import BodyReader
from common.server.http_errors import HttpError
from prefill_server.grpc_api.inference import InferenceService
from prefill_server.openai_api import schemas

T = TypeVar("T")
B = TypeVar("B", bound=schemas.Body)


class Offload(Protocol):
    async def __call__(self, work: Callable[[], T], /, more_bytes: int = 0) -> T:
        """`more_bytes` is what the work reads besides the body."""


class HttpCalls:
    def __init__(self, inference: InferenceService) -> None:
        self.inference, self._bodies = inference, BodyReader()

    async def read(self, request: web.Request, body_type: type[B]) -> tuple[B, Offload]:
        """Returns the body, and what runs further work on it: a thread, if the body is large."""

        async def offload(work: Callable[[], T], /, more_bytes: int = 0) -> T:
            return await self.inference.inputs.offload_if_large(size + more_bytes, work)

        async with self._bodies.read(request) as data:
            size = len(data)
            body = await offload(partial(body_type.parse, data))
        self.adapter(body.model)
        body.model = body.model or self.inference.model_info().model
        return body, offload

    def adapters(self, body: schemas.Body, count: int) -> list[str]:
        """The adapter of each of `count` prompts, from `model` or `lora_path`."""
        from_model, names = self.adapter(body.model), body.lora_path or [None]
        if len(names) not in (1, count):
            raise invalid_field(f"lora_path must be one name, or one for each of {count} prompts")
        adapters = {name: self.adapter(name or "", field="lora_path") for name in set(names)}
        if from_model and any(name and it != from_model for name, it in adapters.items()):
            raise invalid_field("model and lora_path name different adapters")
        return [adapters[name] or from_model for name in names] * (count // len(names))

    def adapter(self, name: str, field: str = "model") -> str:
        """The adapter that a name selects, or "" for the base model. Others are a 404."""
        model = self.inference.model_info()
        if name in ("", model.model):
            return ""
        for adapter in (name, name.removeprefix(f"{model.model}:")):  # SGLang writes model:adapter.
            if adapter in model.adapters:
                return adapter
        known = ", ".join([model.model, *model.adapters])
        quoted = name[: schemas.MAX_QUOTED_CHARACTERS]
        message = f"the model {quoted!r} is not served here. There is: {known}"
        raise HttpError(404, "model_not_found", message, param=field)


def request_id_of(request: web.Request, body: schemas.GenerationBody) -> str:
    if body.request_id and "X-Request-Id" not in request.headers:
        request[REQUEST_ID] = body.request_id
    return request[REQUEST_ID]


def traceparent_of(request: web.Request) -> str:
    return checked_traceparent(request.headers.get("traceparent", ""))
