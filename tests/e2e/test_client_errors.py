"""How the Python client reads a cancellation, by who caused it."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import kvrelay
from tests.e2e.servers import all_ready


def test_a_call_that_a_stopping_server_drops_goes_to_the_next_but_a_closed_client_stops(
    start, tiny
):
    all_ready(prefill := start("prefill", tiny, "--local-only", fault="slow"))
    drop = grpc.unary_stream_rpc_method_handler(lambda _, context: context.cancel() or iter(()))
    service = grpc.method_handlers_generic_handler(
        "kvrelay.v1.InferenceService", {"Generate": drop}
    )
    stopping = grpc.server(ThreadPoolExecutor(1), [service])
    address = f"127.0.0.1:{stopping.add_insecure_port('127.0.0.1:0')}"
    stopping.start()
    try:
        with kvrelay.Client([address, prefill.address]) as client:
            assert client.complete(prompt="a", sampling={"max_tokens": 1}).token_ids
            next(answer := client.generate(prompt="a", sampling={"ignore_eos": True}))
        with pytest.raises(kvrelay.RequestError, match="CANCELLED"):
            list(answer)
    finally:
        stopping.stop(None)
