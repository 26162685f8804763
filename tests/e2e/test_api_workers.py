"""`--api-workers 2`. The tests share one server, and the last one stops it."""

import contextlib
import json
import subprocess
from http.client import HTTPConnection
from types import SimpleNamespace

import grpc
import psutil
import pytest

from kvrelay.v1 import admin_pb2, phases_pb2
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from kvrelay.v1.info_pb2 import GetServerInfoRequest
from kvrelay.v1.phases_pb2_grpc import PhaseServiceStub
from tests.e2e.servers import (
    KVRELAY,
    Answer,
    all_ready,
    assert_pools_empty,
    fails,
    is_gone,
    wait_for,
)
from tests.models import save_lora

OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def front_ends(server):
    main = psutil.Process(server.process.pid)
    _engine, worker = sorted(main.children(), key=psutil.Process.create_time)[:2]
    return main, worker


def peers_of(process, address):
    port = int(address.rpartition(":")[2])
    return {it.raddr.port for it in process.net_connections() if it.raddr and it.laddr.port == port}


def connect_to(process, address, connect):
    """The kernel picks the worker, so this connects until it picks that one."""
    for _ in range(100):
        before, connection = peers_of(process, address), connect()
        if peers_of(process, address) - before:
            return connection
        connection.close()
    raise AssertionError("this worker takes no connections")


@pytest.fixture(scope="module")
def cluster(start_shared, tiny):
    node = start_shared("decode", tiny, fault="slow")
    limits = ("--max-requests=3", "--max-sessions=1", "--phases")
    server = start_shared("prefill", tiny, f"--decode={node.address}", "--api-workers=2", *limits)
    all_ready(server, node)

    def open_channel():
        grpc.channel_ready_future(
            channel := grpc.insecure_channel(server.address, OPTIONS)
        ).result()
        return channel

    def open_http():
        (connection := HTTPConnection(server.http)).request("GET", "/live")
        connection.getresponse().read()
        return connection

    with contextlib.ExitStack() as opened:
        processes = front_ends(server)
        channels = [
            opened.enter_context(connect_to(it, server.address, open_channel)) for it in processes
        ]
        http = [connect_to(it, server.http, open_http) for it in processes]
        for connection in http:
            opened.callback(connection.close)
        stubs = list(map(InferenceServiceStub, channels))
        yield SimpleNamespace(server=server, node=node, channels=channels, stubs=stubs, http=http)


def request(count=8, prompt="Hi", **fields):
    sampling = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
    return pb.GenerateRequest(prompt=prompt, sampling=sampling, **fields)


def generate(stub, *arguments, **fields):
    return Answer(list(stub.Generate(request(*arguments, **fields), timeout=60)))


def begin(stub, count=3000, **fields):
    next(call := stub.Generate(request(count, **fields), timeout=60))
    return call


def over_http(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    return (response := connection.getresponse()).status, response.read().decode()


def test_every_worker_gives_the_same_answer_and_the_whole_server_s_metrics(cluster):
    first, second = (generate(stub) for stub in cluster.stubs)
    assert (
        first.tokens == second.tokens and first.route.transport == second.route.transport == "ucx"
    )
    body = {"prompt": "Hi", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    for connection in cluster.http:
        answer = json.loads(over_http(connection, "/v1/completions", body)[1])
        assert answer["choices"][0]["text"] == first.text
    assert_pools_empty(cluster.server)
    for connection in cluster.http:
        lines = over_http(connection, "/metrics")[1].splitlines()
        assert "kvrelay_requests_ended_total 4.0" in lines
        assert "kvrelay_first_token_seconds_count 4.0" in lines
        assert "kvrelay_generated_tokens_total 4.0" in lines  # The one engine counts once.
    assert cluster.server.metric("transfer_bytes_total") == 4 * first.route.transferred_bytes


@pytest.mark.parametrize("holder", [0, 1])
def test_an_id_is_in_use_and_can_be_aborted_on_the_other_worker(cluster, holder):
    own, other = cluster.stubs[holder], cluster.stubs[1 - holder]
    call = begin(own, request_id="mine")
    with fails("ALREADY_EXISTS", "REQUEST_ID_IN_USE"):
        generate(other, request_id="mine")
    assert other.Abort(pb.AbortRequest(request_id="mine")).found
    with fails("CANCELLED", "ABORTED"):
        list(call)
    assert not other.Abort(pb.AbortRequest(request_id="mine")).found
    for stub in (other, own, other):  # An id is free as soon as its call has ended.
        generate(stub, 1, request_id="mine")


def test_the_limit_on_requests_and_the_counts_cover_both_workers(cluster):
    calls = [begin(cluster.stubs[worker]) for worker in (0, 1, 1)]
    for stub in cluster.stubs:
        with fails("RESOURCE_EXHAUSTED", "QUEUE_FULL", "limit of 3"):
            generate(stub)
    infos = [stub.GetServerInfo(GetServerInfoRequest()) for stub in cluster.stubs]
    assert [it.requests_running + it.requests_loading for it in infos] == [3, 3]
    assert infos[0].server == infos[1].server and cluster.server.metric("requests_running") == 3
    for call in calls:
        call.cancel()
    assert_pools_empty(cluster.server, cluster.node)


def test_a_session_s_turns_may_come_to_either_worker(cluster):
    first, second = cluster.stubs
    session = second.OpenSession(pb.OpenSessionRequest()).session_id
    with fails("RESOURCE_EXHAUSTED", "TOO_MANY_SESSIONS"):
        first.OpenSession(pb.OpenSessionRequest())
    turns = [generate(it, prompt="Hello" * 4, session_id=session) for it in (second, first, second)]
    sizes = [it.usage.prompt_tokens for it in turns]
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] == 20 + 8
    assert second.CloseSession(pb.CloseSessionRequest(session_id=session)).found
    with fails("NOT_FOUND", "UNKNOWN_SESSION"):
        generate(second, session_id=session)


def test_a_stored_response_is_found_on_the_other_worker(cluster):
    body = {"input": "Hi", "max_output_tokens": 2}
    for own, other in (cluster.http, cluster.http[::-1]):
        created = json.loads(text := over_http(own, "/v1/responses", body)[1])
        assert over_http(other, f"/v1/responses/{created['id']}") == (200, text)
        assert (
            over_http(other, "/v1/responses", body | {"previous_response_id": created["id"]})[0]
            == 200
        )


def test_a_handle_from_one_worker_decodes_on_the_other(cluster):
    phases = list(map(PhaseServiceStub, cluster.channels))
    for first, second in (phases, phases[::-1]):
        handle = first.Prefill(phases_pb2.PrefillRequest(request=request())).handle
        messages = [it.response for it in second.Decode(phases_pb2.DecodeRequest(handle=handle))]
        assert Answer(messages).tokens == generate(cluster.stubs[0]).tokens
        with fails("NOT_FOUND", "UNKNOWN_HANDLE"):
            list(second.Decode(phases_pb2.DecodeRequest(handle=handle)))


def test_an_adapter_is_usable_on_both_workers_once_it_has_loaded(cluster, tiny, tmp_path):
    admin = AdminServiceStub(cluster.channels[1])
    admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name="a", path=save_lora(tmp_path, tiny)))
    assert over_http(cluster.http[1], "/v1/completions", {"prompt": "Hi", "model": "a"})[0] == 200
    second, first = (generate(stub, adapter="a") for stub in cluster.stubs[::-1])
    assert first.tokens == second.tokens != generate(cluster.stubs[1]).tokens
    call = begin(cluster.stubs[1], adapter="a")
    with fails("FAILED_PRECONDITION", "ADAPTER_IN_USE"):
        admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="a"))
    call.cancel()
    admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="a"))
    assert over_http(cluster.http[1], "/v1/models/a")[0] == 404


def test_every_worker_knows_of_a_pause_and_the_log_names_its_caller(cluster):
    (admin := AdminServiceStub(cluster.channels[1])).Pause(admin_pb2.PauseRequest())
    reports = [over_http(connection, "/health/deep") for connection in cluster.http]
    admin.Resume(admin_pb2.ResumeRequest())
    assert reports == [(200, "paused, so no token was asked for\n")] * 2
    assert "generated a token" in over_http(cluster.http[1], "/health/deep")[1]
    assert ", for ipv" in cluster.server.log.read_text()


def test_the_port_for_forwarded_calls_takes_no_others(cluster):
    main = front_ends(cluster.server)[0]
    public = {int(it.rpartition(":")[2]) for it in (cluster.server.address, cluster.server.http)}
    (port,) = {it.laddr.port for it in main.net_connections() if it.status == "LISTEN"} - public
    with (
        grpc.insecure_channel(f"127.0.0.1:{port}", OPTIONS) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        AdminServiceStub(channel).Pause(admin_pb2.PauseRequest(), timeout=10)
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_second_server_cannot_share_the_ports(cluster, tiny):
    for flag, address in (("--port", cluster.server.address), ("--http-port", cluster.server.http)):
        ports = ["--port=0", "--http-port=0", f"{flag}={address.rpartition(':')[2]}"]
        command = [KVRELAY, "prefill", f"--model={tiny}", "--api-workers=2", *ports]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode == 1 and f"({flag}): address already in use" in result.stderr


def test_a_drain_finishes_both_workers_streams_and_refuses_new_ones(cluster):
    server, calls = cluster.server, [begin(stub, 200) for stub in cluster.stubs]
    children = psutil.Process(server.process.pid).children()
    server.process.terminate()
    for connection, stub in zip(cluster.http, cluster.stubs, strict=True):
        wait_for(lambda: over_http(connection, "/ready")[1] == "draining\n")  # noqa: B023
        with fails("UNAVAILABLE", "DRAINING"):
            generate(stub)
    assert [list(call)[-1].usage.completion_tokens for call in calls] == [200, 200]
    assert server.process.wait(30) == 0
    wait_for(lambda: all(map(is_gone, children)))
    assert "crash report" not in server.log.read_text()


@pytest.mark.slow
def test_a_worker_s_death_ends_the_server_with_a_report(start, tiny):
    all_ready(server := start("prefill", tiny, "--local-only", "--api-workers=2"))
    children = psutil.Process(server.process.pid).children()
    front_ends(server)[1].kill()
    assert server.process.wait(30) == 1
    assert "API worker 1 exited with -9" in server.log.read_text()
    wait_for(lambda: all(map(is_gone, children)))
