"""Reads the metrics and the JSON log lines of running servers."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.servers import wait_for
from tests.release.json_keys import json_keys

# Queries select on these labels' values, so the values are recorded too.
ENUMERATED_LABELS = ("le", "reason", "role", "stage", "transport")


def read_metrics(**servers):
    metrics = {}
    for role, server in servers.items():
        for family in text_string_to_metric_families(server.get("/metrics")[1]):
            for name in dict.fromkeys(sample.name for sample in family.samples):
                series = [sample.labels for sample in family.samples if sample.name == name]
                metrics[f"{role} {name}"] = {"type": family.type} | _describe_labels(series)
    return {"metrics": metrics}


def read_logs(request_id, **servers):
    """Takes the id of a request that both roles have served."""
    logs = {}
    for role, server in servers.items():
        logs[f"{role}, any line"] = {"keys": json_keys(_json_lines(server)[0])}
        logs[f"{role}, a request's end"] = {"keys": json_keys(*_wait_for_lines(server, request_id))}
    return {"log lines": logs}


def _describe_labels(series):
    pairs = dict.fromkeys(pair for labels in series for pair in labels.items())
    description = {
        "labels": sorted({name for name, _ in pairs}),
        "label_values": [f"{name}={value}" for name, value in pairs if name in ENUMERATED_LABELS],
    }
    return {key: value for key, value in description.items() if value}


def _wait_for_lines(server, request_id):
    def lines_about_the_request():
        return [line for line in _json_lines(server) if line.get("request_id") == request_id]

    return wait_for(lines_about_the_request, timeout_s=20)


def _json_lines(server):
    """Leaves out gRPC's and UCX's own text lines, and a last line that is still being written."""
    lines = server.log.read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines if line.startswith("{")]
