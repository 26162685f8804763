"""Reads the public surface of this checkout, in the sections that the record has."""

import contextlib
import re
import socket

from cli.main import main
from kvrelay import Client
from tests.e2e.servers import all_ready, launcher
from tests.release.flags import read_flags
from tests.release.http_routes import MODEL_NAME, read_http_routes
from tests.release.monitoring import read_logs, read_metrics
from tests.release.outputs import SAMPLES, read_outputs
from tests.release.protos import read_protos
from tests.release.python_api import read_python_api
from tests.release.secret_variables import SECRETS, read_secret_variables
from tests.release.settings import read_settings

SERVER_FLAGS = (
    f"--served-model-name={MODEL_NAME}",
    "--kv-blocks=256",
    "--vllm-metrics",
    "--log-format=json",
    "--log-requests",
)
SAMPLE_PORT = re.compile(r"(?<=:)\d+")


def read_static_surface(recorded):
    """Reads the sections that need no server."""
    return (
        read_flags(main, recorded=recorded.get("flags", ()))
        | read_settings(main)
        | read_python_api(recorded=recorded.get("python", ()))
        | read_protos()
    )


def read_served_surface(model, folder):
    """Starts a prefill server and a decode node, and reads the sections that need them."""
    api_key = SECRETS["KVRELAY_API_KEY"]
    with launcher(folder) as start, contextlib.ExitStack() as stack:
        node_list = folder / "nodes.txt"
        node_list.write_text("")
        decode = start("decode", model, *SERVER_FLAGS, environment=SECRETS)
        prefill = start(
            "prefill", model, *SERVER_FLAGS, f"--decode=file:{node_list}", environment=SECRETS
        )
        sample_ports = _write_node_list(node_list, decode=decode, stack=stack)
        all_ready(decode, prefill)
        with Client(prefill.address, api_key=api_key) as client:
            answer = client.complete(prompt="Hello", sampling={"max_tokens": 3, "ignore_eos": True})
            addresses = [node.address for node in client.server_info().decode_nodes]
        nodes = [SAMPLE_PORT.sub(lambda port: sample_ports[port[0]], it) for it in addresses]
        return (
            {"node list sample": {address: {} for address in sorted(nodes)}}
            | read_secret_variables(prefill, decode)
            | read_http_routes(prefill, decode=decode, api_key=api_key)
            | read_metrics(prefill=prefill, decode=decode)
            | read_logs(answer.request_id, prefill=prefill, decode=decode)
            | read_outputs(prefill, model=model, folder=folder, api_key=api_key)
        )


def _write_node_list(path, decode, stack):
    """Copies the sample with ports of our own, and maps each of those back to the sample's.

    The first becomes the decode node's port. The others are bound, and refuse connections.
    """
    text = (SAMPLES / "nodes.txt").read_text()
    first, *others = SAMPLE_PORT.findall(text)
    ports = {first: decode.address.rpartition(":")[2]}
    for port in others:
        placeholder = stack.enter_context(socket.socket())
        placeholder.bind(("127.0.0.1", 0))
        ports[port] = str(placeholder.getsockname()[1])
    path.write_text(SAMPLE_PORT.sub(lambda port: ports[port[0]], text))
    return {ours: sample for sample, ours in ports.items()}
