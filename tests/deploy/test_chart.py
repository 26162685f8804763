"""The Helm chart gives what the kustomize overlays do."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/kvrelay"
# The values that stand for each overlay and each component.
OVERLAYS = {
    "cpu": [],
    "gpu": ["profile=gpu"],
    "gpu-rdma": ["profile=gpu-rdma"],
    "local-only": ["split=never"],
}
COMPONENTS = {
    "autoscaling": "autoscaling.enabled=true",
    "elastic": "split=elastic",
    "pod-monitor": "podMonitor=true",
}

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("helm", "kustomize"))),
    reason="needs helm and kustomize",
)


def render(*values, release="kvrelay"):
    command = ["helm", "template", release, CHART, "--namespace=kvrelay", "--kube-version=1.30.0"]
    return subprocess.run(
        [*command, *(f"--set={it}" for it in values)], capture_output=True, text=True
    )


def objects(text):
    """Leaves out what is each tool's own: the namespace, and how a new setting restarts pods."""
    found = {}
    for item in filter(None, yaml.safe_load_all(re.sub(r"(?<=name: kvrelay)-\w{10}\b", "", text))):
        name = item.pop("metadata")["name"]
        if item["kind"] == "Deployment":
            item["spec"]["template"]["metadata"].pop("annotations", None)
        if item["kind"] != "Namespace":
            found[item["kind"], name] = item
    return found


def test_every_overlay_and_component_has_its_values():
    assert {it.name for it in (DEPLOY / "overlays").iterdir()} == OVERLAYS.keys()
    assert {it.name for it in (DEPLOY / "components").iterdir()} == COMPONENTS.keys()


@pytest.mark.parametrize(
    ("overlay", "components"), [*((it, []) for it in OVERLAYS), ("gpu", [*COMPONENTS])]
)
def test_the_chart_renders_an_overlay_s_objects(overlay, components, tmp_path):
    kustomization = {
        "resources": [os.path.relpath(DEPLOY / "overlays" / overlay, tmp_path)],
        "components": [os.path.relpath(DEPLOY / "components" / it, tmp_path) for it in components],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(kustomization))
    built = subprocess.check_output(["kustomize", "build", tmp_path], text=True)
    values = [*OVERLAYS[overlay], *map(COMPONENTS.get, components)]
    assert objects(render(*values).stdout) == objects(built)
    subprocess.run(
        ["helm", "lint", "--strict", CHART, *(f"--set={it}" for it in values)], check=True
    )


def test_a_user_s_values_reach_the_pods_of_that_release_only():
    values = [
        "profile=gpu",
        "settings.KVRELAY_TENSOR_PARALLEL=4",
        "settings.KVRELAY_KV_BLOCKS=2000000",
    ]
    values += ["cacheVolume.persistentVolumeClaim.claimName=models", "decode.args={--threads=2}"]
    found = objects(
        text := render(
            *values, "secretName=keys", "decode.resources.limits.memory=64Gi", release="chat"
        ).stdout
    )
    pod = found["Deployment", "chat-decode"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert found["ConfigMap", "chat"]["data"]["KVRELAY_KV_BLOCKS"] == "2000000"
    assert (container["args"][-1], container["resources"]["limits"]["nvidia.com/gpu"]) == (
        "--threads=2",
        "4",
    )
    assert container["resources"]["limits"]["memory"] == "64Gi"
    assert container["envFrom"][1] == {"secretRef": {"name": "keys"}}
    assert pod["volumes"][0] == {"name": "cache", "persistentVolumeClaim": {"claimName": "models"}}
    assert "/chat-decode" in text and not re.search(r'io/name: "?kvrelay|kvrelay-', text)


@pytest.mark.parametrize("value", ["profile=tpu", "decode.replica=3", "prefill.replicas=-1"])
def test_the_schema_refuses_a_mistake(value):
    done = render(value)
    assert done.returncode and re.split("[.=]", value)[-2] in done.stderr
