"""A stand-in for the client, so that commands run without a server."""

import os
from dataclasses import dataclass

import grpc
import pytest
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2

from cli.generate import commands
from common.addresses import Address
from kvrelay.completion import Completion
from kvrelay.errors import DETAILS_KEY, ERROR_DOMAIN, typed
from kvrelay.fields import generate_request
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.info_pb2 import GetModelInfoResponse, GetServerInfoResponse


@dataclass
class Status:
    name: str
    reason: str

    def code(self):
        return grpc.StatusCode[self.name]

    def details(self):
        return "the server's words"

    def trailing_metadata(self):
        detail = any_pb2.Any()
        reason = f"ERROR_REASON_{self.reason}"
        detail.Pack(error_details_pb2.ErrorInfo(reason=reason, domain=ERROR_DOMAIN))
        return [(DETAILS_KEY, status_pb2.Status(details=[detail]).SerializeToString())]


class FakeClient:
    """Answers with the input in capitals. The hooks `before` and `midway` get it, and may raise."""

    def __init__(self):
        self.requests, self.why_not_ready = [], ""
        self.before = self.midway = lambda text: None

    @staticmethod
    def error(code, reason="UNSPECIFIED"):
        return typed(Status(code, reason))

    def model_info(self):
        return GetModelInfoResponse(model="fake", has_chat_template=True, adapters=["lora"])

    def server_info(self):
        return GetServerInfoResponse(why_not_ready=self.why_not_ready)

    def generate(self, **fields):
        self.requests.append(request := generate_request(fields))
        text = request.chat.messages[-1].content if request.chat.messages else request.prompt
        self.before(text)
        yield pb.GenerateResponse(text=text[:2].upper(), token_ids=[1])
        self.midway(text)
        yield pb.GenerateResponse(
            text=text[2:].upper(),
            token_ids=[2],
            finish_reason=pb.FINISH_REASON_STOP,
            usage={"completion_tokens": 2},
        )

    def complete(self, **fields):
        return Completion.of(self.generate(**fields))

    def close(self, *_):
        pass

    def __enter__(self):
        return self

    __exit__ = close


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("KVRELAY_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def client(monkeypatch):
    fake = FakeClient()
    monkeypatch.setattr(commands, "connect", lambda values: (fake, Address("fake", 1)))
    return fake
