"""Servers and fleets under real Open MPI, on loopback."""

import contextlib
import os
import shutil
import subprocess

import grpc
import pytest

import kvrelay
from kvrelay.v1 import admin_pb2, admin_pb2_grpc
from tests.e2e.servers import KVRELAY, free_port, wait_for
from tests.models import true_logits

MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo"

pytestmark = [
    pytest.mark.tensor_parallel,
    pytest.mark.skipif(not (shutil.which("mpirun") or "CI" in os.environ), reason="needs mpirun"),
]


@contextlib.contextmanager
def mpirun(*arguments, stdout=None):
    command = [*MPIRUN.split(), "-x", "GLOO_SOCKET_IFNAME=lo", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout) as job:
        try:
            yield job
        finally:
            job.terminate()


def server(role, tiny, port):
    flags = ["--device=cpu", "--threads=1", "--kv-blocks=64", "--http-port=0"]
    return [KVRELAY, role, f"--model={tiny}", f"--port={port}", *flags]


def ask(tiny, port):
    """Checks an answer. Returns its route, and the prefill server's ranks."""
    prompt, sampling = list(range(3, 43)), {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with kvrelay.Client(f"127.0.0.1:{port}") as client:
        client.wait_until_ready(180)
        answer = client.complete(token_ids={"ids": prompt}, sampling=sampling)
        assert (
            answer.token_ids
            == true_logits(tiny, prompt + answer.token_ids)[39:-1].argmax(1).tolist()
        )
        return answer.route, client.model_info().tensor_parallel


def drain(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        admin_pb2_grpc.AdminServiceStub(channel).Drain(admin_pb2.DrainRequest())


def test_two_ranks_are_one_server_that_meets_at_master_addr(tiny):
    port, meeting = free_port(), ["-x", "MASTER_ADDR=127.0.0.1", "-x", f"MASTER_PORT={free_port()}"]
    with mpirun(*meeting, "-n", 2, *server("prefill", tiny, port), "--local-only") as job:
        assert ask(tiny, port)[1] == 2
        drain(port)
        assert job.wait(30) == 0


def test_one_line_starts_a_split_fleet(tiny, capfd):
    front, back = free_port(), free_port()
    prefill = ["-n", 1, *server("prefill", tiny, front), f"--decode=127.0.0.1:{back}"]
    with mpirun(*prefill, ":", "-n", 2, *server("decode", tiny, back)) as job:
        route, ranks = ask(tiny, front)
        assert (route.decode_node, route.transport, ranks) == (f"127.0.0.1:{back}", "ucx", 1)
        drain(front)
        drain(back)
        assert job.wait(30) == 0
    assert capfd.readouterr().out.count("decode listening") == 1


def test_a_tensor_parallel_size_of_1_makes_each_task_a_server(tiny, tmp_path):
    line = ["-n", 2, *server("decode", tiny, 0), "--tensor-parallel=1"]
    with (path := tmp_path / "printed").open("w") as printed, mpirun(*line, stdout=printed):
        wait_for(lambda: path.read_text().count("listening") == 2)
