"""`make test-ray`: a fleet on a real Ray cluster of two machines, which are network namespaces."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import kvrelay
from tests.e2e.servers import KVRELAY, is_gone, wait_for
from tests.endurance.network import SWITCH, add_host, make_switch
from tests.engine.steps import random_prompts

HEAD = f"{SWITCH}:6379"
SAMPLING = {"max_tokens": 150, "seed": 1, "ignore_eos": True}

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(900)]


@contextlib.contextmanager
def ray_node(host, interface, *flags, within=()):
    command = [sys.executable, "-m", "tests.endurance.ray_start", "start", "--block"]
    command += [
        f"--node-ip-address={host}",
        "--disable-usage-stats",
        "--object-store-memory=80000000",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": interface}
    with subprocess.Popen(
        [*within, *command, *flags], env=environment, stdout=subprocess.PIPE
    ) as node:
        try:
            assert any(b"Ray runtime started" in line for line in node.stdout)
            yield psutil.Process(node.pid)
        finally:
            kill_machine(psutil.Process(node.pid))


def kill_machine(node):
    for process in (node, *node.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def ranks_on(node, role):
    running = (it for it in node.children(recursive=True) if not is_gone(it))
    return [it for it in running if it.cmdline()[3:5] == ["kvrelay", role]]


@pytest.fixture(scope="module")
def head():
    make_switch()
    subprocess.check_call(["mount", "-t", "sysfs", "sysfs", "/sys"])  # where UCX finds interfaces
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        variables = {"RAY_USAGE_STATS_ENABLED": "0", "UCX_TCP_BRIDGE_ENABLE": "y", "no_proxy": "*"}
        variables |= {"RAY_TMPDIR": folder, "PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "passive"}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        for name, value in variables.items():
            patch.setenv(name, value)
        flags = ["--head", "--num-cpus=4", "--include-dashboard=false", "--no-monitor"]
        with ray_node(SWITCH, "switch", *flags) as node:
            yield node


def test_no_request_fails_as_the_fleet_grows_loses_a_rank_and_a_machine_and_shrinks(head, tiny):
    (namespace, host), done, routes = add_host(1), threading.Event(), []

    def second_machine():
        within = ["ip", "netns", "exec", namespace]
        return ray_node(host, "eth0", f"--address={HEAD}", "--num-cpus=2", within=within)

    def keep_asking(prompt):
        with kvrelay.Client(fleet.prefill[0]) as client:  # With one address, it never retries.
            request = {"token_ids": {"ids": prompt}, "sampling": SAMPLING}
            expected = client.complete(**request, local_only=True).token_ids
            while not done.is_set():
                answer = client.complete(**request)
                assert answer.token_ids == expected
                routes.append(answer.route)

    def serves_on(count):
        """Waits until that many nodes are ready, and each has answered since."""
        wait_for(lambda: len(fleet.decode) == count, timeout_s=180)
        start = len(routes)

        def has_answered():
            for client in clients:
                assert not client.done(), client.result()
            return {route.decode_node for route in routes[start:]} >= set(fleet.decode)

        wait_for(has_answered, timeout_s=120)

    flags = {"tensor_parallel": 2, "kv_blocks": 256, "balancer": "round-robin", "log": sys.stdout}
    with (
        kvrelay.serve(tiny, launcher="ray", ray_address=HEAD, **flags) as fleet,
        ThreadPoolExecutor(3) as threads,
        contextlib.ExitStack() as at_end,
    ):
        at_end.callback(done.set)
        clients = [threads.submit(keep_asking, it) for it in random_prompts(0, [5, 40, 200])]
        serves_on(1)
        with second_machine() as second:
            fleet.scale(decode_nodes=2)
            serves_on(2)
            assert len(ranks_on(second, "decode")) == 2 and fleet.decode[1].startswith(host)
            ranks_on(head, "decode")[1].kill()
            wait_for(lambda: len(fleet.decode) == 1)
            serves_on(2)
        wait_for(lambda: len(fleet.decode) == 1, timeout_s=120)
        with second_machine() as second:
            serves_on(2)
            fleet.scale(decode_nodes=1)
            serves_on(1)
            wait_for(lambda: not ranks_on(second, "decode"))
        done.set()
        assert [client.result() for client in clients] == [None] * 3
        with kvrelay.Client(addresses := fleet.prefill.copy()) as client:
            ranks_on(head, "prefill")[0].kill()
            wait_for(lambda: not fleet.prefill)
            wait_for(lambda: fleet.prefill == addresses, timeout_s=120)
            assert client.complete(prompt="a", sampling=SAMPLING).route.disaggregated
        remaining = ranks_on(head, "prefill") + ranks_on(head, "decode")
    print(len(routes), "requests,", sum(route.failovers for route in routes), "failovers")
    assert {route.transport for route in routes} == {"ucx"} and len(remaining) == 4
    assert any(route.failovers for route in routes)
    wait_for(lambda: all(map(is_gone, remaining)))


def test_mistakes_are_named(head):
    with (
        pytest.raises(kvrelay.StartError, match="server did not start"),
        kvrelay.serve("/no/such/model", launcher="ray", ray_address=HEAD),
    ):
        pass
    for address, words in ((HEAD, "no fleet named 'kvrelay'"), (f"{SWITCH}:1", "refused")):
        command = [KVRELAY, "scale", "--decode-nodes=2", f"--ray-address={address}"]
        assert words in subprocess.run(command, capture_output=True, text=True).stderr
