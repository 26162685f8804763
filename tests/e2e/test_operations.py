"""Servers with every operator feature on: mutual TLS, keys, file discovery, traces, JSON logs."""

import contextlib
import http.client
import json
import os
import re
import shutil
import ssl
import subprocess
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import trustme
import yaml
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

import kvrelay
from common.server.http_probes import ROUTES
from kvrelay.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from tests.e2e.servers import HTTP, KVRELAY, all_ready, fails, free_port, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
KEYS = {"API_KEY": "s3cret-client", "ADMIN_KEY": "s3cret-admin", "NODE_SECRET": "s3cret-node"}
ENVIRONMENT = {f"KVRELAY_{name}": key for name, key in KEYS.items()}
SHORT = {"max_tokens": 8, "ignore_eos": True, "temperature": 0}


def bearer(name):
    return [("authorization", f"Bearer {KEYS.get(name, name)}")]


@pytest.fixture(scope="module")
def cluster(start_shared, tiny, tmp_path_factory):
    folder, authority, spans = tmp_path_factory.mktemp("cluster"), trustme.CA(), []

    def issue(*names):
        identity = authority.issue_cert("127.0.0.1", "nodes.test", *names)
        identity.cert_chain_pems[0].write_to_path(folder / "cert")
        identity.private_key_pem.write_to_path(folder / "key")

    def export(request, _):
        for resource in request.resource_spans:
            (name,) = (
                a.value.string_value
                for a in resource.resource.attributes
                if a.key == "service.name"
            )
            spans.extend((name, span) for scope in resource.scope_spans for span in scope.spans)
        return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(
        SimpleNamespace(Export=export), collector
    )
    endpoint = f"--otlp-endpoint=http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    issue()
    authority.cert_pem.write_to_path(folder / "ca")
    (folder / "api-keys").write_bytes(b"\xef\xbb\xbfs3cret-client\r\n\r\nother")
    identity = [f"--tls-cert={folder}/cert", f"--tls-key={folder}/key"]
    flags = [
        *identity,
        f"--tls-client-ca={folder}/ca",
        endpoint,
        "--kv-blocks=512",
        "--log-requests",
    ]
    flags += ["--log-format=json", "--log-level=debug", "--summary-interval=0.5"]
    quick_export = {"OTEL_BSP_SCHEDULE_DELAY": "100", "no_grpc_proxy": "127.0.0.1"}
    options = {"environment": ENVIRONMENT | quick_export}
    decode = start_shared(
        "decode", tiny, *flags, "--advertise-host=localhost", fault="slow", **options
    )
    reach = [
        f"--tls-ca={folder}/ca",
        "--tls-server-name=nodes.test",
        f"--decode=file:{folder}/nodes",
    ]
    own = [f"--api-key-file={folder}/api-keys", "--max-connection-age=1", "--phases"]
    prefill = start_shared("prefill", tiny, *flags, *reach, *own, **options)
    spare = start_shared("decode", tiny, *flags, "--transport=grpc", fault="slow", **options)
    wait_for(lambda: "None has been discovered" in prefill.get("/ready")[1])
    (folder / "nodes").write_text(decode.address)
    all_ready(prefill, decode, spare)
    credentials = grpc.ssl_channel_credentials(
        *((folder / it).read_bytes() for it in ("ca", "key", "cert"))
    )

    def channel(server, *options):
        own_connection = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.secure_channel(server.address, credentials, [*own_connection, *options])

    def client(key=KEYS["API_KEY"]):
        return kvrelay.Client(prefill.address, api_key=key, credentials=credentials)

    def run(*arguments, **changes):
        command = [KVRELAY, *arguments, *identity, reach[0]]
        environment = os.environ | ENVIRONMENT | changes
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    yield SimpleNamespace(**locals())
    collector.stop(0)
    assert not any("s3cret" in server.log.read_text() for server in (prefill, decode, spare))


class WithKey(grpc.StreamStreamClientInterceptor):
    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=bearer("ADMIN_KEY")), requests)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_every_method_and_route_is_closed_without_its_credential(cluster, role):
    server, closed = getattr(cluster, role), 0
    opens = {"Inference": "API_KEY", "Phase": "ADMIN_KEY", "Admin": "ADMIN_KEY"}
    with cluster.channel(server) as channel:
        database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, WithKey()))
        pool = DescriptorPool(database)
        for service in map(pool.FindServiceByName, database.get_services()):
            right = {opens.get(service.name.removesuffix("Service"), "NODE_SECRET")}
            if service.name == "ServerReflection":
                right = {"ADMIN_KEY", "API_KEY" if role == "prefill" else "NODE_SECRET"}
            for method in service.methods if service.name != "Health" else ():
                call = channel.stream_stream(f"/{service.full_name}/{method.name}")
                for metadata in [[], bearer("s3cret"), *map(bearer, KEYS.keys() - right)]:
                    with fails("UNAUTHENTICATED", "UNAUTHENTICATED"):
                        next(call(iter([]), metadata=metadata, timeout=10))
                closed += 1
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )
    assert closed == {"prefill": 25, "decode": 22}[role]
    assert set(ROUTES) == {"/live", "/ready", "/health", "/health/deep", "/metrics"}
    assert [server.get(path)[0] for path in ROUTES] == [200] * len(ROUTES)
    for path in ("/", "/v1/models", "/tokenize"):
        assert server.get(path)[0] == {"prefill": 403, "decode": 404}[role]


def test_the_openai_routes_need_tls_a_certificate_and_a_key(cluster):
    def models(key, certified=True):
        context = ssl.create_default_context(cafile=cluster.folder / "ca")
        if certified:
            context.load_cert_chain(cluster.folder / "cert", cluster.folder / "key")
        connection = http.client.HTTPSConnection(cluster.prefill.http, context=context, timeout=30)
        with contextlib.closing(connection):
            connection.request("GET", "/v1/models", headers={"Authorization": f"Bearer {key}"})
            return (response := connection.getresponse()).status, json.load(response)

    assert models(KEYS["API_KEY"])[1]["data"][0]["id"] == cluster.tiny
    for key in ("", "wr\xf6ng", KEYS["ADMIN_KEY"], KEYS["NODE_SECRET"]):
        status, body = models(key)
        assert (status, body["error"]["code"]) == (401, "invalid_api_key")
    with pytest.raises(OSError):
        models(KEYS["API_KEY"], certified=False)


def test_a_caller_needs_mutual_tls_and_a_rotated_certificate_is_served_at_once(cluster):
    anonymous = grpc.ssl_channel_credentials((cluster.folder / "ca").read_bytes())
    for credentials in (None, anonymous):
        client = kvrelay.Client(cluster.prefill.address, api_key="other", credentials=credentials)
        with client, pytest.raises(kvrelay.ServerError):
            client.model_info()

    def check():
        with cluster.channel(
            cluster.prefill, ("grpc.ssl_target_name_override", "new.test")
        ) as channel:
            return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())

    with pytest.raises(grpc.RpcError):
        check()
    cluster.issue("new.test")
    assert check().status == 1


def test_api_keys_are_reloaded_when_their_file_changes(cluster):
    def opens(key):
        with cluster.client(key) as client:
            try:
                return bool(client.model_info().model)
            except kvrelay.RequestError:
                return False

    assert (opens("other"), opens("third")) == (True, False)
    (cluster.folder / "api-keys").write_text("s3cret-client\nthird\n")
    wait_for(lambda: opens("third"))
    assert not opens("other")


def test_a_request_has_one_trace_and_its_id_in_both_logs_without_its_text(cluster):
    trace_id, parent_id = os.urandom(16), os.urandom(8)
    metadata = [*bearer("API_KEY"), ("traceparent", f"00-{trace_id.hex()}-{parent_id.hex()}-01")]
    sampling = SHORT | {"max_tokens": 250}  # runs longer than --max-connection-age
    request = inference_pb2.GenerateRequest(request_id="mine", prompt="private", sampling=sampling)
    with cluster.channel(cluster.prefill) as channel:
        list(inference_pb2_grpc.InferenceServiceStub(channel).Generate(request, metadata=metadata))

    def traced():
        found = {(name, it.name): it for name, it in cluster.spans if it.trace_id == trace_id}
        return len(found) == 9 and found

    spans = wait_for(traced)
    whole, lease = (
        spans["kvrelay-prefill", "kvrelay.request"],
        spans["kvrelay-decode", "kvrelay.lease"],
    )
    assert (whole.parent_span_id, lease.parent_span_id) == (parent_id, whole.span_id)
    assert spans["kvrelay-prefill", "transfer"].parent_span_id == whole.span_id
    for server in (cluster.prefill, cluster.decode):
        lines = [
            json.loads(line) for line in server.log.read_text().splitlines() if line[:1] == "{"
        ]
        (last,) = (it for it in lines if it.get("request_id") == "mine" and it["level"] == "info")
        assert last["prompt_tokens"] == "8"
        assert any("1 running, 0 waiting" in line["message"] for line in lines)
        assert "private" not in server.log.read_text()


def test_status_shows_the_fleet_and_a_profile_its_threads(cluster):
    port = f"--port={cluster.prefill.address.rpartition(':')[2]}"
    with cluster.client() as client:  # Its last poll may have seen an earlier test's request.
        wait_for(lambda: client.server_info().decode_nodes[0].free_blocks == 512)
    table, as_json = cluster.run("status", port), cluster.run("status", port, "--json")
    assert re.search(
        rf"decode +{cluster.decode.address} +0 +0/512 +ucx tcp/lo +ready", table.stdout
    )
    assert json.loads(as_json.stdout)["info"]["decode_nodes"][0]["total_blocks"] == 512
    assert cluster.run("generate", "Hi", port, "--max-tokens=2").returncode == 0
    assert "needs an API key" in cluster.run("status", port, KVRELAY_API_KEY="").stderr
    with cluster.channel(cluster.decode) as channel:
        request, stub = (
            admin_pb2.ProfileRequest(duration_ms=100),
            admin_pb2_grpc.AdminServiceStub(channel),
        )
        stacks = stub.Profile(request, metadata=bearer("ADMIN_KEY")).folded_stacks
    assert re.search(r"^engine;.*engine\.engine\.Engine\._run \d+$", stacks, re.MULTILINE)


def test_the_doctor_times_a_transfer_to_each_node_and_says_what_to_change(cluster, tiny):
    nodes = [cluster.decode.address, cluster.spare.address, f"127.0.0.1:{free_port()}"]
    result = cluster.run("doctor", f"--model={tiny}", f"--decode={','.join(nodes)}")
    assert result.returncode == 1
    for pattern in (
        r"ok +lanes: .*tcp/lo",
        rf"{nodes[0]}: fingerprints match; 4.2 MB .* by ucx tcp/lo",
        rf"{nodes[1]}: fingerprints match; 4.2 MB .* by grpc",
        rf"FAIL {nodes[2]}: UNAVAILABLE.*\n +-> check that it runs",
    ):
        assert re.search(pattern, result.stdout), result.stdout + result.stderr
    assert cluster.decode.metric("kv_blocks_used") == 0


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus and promtool")
def test_prometheus_has_every_series_that_the_dashboard_and_the_rules_name(cluster, tmp_path):
    rules, port = DEPLOY / "monitoring/alerts.yaml", free_port()
    subprocess.check_call(["promtool", "check", "rules", rules])
    subprocess.run(
        ["promtool", "check", "metrics"],
        input=cluster.prefill.get("/metrics")[1],
        text=True,
        check=True,
    )
    targets = [
        {"targets": [getattr(cluster, it).http], "labels": {"role": it}}
        for it in ("prefill", "decode")
    ]
    job = {"job_name": "kvrelay", "static_configs": targets, "scrape_interval": "1s"}
    (tmp_path / "config").write_text(
        yaml.dump({"scrape_configs": [job], "rule_files": [str(rules)]})
    )
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    queries = [
        it["expr"].replace("$__rate_interval", "1m") for panel in panels for it in panel["targets"]
    ]
    queries += [rule["expr"] for rule in yaml.safe_load(rules.read_text())["groups"][0]["rules"]]
    queries += re.findall(
        r"query: (.*)", (DEPLOY / "components/autoscaling/scalers.yaml").read_text()
    )

    def ask(query):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with HTTP.open(url) as response:
            return json.load(response)["data"]["result"]

    def scraped():
        try:
            return len(ask("count_over_time(up[1m]) > 1")) == 2
        except OSError:
            return False

    flags = [
        "--config.file=config",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with subprocess.Popen(
        ["prometheus", *flags], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(scraped)
            for query in queries:
                ask(query)
                for selector in re.findall(r"(?:kvrelay_\w+|\bup)(?:\{[^}]*\})?", query):
                    assert ask(selector), selector
        finally:
            server.kill()


def test_the_metrics_count_what_happened(cluster):
    names = ["first_token_seconds_count", "transfer_size_bytes_sum", "prompt_tokens_total"]
    names += ["cached_tokens_total", "transfer_rate_bytes_per_second_count", "requests_ended_total"]
    before = [cluster.prefill.metric(name) for name in names]
    with cluster.client() as client:
        answers = [client.complete(token_ids={"ids": [3] * 40}, sampling=SHORT) for _ in range(2)]
        with pytest.raises(kvrelay.RequestError):
            client.complete(prompt="")
    moved = sum(answer.route.transferred_bytes for answer in answers)
    counted = [cluster.prefill.metric(name) - was for name, was in zip(names, before, strict=True)]
    assert counted == [2, moved, 80, 32, 2, 3]
    assert cluster.prefill.metric("errors_total", reason="invalid_field") == 1


def test_a_stream_moves_off_a_node_that_is_no_longer_listed(cluster):
    with cluster.client() as client:
        sampling = SHORT | {"max_tokens": 600}
        answer = client.submit(prompt="a", sampling=sampling)
        wait_for(lambda: cluster.decode.metric("requests_running") == 1)
        (cluster.folder / "nodes").write_text(cluster.spare.address)
        route = answer.result().route
        assert (route.decode_node, route.transport) == (cluster.spare.address, "grpc")
        assert (route.moves, route.failovers) == (1, 0)
        assert (
            answer.result().text
            == client.complete(prompt="a", sampling=sampling, local_only=True).text
        )
        wait_for(lambda: len(client.server_info().decode_nodes) == 1)
        (cluster.folder / "nodes").write_text(f"{cluster.spare.address}\n{cluster.decode.address}")
        wait_for(lambda: cluster.prefill.metric("decode_nodes_usable") == 2)
