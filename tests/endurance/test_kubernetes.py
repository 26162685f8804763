"""`make test-kubernetes`: the manifests on a real control plane, scaled and rolled under load."""

import contextlib
import json
import os
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from kvrelay import Client
from tests.e2e.servers import wait_for
from tests.endurance.cluster import PROGRAMS, Cluster, run_kubelet, service_proxy
from tests.endurance.network import make_switch
from tests.engine.steps import random_prompts

DEPLOY = Path(__file__).parents[2] / "deploy"
OVERLAYS = sorted(path.name for path in (DEPLOY / "overlays").iterdir())
SECRETS = {"KVRELAY_API_KEY": "for-clients", "KVRELAY_NODE_SECRET": "for-nodes"}
SLICES = "/apis/discovery.k8s.io/v1/namespaces/kvrelay/endpointslices"
REQUESTS = [
    {"token_ids": {"ids": prompt}, "sampling": {"max_tokens": 900, "seed": 1, "ignore_eos": True}}
    for prompt in random_prompts(0, [5, 40, 300])
]

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.fail(f"put {', '.join(missing)} on PATH: docs/deployment.md says where to get them")
    make_switch()
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


def kustomization(overlay, folder, components=(), **changes):
    """Writes a user's kustomization on top of `overlay`, and returns its folder."""
    base = {
        "resources": [os.path.relpath(DEPLOY / "overlays" / overlay, folder)],
        "components": [os.path.relpath(DEPLOY / "components" / it, folder) for it in components],
    }
    (folder / "kustomization.yaml").write_text(yaml.dump(base | changes))
    return folder


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_applies_and_its_pods_are_admitted(cluster, overlay, tmp_path):
    cluster.kubectl(
        "apply",
        "--warnings-as-errors",
        "-k",
        kustomization(overlay, tmp_path, namespace=overlay),
        "-n",
        overlay,
    )
    roles = 1 if overlay == "local-only" else 2
    for kind in ("deployments", "poddisruptionbudgets", "networkpolicies"):
        assert len(cluster.kubectl("get", kind, "-o", "name", "-n", overlay).split()) == roles
    wait_for(lambda: len(cluster.api(f"/api/v1/namespaces/{overlay}/pods")["items"]) == 2 * roles)


def test_the_chart_installs_and_upgrades_under_restricted_pod_security(cluster):
    def pods():
        return cluster.api("/api/v1/namespaces/charted/pods")["items"]

    cluster.kubectl("create", "namespace", "charted")
    cluster.kubectl(
        "label", "namespace", "charted", "pod-security.kubernetes.io/enforce=restricted"
    )
    release = ["chat", DEPLOY / "helm/kvrelay", "--namespace=charted"]
    cluster.helm("install", *release)
    wait_for(lambda: len(pods()) == 4)
    cluster.helm("upgrade", *release, "--set=settings.KVRELAY_KV_BLOCKS=512")
    wait_for(lambda: len(pods()) == 6)  # Each role starts its rollout with one more pod.
    cluster.helm("uninstall", "chat", "--namespace=charted")
    assert not cluster.kubectl("get", "deployments,services", "-o", "name", "-n", "charted")


def test_the_components_build(cluster, tmp_path):
    built = cluster.kubectl(
        "kustomize", kustomization("gpu", tmp_path, ["pod-monitor", "autoscaling", "elastic"])
    )
    kinds = Counter(item["kind"] for item in yaml.safe_load_all(built))
    assert (kinds["PodMonitor"], kinds["ScaledObject"], "replicas:" in built) == (1, 2, False)
    assert built.count("--split=elastic") == 1


def test_no_request_fails_through_scaling_rollouts_and_an_api_server_restart(
    cluster, tiny, tmp_path
):
    done, finished, pods, prefills, routes = threading.Event(), threading.Event(), {}, [], []
    settings = [f"KVRELAY_MODEL={tiny}", "KVRELAY_KV_BLOCKS=512", "KVRELAY_THREADS=1"]
    folder = kustomization(
        "cpu",
        tmp_path,
        replicas=[{"name": "kvrelay-decode", "count": 1}],
        configMapGenerator=[{"name": "kvrelay", "behavior": "merge", "literals": settings}],
    )
    cluster.kubectl("apply", "-k", folder)
    literals = [f"--from-literal={name}={value}" for name, value in SECRETS.items()]
    cluster.kubectl("create", "secret", "generic", "kvrelay-secrets", *literals)

    def follow_the_service():
        while not done.wait(0.5):
            with contextlib.suppress(OSError):
                found = cluster.api(f"{SLICES}?labelSelector=kubernetes.io/service-name%3Dkvrelay")
                prefills[:] = [
                    (endpoint["addresses"][0], 50051)
                    for item in found["items"]
                    for endpoint in item["endpoints"] or ()
                    if endpoint["conditions"]["ready"]
                ]

    def keep_asking(request):
        """Uses one channel throughout. With one address, a client neither retries nor resumes."""
        with Client(service, api_key=SECRETS["KVRELAY_API_KEY"]) as client:
            expected = client.complete(**request, local_only=True).token_ids
            while not finished.wait(0.3):
                answer = client.complete(**request, timeout=120)
                assert answer.token_ids == expected
                routes.append(answer.route)

    def settle(role, count):
        """Waits until the role has `count` pods, and every decode node has served a request."""

        def live(pod_role):
            for task in (*load, *background):
                assert not task.done(), task.result()
            return [
                pod
                for name, pod in pods.copy().items()
                if pod_role in name and pod.process.poll() is None
            ]

        cluster.kubectl("rollout", "status", f"deployment/kvrelay-{role}", "--timeout=300s")
        wait_for(lambda: len(live(role)) == count, timeout_s=120)
        seen = len(routes)
        wanted = {f"{pod.host}:50052" for pod in live("decode")}
        wait_for(lambda: live(role) and {it.decode_node for it in routes[seen:]} >= wanted, 120)
        print(f"\n{count} {role}: {len(routes)} answers so far", flush=True)

    def scale_to(count):
        cluster.kubectl("scale", "deployment/kvrelay-decode", f"--replicas={count}")
        settle("decode", count)

    with ThreadPoolExecutor(8) as threads, service_proxy(prefills) as service:
        background = [
            threads.submit(run_kubelet, cluster, pods, done),
            threads.submit(follow_the_service),
        ]
        load = []
        try:
            wait_for(
                lambda: len(prefills) == 2 or (background[0].done() and background[0].result()), 180
            )
            load += [threads.submit(keep_asking, request) for request in REQUESTS]
            scale_to(3)
            scale_to(1)
            cluster.stop("kube-apiserver")
            seen = len(routes)
            wait_for(lambda: len(routes) > seen + 5)
            cluster.start_api_server()
            first_pods = [pod for pod in pods.values() if pod.process.poll() is None]
            for role, count in (("decode", 1), ("prefill", 2)):
                cluster.kubectl("rollout", "restart", f"deployment/kvrelay-{role}")
                settle(role, count)
            assert [pod.process.poll() for pod in first_pods] == [0, 0, 0]
        finally:
            finished.set()
            failures = [task.exception() for task in load]
            done.set()
            background[0].exception()
            for pod in pods.values():
                pod.process.kill()
                pod.process.wait()
    assert failures == [None] * len(REQUESTS)
    assert {(route.transport, route.failovers) for route in routes} == {("ucx", 0)}
    lines = [json.loads(line) for pod in pods.values() for line in pod.log.read_text().splitlines()]
    assert any("over ucx, on lanes tcp/eth0" in line["message"] for line in lines)
    assert not [line for line in lines if line["level"] == "error"]
    moves = sum(route.moves for route in routes)
    print(f"{len(routes)} answers on {len(pods)} pods, {moves} moved in mid-answer, none failed")
