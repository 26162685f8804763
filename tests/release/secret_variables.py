"""Checks which environment variables guard the calls of running servers."""

import grpc

from kvrelay.v1 import (
    admin_pb2,
    admin_pb2_grpc,
    decode_pb2,
    decode_pb2_grpc,
    inference_pb2_grpc,
    info_pb2,
)

SECRETS = {
    "KVRELAY_API_KEY": "key-for-clients",
    "KVRELAY_ADMIN_KEY": "key-for-administrators",
    "KVRELAY_NODE_SECRET": "secret-between-roles",
}


def read_secret_variables(prefill, decode):
    """Takes servers that were started with `SECRETS` in their environment."""
    calls = {
        "KVRELAY_API_KEY": {
            "server": prefill,
            "method": lambda channel: inference_pb2_grpc.InferenceServiceStub(channel).GetModelInfo,
            "request": info_pb2.GetModelInfoRequest(),
        },
        "KVRELAY_ADMIN_KEY": {
            "server": prefill,
            "method": lambda channel: admin_pb2_grpc.AdminServiceStub(channel).Resume,
            "request": admin_pb2.ResumeRequest(),
        },
        "KVRELAY_NODE_SECRET": {
            "server": decode,
            "method": lambda channel: decode_pb2_grpc.DecodeServiceStub(channel).GetStatus,
            "request": decode_pb2.GetStatusRequest(),
        },
    }
    return {
        "secret variables": {
            name: {
                "call_with_it": _status(key=SECRETS[name], **call),
                "call_without_it": _status(key=None, **call),
            }
            for name, call in calls.items()
        }
    }


def _status(server, method, request, key):
    metadata = [("authorization", f"Bearer {key}")] if key else []
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            method(channel)(request, metadata=metadata, timeout=60)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"
