"""The first release's servers and client, each working with today's."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from kvrelay import Client
from tests.e2e.servers import all_ready, launcher, wait_for
from tests.release.export import as_release, export_release
from tests.release.outputs import answer_sample_requests

pytestmark = pytest.mark.slow

CLIENT_PROGRAM = str(Path(__file__).with_name("client_program.py"))
# With the reference kernels on both sides, the release's C kernels need not be built.
SERVER_FLAGS = ("--kernels=reference", "--kv-blocks=256", "--served-model-name=tiny")
OLD, NEW = "release", "today"
MIXES = (
    {"client": OLD, "prefill": OLD, "decode": NEW},
    {"client": OLD, "prefill": NEW, "decode": OLD},
    {"client": OLD, "prefill": NEW, "decode": NEW},
    {"client": NEW, "prefill": OLD, "decode": OLD},
)


class Servers:
    """A prefill server and a decode node of each version, which a node list pairs as needed."""

    def __init__(self, start, model, export, folder):
        self.options = {OLD: as_release(export), NEW: {}}
        self.node_lists = {version: folder / f"{version}.txt" for version in self.options}
        self.prefill, self.decode = {}, {}
        for version, options in self.options.items():
            self.decode[version] = start("decode", model, *SERVER_FLAGS, **options)
            self.node_lists[version].write_text(self.decode[version].address)
            nodes = f"--decode=file:{self.node_lists[version]}"
            self.prefill[version] = start("prefill", model, *SERVER_FLAGS, nodes, **options)
        all_ready(*self.decode.values(), *self.prefill.values())

    def pair(self, prefill, decode):
        """Returns the prefill server, once that decode node is the only one that it uses."""
        address = self.decode[decode].address
        self.node_lists[prefill].write_text(address)
        with Client(self.prefill[prefill].address) as client:

            def paired():
                nodes = client.server_info().decode_nodes
                return [node.address for node in nodes if not node.why_unusable] == [address]

            wait_for(paired)
        all_ready(self.prefill[prefill])
        return self.prefill[prefill]

    def run_client(self, client, prefill, decode):
        """A new cache salt makes the servers compute and transfer every prompt again."""
        arguments = [CLIENT_PROGRAM, self.pair(prefill, decode).address, uuid.uuid4().hex]
        options = self.options[client]
        result = subprocess.run(
            [*options.get("within", [sys.executable, "-P"]), *arguments],
            env=os.environ | options.get("environment", {}),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def tokens_for_sample_requests(self, version):
        """Runs `generate --input` with the command and both servers of one version."""
        prefill = self.pair(prefill=version, decode=version)
        results = answer_sample_requests(prefill, **self.options[version])
        return [[choice["token_ids"] for choice in it.get("choices", ())] for it in results]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return export_release(tmp_path_factory.mktemp("release"))


@pytest.fixture
def servers(export, tiny, tmp_path):
    with launcher(tmp_path) as start:
        yield Servers(start, model=tiny, export=export, folder=tmp_path)


def assert_same_answers(result, expected, decode_node):
    for name, truth in expected["answers"].items():
        answer = result["answers"][name]
        assert answer["choices"] == truth["choices"], name
        assert answer["logprobs"] == pytest.approx(truth["logprobs"], abs=1e-4), name
        assert answer["decode_node"] == decode_node.address, name
        assert answer["transferred_bytes"] > 0, name
    [[greedy_tokens, _, _]] = expected["answers"]["greedy"]["choices"]
    for name, messages in result["streams"].items():
        assert len(messages) > 1, name
        assert [token for message in messages for token in message] == greedy_tokens, name
    assert result["error"] == ["RequestError", "INVALID_ARGUMENT", "ERROR_REASON_TOO_LONG"]


# This is one test, because each pytest worker that got a part would start all four servers again.
def test_every_mix_of_versions_answers_as_the_release_alone_does(servers):
    expected = servers.run_client(client=OLD, prefill=OLD, decode=OLD)
    for mix in MIXES:
        print(f"Checking {mix}")  # A failure's captured output ends with the mix that failed.
        result = servers.run_client(**mix)
        assert_same_answers(result, expected, decode_node=servers.decode[mix["decode"]])

    stored_tokens = servers.tokens_for_sample_requests(OLD)
    assert any(stored_tokens)
    assert servers.tokens_for_sample_requests(NEW) == stored_tokens


def test_elastic_placement_gives_a_node_of_the_release_streams_but_no_prompt(
    export, tiny, tmp_path
):
    with launcher(tmp_path) as start:
        node = start("decode", tiny, *SERVER_FLAGS, **as_release(export))
        flags = ("--split=elastic", "--target-ttft=1e-6", "--target-itl=10")
        prefill = start("prefill", tiny, *SERVER_FLAGS, *flags, f"--decode={node.address}")
        all_ready(prefill, node)
        cases = [{"token_ids": {"ids": [n] * 90}, "sampling": {"max_tokens": 9}} for n in range(12)]
        with Client(prefill.address) as client:
            answers = client.complete_batch(cases)
        assert any(it.route.transferred_bytes for it in answers)
        assert prefill.metric("placements_total", placement="node") == 0
        assert prefill.metric("retries_total") == prefill.metric("failovers_total") == 0


def test_a_process_of_the_release_refuses_to_run_the_checkouts_code(export):
    result = subprocess.run(
        [*as_release(export)["within"], "kvrelay", "--version"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "not from the release" in result.stderr
