"""Connections, bodies and bytes that no client library would send."""

import contextlib
import gzip
import http.client
import json
import socket
import struct
import zlib
from pathlib import Path

import grpc
import pytest

from common.addresses import Address
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.e2e.servers import all_ready, ask, fails, wait_for

TEXT, GENERATE = "/v1/completions", "/kvrelay.v1.InferenceService/Generate"
SHORT = {"prompt": "a", "max_tokens": 2}
NO_PROXY = [("grpc.enable_http_proxy", 0)]


@pytest.fixture(scope="module")
def decode(start_shared, tiny):
    return start_shared("decode", tiny, "--log-requests")


@pytest.fixture(scope="module")
def server(start_shared, tiny, decode):
    """Its hard limit on descriptors is low too, so it cannot raise its way out."""
    few_descriptors = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
    flags = [f"--decode={decode.address}", "--log-requests"]
    prefill = start_shared("prefill", tiny, *flags, within=few_descriptors)
    all_ready(prefill, decode)
    return prefill


def connect(address):
    parsed = Address.parse(address)
    return socket.create_connection((parsed.host, parsed.port), timeout=60)


def post(server, body, path=TEXT, **headers):
    with contextlib.closing(http.client.HTTPConnection(server.http, timeout=60)) as link:
        link.request("POST", path, body, {k.replace("_", "-"): v for k, v in headers.items()})
        response = link.getresponse()
        return response.status, json.load(response)


def call_raw(server, method, data):
    with grpc.insecure_channel(server.address, NO_PROXY) as channel:
        return list(channel.stream_stream(method)(iter([data]), timeout=60))


async def test_idle_sockets_past_the_descriptor_limit_leave_both_ports_working(server):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(connect(server.http)) for _ in range(300)]
        for half_sent in sockets[:10]:
            half_sent.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n")
        assert server.post(TEXT, SHORT)[0] == 200
        assert len((await ask(server, "a")).tokens) == 8
        with contextlib.suppress(ConnectionResetError):
            assert sockets[10].recv(1) == b""
    assert "Too many open files" not in server.log.read_text()


def test_idle_grpc_sockets_leave_the_http_port_working(server):
    with contextlib.ExitStack() as held:
        for _ in range(300):
            held.enter_context(connect(server.address))
        assert server.post(TEXT, SHORT)[0] == 200
    wait_for(lambda: len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) < 100)


@pytest.mark.slow
def test_connections_that_stop_half_way_are_closed(server):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
    with contextlib.ExitStack() as held:
        silent, half_head, half_body = (held.enter_context(connect(server.http)) for _ in range(3))
        silent_grpc = held.enter_context(connect(server.address))
        half_head.sendall(head)
        half_body.sendall(head + b'Content-Length: 100\r\n\r\n{"prompt"')
        assert silent.recv(1) == half_head.recv(1) == b""
        answer = half_body.makefile("rb").read()
        assert answer.startswith(b"HTTP/1.1 408") and b"after 9 bytes" in answer
        assert len(silent_grpc.makefile("rb").read()) < 200  # the server's settings, then EOF


def test_a_compressed_body_is_inflated_only_as_far_as_it_is_read(server):
    assert (
        post(server, gzip.compress(json.dumps(SHORT).encode()), Content_Encoding="gzip")[0] == 200
    )
    deflate = zlib.compressobj(wbits=31)
    first, block = (
        deflate.compress(bytes(16 << 20)) + deflate.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    bomb = first + block * 500  # 8 GB of zeros
    for path, status in ((TEXT, 413), ("/v1/other", 404), ("/live", 404)):
        with contextlib.closing(http.client.HTTPConnection(server.http, timeout=60)) as link:
            link.request("POST", path, bomb, {"Content-Encoding": "gzip"})
            response = link.getresponse()
            assert (response.status, response.will_close) == (status, True)


def test_many_large_bodies_at_once_are_refused_but_a_small_one_is_read(server):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 16000001\r\n\r\n"
    with contextlib.ExitStack() as held:
        for _ in range(16):
            held.enter_context(connect(server.http)).sendall(head + b" " * 16_000_000)
        padded = json.dumps(SHORT).encode().ljust(16_000_000)
        wait_for(lambda: post(server, padded)[0] == 429)
        assert server.post(TEXT, SHORT)[0] == 200
    wait_for(lambda: post(server, padded)[0] == 200)


@pytest.mark.parametrize(
    "data",
    [b"\xff\xff\xff", b"\x0a\x02\xff\xfe", b"\x0a\x7fshort", b"\x30\x01" * 40_000 + b"\x0a\x7f"],
    ids=["garbage", "not UTF-8", "cut short", "long and cut short"],
)
def test_an_undecodable_message_is_refused_by_every_kind_of_call(server, decode, data):
    for target, method, name in (
        (server, GENERATE, "kvrelay.v1.GenerateRequest"),
        (server, "/kvrelay.v1.InferenceService/Abort", "kvrelay.v1.AbortRequest"),
        (server, "/grpc.health.v1.Health/Check", "HealthCheckRequest"),
        (server, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", "Reflection"),
        (decode, "/kvrelay.v1.DecodeService/Relay", "kvrelay.v1.RelayRequest"),
    ):
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", "is not a valid", name):
            call_raw(target, method, data)


def test_a_message_of_a_million_parts_is_refused_before_it_is_decoded(server):
    request = pb.GenerateRequest(chat={"messages": [{"role": "user", "parts": [{}] * 1_000_000}]})
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "262,144 fields", "in parts"):
        call_raw(server, GENERATE, request.SerializeToString())


def test_a_traceparent_that_is_not_text_is_refused(server):
    status, answer = post(server, json.dumps(SHORT), traceparent=b"00-\xff\xfe")
    assert (status, answer["error"]["message"][:19]) == (400, "traceparent must be")
    headers = {
        b":method": b"POST",
        b":scheme": b"http",
        b":path": GENERATE.encode(),
        b":authority": b"a",
        b"te": b"trailers",
        b"content-type": b"application/grpc",
        b"traceparent": b"00-\xff\xfe",
    }
    message = pb.GenerateRequest(prompt="a", sampling={"max_tokens": 2}).SerializeToString()
    with connect(server.address) as link:
        link.sendall(http2_request(headers, b"\0" + struct.pack(">I", len(message)) + message))
        received = b""
        while b"grpc-status" not in received or b"traceparent must be" not in received:
            received += (data := link.recv(4096))
            assert data, received


def http2_request(headers, body):
    """gRPC's own clients refuse to send such metadata."""

    def frame(kind, flags, stream, payload):
        return (
            struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload
        )

    literals = b"".join(b"\0%c%b%c%b" % (len(k), k, len(v), v) for k, v in headers.items())
    settings, head, data = frame(4, 0, 0, b""), frame(1, 4, 1, literals), frame(0, 1, 1, body)
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + head + data


async def test_a_request_id_cannot_forge_a_log_line(server, decode):
    forged = "x\n2031-01-01 ERROR forged\x1b[2J\x9b\u2028\r"
    await ask(server, "a", request_id=forged)
    assert not server.call(InferenceServiceStub, "Abort", pb.AbortRequest(request_id=forged)).found
    for each in (server, decode):
        escaped = r"request x\n2031-01-01 ERROR forged\x1b[2J\x9b\u2028\r: "
        wait_for(lambda: escaped in each.log.read_text())  # noqa: B023
        assert "\n2031" not in each.log.read_text() and "\x1b" not in each.log.read_text()
