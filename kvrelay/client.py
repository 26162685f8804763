"""The blocking client."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, as_completed
from typing import Any, Literal, Self, Unpack, cast, overload

import grpc

from kvrelay._attempts import MAX_CONCURRENCY, READY_POLL_S, Resumable, Servers
from kvrelay.completion import Completion
from kvrelay.errors import Error, error_details, error_reason, retry_delay, typed
from kvrelay.fields import (
    Input,
    Pooling,
    RequestFields,
    embed_request,
    generate_request,
    input_fields,
)
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import info_pb2 as info

__all__ = ["Client", "error_details", "error_reason", "retry_delay"]


class Client:
    """Sends requests to one or more prefill servers, round robin. It is thread-safe.

    If a server fails or is too busy, the call resumes on the next one, until `resume_within`
    seconds pass with no new message. The default is 30 with several addresses, and 0 with one.
    A call that gives up raises `RequestError` or `ServerError`. `credentials`, from
    `grpc.ssl_channel_credentials`, turn TLS on.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        resume_within: float | None = None,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._servers = Servers(
            address,
            resume_within=resume_within,
            api_key=api_key,
            credentials=credentials,
            grpc_module=grpc,
        )
        self._threads = ThreadPoolExecutor(MAX_CONCURRENCY, thread_name_prefix="kvrelay")
        self._submitted: set[Future[Completion]] = set()

    def wait_until_ready(self, timeout: float = 300.0) -> None:
        """Returns once any of the servers takes requests, or raises `TimeoutError`."""
        deadline = time.monotonic() + timeout
        while True:
            for stub in self._servers.stubs:
                try:
                    why = stub.GetServerInfo(info.GetServerInfoRequest(), timeout=1).why_not_ready
                except grpc.RpcError as error:
                    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                        raise typed(error) from None
                    why = error.details() or error.code().name
                if not why:
                    return
            if time.monotonic() > deadline:
                raise TimeoutError(f"no server was ready within {timeout:g} s: {why}")
            time.sleep(READY_POLL_S)

    def generate(
        self, *, timeout: float | None = None, **fields: Unpack[RequestFields]
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams the answer to a `GenerateRequest` with these fields; messages may be dicts.

        Closing the iterator, or dropping it, cancels the request.
        """
        yield from self._stream(generate_request(fields), timeout, on_call=lambda _: None)

    def complete(
        self, *, timeout: float | None = None, **fields: Unpack[RequestFields]
    ) -> Completion:
        """Waits for the whole answer."""
        return Completion.of(self.generate(timeout=timeout, **fields))

    def submit(
        self, *, timeout: float | None = None, **fields: Unpack[RequestFields]
    ) -> Future[Completion]:
        """Starts a request in the background. Cancelling the future cancels the request."""
        return self._submit(generate_request(fields), timeout)

    @overload
    def complete_batch(
        self,
        requests: Iterable[RequestFields],
        *,
        timeout: float | None = None,
        return_errors: Literal[False] = False,
        **shared: Unpack[RequestFields],
    ) -> list[Completion]: ...

    @overload
    def complete_batch(
        self,
        requests: Iterable[RequestFields],
        *,
        timeout: float | None = None,
        return_errors: bool,
        **shared: Unpack[RequestFields],
    ) -> list[Completion | Error]: ...

    def complete_batch(
        self,
        requests: Iterable[RequestFields],
        *,
        timeout: float | None = None,
        return_errors: bool = False,
        **shared: Unpack[RequestFields],
    ) -> list[Completion] | list[Completion | Error]:
        """Runs requests concurrently, each with its own fields overriding the shared ones.

        The answers are in the requests' order. The first failure cancels the rest and is raised.
        With `return_errors`, a failed request's `Error` stands in place of its answer instead.
        """
        messages = [generate_request(shared, fields) for fields in requests]
        futures = [self._submit(message, timeout) for message in messages]
        try:
            for future in as_completed(futures):
                if not (return_errors and isinstance(future.exception(), Error)):
                    future.result()
        finally:
            for future in futures:
                future.cancel()
        return [cast(Error | None, it.exception()) or it.result() for it in futures]

    @contextlib.contextmanager
    def session(self, *, ttl: float = 300.0, cache_salt: str = "") -> Iterator[str]:
        """Opens a session and yields its id. Its requests all go to the server that holds it."""
        request = pb.OpenSessionRequest(ttl_ms=round(1000 * ttl), cache_salt=cache_salt)
        opened, stub = self._call("OpenSession", request, timeout=10.0)
        self._servers.note_session(opened.session_id, stub)
        try:
            yield opened.session_id
        finally:
            self._servers.forget_session(opened.session_id)
            with contextlib.suppress(grpc.RpcError):  # The session will expire, or already has.
                stub.CloseSession(pb.CloseSessionRequest(session_id=opened.session_id), timeout=10)

    def embed(
        self,
        inputs: Sequence[Input],
        *,
        pooling: Pooling = "mean",
        normalize: bool = True,
        cache_salt: str = "",
        adapter: str = "",
        timeout: float | None = None,
    ) -> list[list[float]]:
        request = embed_request(
            inputs, pooling=pooling, normalize=normalize, cache_salt=cache_salt, adapter=adapter
        )
        return [list(it.values) for it in self._call("Embed", request, timeout)[0].embeddings]

    def tokenize(
        self, given: Input, *, add_special_tokens: bool = True, timeout: float | None = None
    ) -> list[int]:
        """Takes text or chat messages."""
        request = pb.TokenizeRequest(**input_fields(given), add_special_tokens=add_special_tokens)
        return list(self._call("Tokenize", request, timeout)[0].token_ids)

    def detokenize(
        self, ids: Sequence[int], *, keep_special_tokens: bool = False, timeout: float | None = None
    ) -> str:
        request = pb.DetokenizeRequest(token_ids=ids, keep_special_tokens=keep_special_tokens)
        return str(self._call("Detokenize", request, timeout)[0].text)

    def model_info(self, *, timeout: float | None = 10.0) -> info.GetModelInfoResponse:
        response, _ = self._call("GetModelInfo", info.GetModelInfoRequest(), timeout)
        return cast(info.GetModelInfoResponse, response)

    def server_info(self, *, timeout: float | None = 10.0) -> info.GetServerInfoResponse:
        """Describes one server: the next in round-robin order."""
        response, _ = self._call("GetServerInfo", info.GetServerInfoRequest(), timeout)
        return cast(info.GetServerInfoResponse, response)

    def abort(self, request_id: str, *, timeout: float | None = 10.0) -> bool:
        """Stops a running request. False if no server had one with that id."""
        request, failure = pb.AbortRequest(request_id=request_id), None
        for stub in self._servers.stubs:
            try:
                if stub.Abort(request, timeout=timeout).found:
                    return True
            except grpc.RpcError as error:
                failure = error
        if failure:
            raise typed(failure)
        return False

    def close(self) -> None:
        """Cancels whatever still runs."""
        self._servers.is_closed = True
        for future in list(self._submitted):
            future.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for channel in self._servers.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: Any, timeout: float | None) -> tuple[Any, Any]:
        """The response, and the stub that gave it."""
        attempts = self._servers.attempts(timeout)
        while True:
            try:
                stub = attempts.stub
                return getattr(stub, method)(request, timeout=attempts.timeout), stub
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(error))

    def _stream(
        self, request: pb.GenerateRequest, timeout: float | None, on_call: Callable[[Any], object]
    ) -> Iterator[pb.GenerateResponse]:
        attempts = self._servers.attempts(timeout, request.session_id)
        answer = Resumable(request, attempts)
        while True:
            on_call(call := attempts.stub.Generate(request, timeout=attempts.timeout))
            try:
                yield from filter(answer.take, call)
                return
            except grpc.RpcError as error:
                if answer.finished:  # Every message arrived; only the final status was lost.
                    return
                time.sleep(attempts.pause_after(error))
            finally:
                call.cancel()

    def _submit(self, request: pb.GenerateRequest, timeout: float | None) -> Future[Completion]:
        future = Future[Completion]()

        def run() -> None:
            def on_call(call: Any) -> None:
                future.add_done_callback(lambda _: call.cancel())

            with contextlib.suppress(InvalidStateError):  # The future was cancelled meanwhile.
                try:
                    if not future.done():
                        future.set_result(Completion.of(self._stream(request, timeout, on_call)))
                except Exception as error:
                    future.set_exception(error)

        def forget(_: Future[Completion]) -> None:
            self._submitted.discard(future)
            if future.cancelled():
                future.set_running_or_notify_cancel()  # or `as_completed` would wait for ever

        # The future is never marked as running, because a running future cannot be cancelled.
        self._submitted.add(future)
        future.add_done_callback(forget)
        self._threads.submit(run)
        return future
