"""Whatever is in a request, a server under a memory cap answers it or refuses it, and goes on."""

import http.client
import json
import random
import re
import resource
import sys
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import pytest

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.anthropic_api.schemas import CountTokensBody, MessagesBody
from prefill_server.openai_api import schemas
from prefill_server.responses_api.schemas import ResponsesBody
from tests.e2e.limits import shapes
from tests.e2e.servers import all_ready, assert_pools_empty

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("any_request"),
    pytest.mark.skipif(sys.platform != "linux", reason="it caps a running process with prlimit"),
]

HEADROOM_BYTES = 600 << 20  # for one request, the allocators' free lists and new threads' stacks
ASK = [{"role": "user", "content": "a"}]
PROCESSOR = Path(__file__).parents[3] / "examples/no_repeats.py"


@dataclass
class Route:
    path: str
    body_type: type
    body: dict
    examples: dict = field(default_factory=lambda: shapes.HTTP_EXAMPLES)
    limits: dict = field(default_factory=dict)  # that differ from other routes' fields of that name

    def fields(self):
        fields = shapes.http_fields(self.body_type)
        if not issubclass(self.body_type, schemas.SingleAnswerBody):
            return fields
        return [
            it for it in fields if it[0][0] not in schemas.GenerationBody.model_fields
        ]  # as in chat

    def send(self, server, body):
        """Returns "" or the refusal."""
        with closing(http.client.HTTPConnection(server.http, timeout=120)) as link:
            link.request("POST", self.path, json.dumps(body).encode())
            status, text = (response := link.getresponse()).status, response.read()
        assert status in (200, 400, 404, 413) and b'"internal"' not in text[-300:], text[-500:]
        if status != 200:
            assert len(text) < 10_000, "a refusal repeats little of the request"
        return "" if status == 200 else json.loads(text)["error"]["message"]


@dataclass
class Call:
    path: str
    body: dict
    examples, limits = shapes.PROTO_EXAMPLES, {}

    def fields(self):
        return list(shapes.proto_fields(getattr(pb, f"{self.path}Request").DESCRIPTOR))

    def send(self, server, body):
        try:
            data = getattr(pb, f"{self.path}Request")(**body).SerializeToString()
        except ValueError:
            return "the field's type cannot hold that"
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        with grpc.insecure_channel(server.address, options) as channel:
            method = channel.unary_stream(f"/kvrelay.v1.InferenceService/{self.path}")
            try:
                assert list(method(data, timeout=120))
            except grpc.RpcError as error:
                too_large = "larger than max" in error.details()
                timed_out = error.code().name == "DEADLINE_EXCEEDED" and body.get("timeout_ms")
                refused = error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND")
                assert refused or too_large or timed_out, error
                return error.details()
        return ""


ENDPOINTS = [
    Route("/v1/chat/completions", schemas.ChatBody, {"messages": ASK, "max_tokens": 2}),
    Route("/v1/completions", schemas.CompletionBody, {"prompt": "a", "max_tokens": 2}),
    Route("/v1/embeddings", schemas.EmbeddingBody, {"input": "a"}),
    Route(
        "/v1/responses",
        ResponsesBody,
        {"input": ASK, "max_output_tokens": 2},
        examples=shapes.RESPONSES_EXAMPLES,
        limits={"input": 1 << 14, "summary": 1 << 15, "output": 1 << 15, "metadata": 16},
    ),
    *(
        Route(
            path,
            body_type,
            {"messages": ASK, "max_tokens": 2},
            examples=shapes.MESSAGES_EXAMPLES,
            limits={"input": 0, "system": 1 << 15, "stop_sequences": 64, "content": 1 << 14},
        )
        for path, body_type in (
            ("/v1/messages", MessagesBody),
            ("/v1/messages/count_tokens", CountTokensBody),
        )
    ),
    Route("/tokenize", schemas.TokenizeBody, {"messages": ASK}),
    Route("/detokenize", schemas.DetokenizeBody, {"tokens": [5]}),
    Call("Generate", {"prompt": "a", "sampling": {"max_tokens": 2}}),
    Call("Embed", {"inputs": [{"prompt": "a"}]}),
    Call("Tokenize", {"prompt": "a"}),
    Call("Detokenize", {"token_ids": [5]}),
    Call("Abort", {}),
    Call("OpenSession", {}),
    Call("CloseSession", {}),
]
each_endpoint = pytest.mark.parametrize("endpoint", ENDPOINTS, ids=lambda it: it.path)


@pytest.fixture(scope="module")
def server(start_shared, tiny):
    flags = ["--kv-blocks=2048", f"--logits-processor=no_repeats={PROCESSOR}:ban_recent"]
    decode = start_shared("decode", tiny, *flags)
    flags += [
        f"--decode={decode.address}",
        "--response-store-size=4MB",
    ]  # The store has its own limit.
    prefill = start_shared("prefill", tiny, *flags)
    all_ready(prefill, decode)
    for endpoint in ENDPOINTS:
        assert not endpoint.send(prefill, endpoint.body)
    for pid in (prefill.process.pid, decode.process.pid):
        status = Path(f"/proc/{pid}/status").read_text()
        cap = (int(re.search(r"VmData:\s+(\d+)", status)[1]) << 10) + HEADROOM_BYTES
        resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
    yield prefill
    all_ready(prefill, decode)
    assert_pools_empty(prefill, decode)


@each_endpoint
def test_each_list_and_string_at_its_limit_and_ten_times_past_it(server, endpoint):
    for path, kind in endpoint.fields():
        if kind not in shapes.DEFAULT_SIZES:
            continue
        limit = shapes.limit_of(path, kind)
        if kind != "string":
            limit = endpoint.limits.get(path[-1], limit)
        size, refusals = limit or shapes.DEFAULT_SIZES[kind], []
        for factor in (1, 10):
            print(path, kind, factor * size)
            value = shapes.sized(path, kind, factor * size, endpoint.examples)
            body = shapes.with_value(endpoint.body, path, value, endpoint.examples)
            refusals.append(endpoint.send(server, body))
        assert not limit or (refusals[1] and refusals[1] != refusals[0]), (path, refusals)


@each_endpoint
def test_random_mixes_of_edge_values(server, endpoint):
    choose, fields = random.Random(endpoint.path), endpoint.fields()
    answered = 0
    for _ in range(4 * len(fields)):
        body = endpoint.body
        for path, kind in choose.choices(fields, k=choose.randint(1, 3)):
            value = choose.choice(shapes.EDGES[kind])
            body = shapes.with_value(body, path, value, endpoint.examples)
        print(repr(body)[:1000])
        answered += not endpoint.send(server, body)
    assert answered
