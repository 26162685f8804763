"""The Go, Node and grpcurl examples, built in a copy that has only them and the protos."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import grpc
import pytest

import kvrelay
from tests.e2e.servers import all_ready, assert_pools_empty

ROOT = Path(__file__).parents[2]
DEBIAN_GO = Path("/usr/share/gocode")
KEY = "the-examples-key"
CHAT = {"messages": [{"role": "user", "content": "Name three rivers."}]}
LONG_TOKENS = 1000  # max_tokens of the calls that the examples cancel or let time out
OUTPUT = re.compile(
    r"(?P<text>.*)\ntokens: (?P<tokens>\d+)\n"
    r"deadline: (DeadlineExceeded|DEADLINE_EXCEEDED)\n"
    r"cancel: (Canceled|CANCELLED)\n"
    r"error: (?P<reason>\w+): (?P<message>[^\n]*)\n",
    re.DOTALL,
)

pytestmark = pytest.mark.languages


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        message = f"put {', '.join(missing)} on PATH: docs/clients.md says where to get them"
        pytest.fail(message, pytrace=False)


def run(*command, cwd=None, **environment):
    """Decodes the output itself, since text mode would turn the model's CR into LF."""
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, timeout=240
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def go(examples):
    """Takes the libraries from Debian's packages if they are there, else as go.mod says."""
    require("go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc")
    folder, program = examples / "go", examples / "go/client"
    run(folder / "generate.sh")
    if (DEBIAN_GO / "src/google.golang.org/grpc").is_dir():
        workspace = examples / "gopath"
        folder = shutil.copytree(folder, workspace / "src/example.com/client")
        mode = {"GO111MODULE": "off", "GOPATH": f"{workspace}:{DEBIAN_GO}"}
    else:
        run("go", "mod", "tidy", cwd=folder)
        mode = {}
    unoptimised = "-gcflags=google.golang.org/...=-N -l"  # With GOGC, halves a cold build.
    run("go", "build", unoptimised, "-o", program, cwd=folder, GOGC="800", **mode)
    return [program]


def node(examples):
    require("node", "npm")
    run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=examples / "node")
    return ["node", examples / "node/client.js"]


def grpcurl(examples):
    require("grpcurl", "jq")
    return [examples / "grpcurl.sh"]


@pytest.fixture(scope="module", params=[go, node, grpcurl])
def example(request, tmp_path_factory):
    copy = tmp_path_factory.mktemp("example")
    built = shutil.ignore_patterns("kvrelayv1", "node_modules")
    for name in ("examples", "protos"):
        shutil.copytree(ROOT / name, copy / name, ignore=built)
    return request.param(copy / "examples")


@pytest.fixture(scope="module")
def servers(start_shared, tiny):
    """The decode node is slowed, or the tiny model would finish before any deadline."""
    decode = start_shared("decode", tiny, "--kv-blocks=256", fault="slow")
    flags = (f"--decode={decode.address}", "--kv-blocks=256")
    prefill = start_shared("prefill", tiny, *flags, environment={"KVRELAY_API_KEY": KEY})
    all_ready(prefill, decode)
    return prefill, decode


def test_an_example_gets_what_the_python_client_gets_and_leaves_nothing_running(example, servers):
    prefill, decode = servers
    with kvrelay.Client(prefill.address, api_key=KEY) as client:
        answer = client.complete(chat=CHAT, sampling={"max_tokens": 32, "temperature": 0})
        with pytest.raises(grpc.RpcError) as refused:
            client.complete(chat=CHAT, sampling={"max_tokens": 100_000_000})
    assert answer.text and answer.route.disaggregated
    assert_pools_empty(prefill, decode)
    leases, tokens = decode.metric("requests_ended_total"), decode.metric("generated_tokens_total")

    output = run(*example, prefill.address, KVRELAY_API_KEY=KEY)

    assert (shown := OUTPUT.fullmatch(output)), output
    assert shown.groupdict() == {
        "text": answer.text,
        "tokens": str(answer.usage.completion_tokens),
        "reason": "ERROR_REASON_TOO_LONG",
        "message": refused.value.details(),
    }
    assert_pools_empty(prefill, decode)
    # On a busy machine, the deadline can pass before its request has a lease.
    assert decode.metric("requests_ended_total") - leases in (2, 3)
    assert decode.metric("generated_tokens_total") - tokens < LONG_TOKENS / 2


def test_an_example_with_a_wrong_key_fails_and_says_why(example, servers):
    with pytest.raises(AssertionError, match=r"(?i)unauthenticated"):
        run(*example, servers[0].address, KVRELAY_API_KEY="another-key")
