"""The calls of `InferenceService`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from common.errors import RequestFailure, invalid_field
from common.rpc import MESSAGE_LIMIT_BYTES, failures_as_status, traceparent_of
from common.server.grpc_writer import WriteBehind
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import info_pb2 as info
from kvrelay.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from prefill_server.generation import GenerateHandler
from prefill_server.grpc_api.embed import embed
from prefill_server.input import validation
from prefill_server.input.prompt import (
    MAX_TOKENIZED,
    PromptProcessor,
    SessionHistory,
    preprocessing_cost,
)
from prefill_server.output.responses import Sink

DEFAULT_SESSION_TTL_MS = 300_000
DETOKENIZE_SLICE = 1 << 14

ServerInfo = Callable[[], Awaitable[info.GetServerInfoResponse]]


@dataclass(frozen=True, kw_only=True)
class InferenceService:
    generation: GenerateHandler
    inputs: PromptProcessor
    server_name: str
    model_info: Callable[[], info.GetModelInfoResponse]
    server_info: ServerInfo

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_InferenceServiceServicer_to_server(self, server)
        return ["kvrelay.v1.InferenceService"]

    async def Generate(self, message: pb.GenerateRequest, context: Any) -> None:
        async with failures_as_status(context), WriteBehind(context.write) as writer:
            await self.generation.run(
                message,
                time_remaining_s=context.time_remaining(),
                traceparent=traceparent_of(context),
                sink=Sink(writer.write, flush=writer.flush),
            )

    async def Abort(self, message: pb.AbortRequest, context: Any) -> pb.AbortResponse:
        failure = RequestFailure(errors.ERROR_REASON_ABORTED, "the request was aborted")
        async with failures_as_status(context):
            found = await self.generation.request_table.ids.end(message.request_id, failure)
        return pb.AbortResponse(found=found)

    async def OpenSession(
        self, message: pb.OpenSessionRequest, context: Any
    ) -> pb.OpenSessionResponse:
        async with failures_as_status(context):
            salt = validation.max_length(
                "cache_salt", message.cache_salt, validation.MAX_SALT_CHARACTERS
            )
            validation.enforce(
                [salt, validation.in_range("ttl_ms", message.ttl_ms, 0, validation.DAY_MS)]
            )
            self.generation.request_table.refuse_if_draining()
            ttl_s = (message.ttl_ms or DEFAULT_SESSION_TTL_MS) / 1000
            session_id = await self.generation.sessions.open(message.cache_salt, ttl_s)
        return pb.OpenSessionResponse(session_id=session_id, server=self.server_name)

    async def CloseSession(
        self, message: pb.CloseSessionRequest, context: Any
    ) -> pb.CloseSessionResponse:
        async with failures_as_status(context):
            found = await self.generation.sessions.close(message.session_id)
        return pb.CloseSessionResponse(found=found)

    async def Embed(self, message: pb.EmbedRequest, context: Any) -> pb.EmbedResponse:
        async with failures_as_status(context):
            return await embed(message, self.generation, traceparent_of(context))

    async def Tokenize(self, message: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with failures_as_status(context):
            return await self.tokenize(message)

    async def Detokenize(
        self, message: pb.DetokenizeRequest, context: Any
    ) -> pb.DetokenizeResponse:
        async with failures_as_status(context):
            text = await self.detokenize(message.token_ids, message.keep_special_tokens)
        return pb.DetokenizeResponse(text=text)

    async def GetModelInfo(
        self, message: info.GetModelInfoRequest, context: Any
    ) -> info.GetModelInfoResponse:
        return self.model_info()

    async def GetServerInfo(
        self, message: info.GetServerInfoRequest, context: Any
    ) -> info.GetServerInfoResponse:
        async with failures_as_status(context):
            return await self.server_info()

    # The OpenAI routes call these two as well.

    async def tokenize(self, message: pb.TokenizeRequest) -> pb.TokenizeResponse:
        special = message.add_special_tokens or not message.HasField("add_special_tokens")

        def work() -> pb.TokenizeResponse:
            if not message.WhichOneof("input"):
                raise invalid_field("one of prompt and chat is required")
            limit = max(self.inputs.limit, MAX_TOKENIZED)
            prompt = self.inputs.encode(
                message, history=SessionHistory(), add_special_tokens=special, limit=limit
            )
            return pb.TokenizeResponse(token_ids=prompt.token_ids)

        return await self.inputs.offload_if_large(preprocessing_cost(message), work)

    async def detokenize(self, ids: Sequence[int], keep_special: bool) -> str:
        decode = self.inputs.tokenizer.decode_without_gil

        def work() -> str:
            count = validation.in_range(
                "the number of ids", len(ids), 0, validation.MAX_DETOKENIZED
            )
            validation.enforce([count])
            tokens: list[int] = []
            size = 0
            for start in range(0, len(ids), DETOKENIZE_SLICE):
                self.inputs.check_ids("token_ids", part := ids[start : start + DETOKENIZE_SLICE])
                tokens += part
                if len(ids) > DETOKENIZE_SLICE:  # A token can be a hundred characters.
                    size += len(decode(list(part), keep_special).encode())
                if size > MESSAGE_LIMIT_BYTES:
                    raise invalid_field(f"the text would be over {MESSAGE_LIMIT_BYTES:,} bytes")
            return decode(tokens, keep_special)

        return await self.inputs.offload_if_large(len(ids), work)
