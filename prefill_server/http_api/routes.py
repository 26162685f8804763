"""The table of a prefill server's HTTP routes."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from common.server.http_errors import HttpError
from prefill_server.anthropic_api.routes import MessagesRoutes
from prefill_server.grpc_api.inference import InferenceService
from prefill_server.grpc_api.info import VERSION
from prefill_server.http_api.calls import HttpCalls
from prefill_server.openai_api.routes import OpenAiRoutes
from prefill_server.responses_api.routes import ResponsesRoutes
from prefill_server.responses_api.store import ResponseStore

Handler = Callable[..., Awaitable[web.StreamResponse]]


class HttpRoutes:
    def __init__(self, inference: InferenceService, store: ResponseStore) -> None:
        calls = HttpCalls(inference)
        openai, messages = OpenAiRoutes(calls), MessagesRoutes(calls)
        responses = ResponsesRoutes(calls, store)
        self._exact: dict[str, dict[str, Handler]] = {
            "/v1/chat/completions": {"POST": openai.chat},
            "/v1/completions": {"POST": openai.complete},
            "/v1/embeddings": {"POST": openai.embed},
            "/v1/responses": {"POST": responses.create},
            "/v1/messages": {"POST": messages.create},
            "/v1/messages/count_tokens": {"POST": messages.count_tokens},
            "/tokenize": {"POST": openai.tokenize},
            "/detokenize": {"POST": openai.detokenize},
            "/v1/models": {"GET": openai.models},
            "/version": {"GET": _version},
        }
        # These handlers also take the rest of the path.
        self._by_prefix: dict[str, dict[str, Handler]] = {
            "/v1/models/": {"GET": openai.models},
            "/v1/responses/": {"GET": responses.retrieve, "DELETE": responses.delete},
        }

    async def answer(self, request: web.Request) -> web.StreamResponse:
        handlers, arguments = self._find(request.path.removesuffix("/"))
        if request.method not in handlers:
            raise HttpError(405, "method_not_allowed", f"this route takes {' or '.join(handlers)}")
        return await handlers[request.method](request, *arguments)

    def _find(self, path: str) -> tuple[dict[str, Handler], list[str]]:
        if path in self._exact:
            return self._exact[path], []
        for prefix, handlers in self._by_prefix.items():
            if path.startswith(prefix):
                return handlers, [path.removeprefix(prefix)]
        known = ", ".join(self._exact)
        raise HttpError(404, "unknown_url", f"there is no such route. There are: {known}")


async def _version(request: web.Request) -> web.Response:
    return web.json_response({"version": VERSION})
