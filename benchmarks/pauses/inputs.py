"""The costly inputs. Each is built before it is timed, and sending it returns the outcome."""

import contextlib
import http.client
import json
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import psutil

from benchmarks.servers import Server
from common.addresses import Address
from kvrelay.v1 import inference_pb2 as pb

API_KEY = "only-for-this-benchmark"
AMBIGUOUS_GRAMMAR = 'start: e\ne: e "+" e | e "*" e | /[0-9]/'
IDLE_SOCKETS, IDLE_S = 300, 2
FREEZE_S = 20
TIMEOUT_S = 120

Send = Callable[[], str]


@dataclass(frozen=True)
class Caller:
    server: Server

    def post(self, path: str, body: bytes, headers: dict[str, str]) -> str:
        host = self.server.url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(host, timeout=TIMEOUT_S)) as connection:
            with contextlib.suppress(ConnectionError):  # A refusal may not wait for the whole body.
                connection.request("POST", path, body, headers)
            response = connection.getresponse()
            response.read()
            return str(response.status)

    @contextlib.contextmanager
    def stream(self, method: str, message: bytes) -> Iterator[Any]:
        """Yields the call, whose responses are left undecoded."""
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        with grpc.insecure_channel(self.server.target, options) as channel:
            call = channel.unary_stream(f"/kvrelay.v1.InferenceService/{method}")
            yield call(message, TIMEOUT_S, metadata=[("authorization", f"Bearer {API_KEY}")])

    def generate(self, message: bytes) -> str:
        with self.stream("Generate", message) as call:
            with contextlib.suppress(grpc.RpcError):
                for _ in call:
                    pass
            return str(call.code().name)


def costly_inputs(server: Server, *, second: Server) -> dict[str, Send]:
    """`second` is another prefill server on the same decode node."""
    caller = Caller(server)

    def post(path: str, **body: object) -> Send:
        headers = {"Authorization": f"Bearer {API_KEY}"}
        return partial(caller.post, path, json.dumps(body, separators=(",", ":")).encode(), headers)

    def generate(**fields: Any) -> Send:
        return partial(caller.generate, pb.GenerateRequest(**fields).SerializeToString())

    batch = partial(post, "/v1/completions", prompt=["a"] * 2048, max_tokens=1)
    chat = partial(post, "/v1/chat/completions", max_tokens=1)
    seeded = {"temperature": 1, "seed": 1}
    grammar = seeded | {"grammar": AMBIGUOUS_GRAMMAR}
    resumed = [{"token_ids": _tokenize(caller, "1+" * 450)}]
    return {
        "2,048 prompts, 20,000 logit_bias entries": batch(
            logit_bias=dict.fromkeys(range(20_000), 1)
        ),
        "2,048 prompts, a 1 MB stop": batch(stop="a" * 1_000_000),
        '/detokenize, a million "1"s': post("/detokenize", tokens=["1"] * 1_000_000),
        "/detokenize, a million ids": post("/detokenize", tokens=[100] * 1_000_000),
        "a million empty parts, HTTP": chat(messages=[{"role": "user", "content": [{}] * 10**6}]),
        "a million empty parts, gRPC": generate(
            chat={"messages": [{"role": "user", "parts": [{}] * 10**6}]}
        ),
        "490,000 messages, HTTP": chat(messages=[{"role": "user", "content": "a"}] * 490_000),
        "490,000 messages, gRPC": generate(
            chat={"messages": [{"role": "user", "content": "a"}] * 490_000}
        ),
        "16,384 messages, the limit": chat(messages=[{"role": "user", "content": "a"}] * 16_384),
        "a 15 MB message, HTTP": chat(messages=[{"role": "user", "content": "a" * 15_000_000}]),
        "a 15 MB message, gRPC": generate(
            chat={"messages": [{"role": "user", "content": "a" * 15_000_000}]}
        ),
        "gzip of 8 GB, no API key": partial(
            caller.post, "/v1/completions", _gzip_of_zeros(8 << 30), {"Content-Encoding": "gzip"}
        ),
        f"{IDLE_SOCKETS} idle sockets": partial(_hold_sockets, caller),
        "an ambiguous grammar, resumed at 900 tokens": generate(
            prompt="Sum:", sampling=grammar | {"max_tokens": 904}, resume=resumed
        ),
        "an ambiguous grammar, n=128": generate(
            prompt="Sum:", sampling=grammar | {"max_tokens": 8, "n": 128}
        ),
        "no grammar, n=128, for comparison": generate(
            prompt="Sum:", sampling=seeded | {"max_tokens": 8, "n": 128}
        ),
        "a prefill server frozen during raw_logits": partial(_freeze, Caller(second)),
    }


def _tokenize(caller: Caller, text: str) -> list[int]:
    request = pb.TokenizeRequest(prompt=text, add_special_tokens=False)
    with caller.stream("Tokenize", request.SerializeToString()) as call:
        return list(pb.TokenizeResponse.FromString(next(call)).token_ids)


def _gzip_of_zeros(size: int) -> bytes:
    """Repeats one deflate block, which is much faster than compressing it all."""
    deflate, zeros = zlib.compressobj(wbits=31), bytes(16 << 20)
    first, block = (deflate.compress(zeros) + deflate.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + block * (size // len(zeros) - 1)


def _hold_sockets(caller: Caller) -> str:
    """The outcome is that of a new gRPC call, made while the sockets are open."""
    address = Address.parse(caller.server.url.removeprefix("http://"))
    with contextlib.ExitStack() as sockets:
        for _ in range(IDLE_SOCKETS):
            sockets.enter_context(socket.create_connection((address.host, address.port)))
        time.sleep(IDLE_S)
        request = pb.GenerateRequest(prompt="a", sampling={"max_tokens": 1})
        return caller.generate(request.SerializeToString())


def _freeze(caller: Caller) -> str:
    """The outcome says whether the stream goes on after the freeze."""
    sampling = {"max_tokens": 2000, "n": 4, "raw_logits": True, "ignore_eos": True}
    request = pb.GenerateRequest(prompt="a", sampling=sampling)
    process = psutil.Process(caller.server.pid)
    with caller.stream("Generate", request.SerializeToString()) as call:
        for _ in range(20):
            next(call)
        process.suspend()
        try:
            time.sleep(FREEZE_S)
        finally:
            process.resume()
        return "goes on" if next(call) else "ends"
