"""Builds the last commit's two distributions, and installs them into new virtual environments."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.e2e.servers import all_ready
from tests.e2e.users_folder import running_up, write_users_folder

ROOT = Path(__file__).parents[2]
GIT_URL = f"git+{ROOT.as_uri()}"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
MAX_CLIENT_BYTES = 80e6

APPLICATION = """
import sys
path = list(sys.path)
import kvrelay
with kvrelay.serve(sys.argv[1], kv_blocks=64) as servers, kvrelay.Client(servers.prefill) as client:
    answer = client.complete(prompt="Hi", sampling={"max_tokens": 4, "regex": "ab"})
    assert answer.text == "ab" and answer.route.disaggregated
assert sys.path == path and "common" not in sys.modules
from common import util
print(util.OWNER)
"""
LIGHT_CLIENT = """
import json, sys
import kvrelay
from kvrelay.v1.errors_pb2 import ErrorReason

def sampling(count):
    return {"max_tokens": count, "ignore_eos": True}

with kvrelay.Client(sys.argv[1]) as client:
    stream = client.generate(prompt="Hi", sampling=sampling(8))
    seen = {"tokens_by_message": [len(message.token_ids) for message in stream]}
    occupying = client.generate(prompt="Hi", sampling=sampling(3000))
    next(occupying)
    try:
        client.complete(prompt="Hello", request_id="late", sampling=sampling(8))
    except kvrelay.BusyError as error:
        seen["reason"] = ErrorReason.Name(error.reason)
        seen["details"] = kvrelay.error_details(error)
        seen["retry_delay"] = kvrelay.retry_delay(error)
print(json.dumps(seen))
"""

# One xdist worker runs them all, so each wheel is built once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]


class Environment:
    def __init__(self, folder):
        subprocess.check_call([sys.executable, "-m", "venv", folder])
        self.bin = folder / "bin"
        (self.site_packages,) = folder.glob("lib/*/site-packages")

    def install(self, *arguments):
        """Returns the names that pip added to site-packages."""
        before = set(os.listdir(self.site_packages))
        subprocess.check_call([self.bin / "pip", "install", "-q", *arguments])
        return set(os.listdir(self.site_packages)) - before

    def borrow_dependencies(self):
        """Python skips the .pth files of a borrowed folder, so its editable kvrelay is not seen."""
        (self.site_packages / "borrowed.pth").write_text(str(Path(psutil.__file__).parents[1]))

    def python(self, *arguments):
        return run_python(self.bin / "python", *arguments, folder=self.bin)


def run_python(python, *arguments, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        [python, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def build_wheel(project, output):
    """Builds an sdist, and then the wheel from that sdist."""
    subprocess.check_call([sys.executable, "-m", "build", "--outdir", output, project])
    (wheel,) = output.glob("*.whl")
    return wheel


def package_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {it: archive.read(it) for it in archive.namelist() if it.startswith("kvrelay/")}


def assert_an_application_keeps_its_namespace_package(python, folder, model):
    (folder / "common").mkdir(parents=True)
    (folder / "common/util.py").write_text("OWNER = 'the application'")
    (folder / "app.py").write_text(APPLICATION)
    result = run_python(python, "app.py", model, folder=folder)
    assert result.stdout == "the application\n", result.stderr


@pytest.fixture(scope="module", autouse=True)
def quick_builds():
    """The kernels' unrolled tiles take minutes to compile, and change nothing but speed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPPFLAGS", "-DUNROLLED=")
        yield


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    subprocess.check_call(["git", "clone", "-q", ROOT, folder := tmp_path_factory.mktemp("clone")])
    return folder


@pytest.fixture(scope="module")
def server_wheel(checkout, tmp_path_factory):
    return build_wheel(checkout, tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def client_wheel(checkout, tmp_path_factory):
    return build_wheel(checkout / "client", tmp_path_factory.mktemp("client"))


@pytest.fixture(scope="module")
def light_client(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("light"))
    return environment, environment.install(f"{GIT_URL}#subdirectory=client")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_takes_one_name_and_runs_from_a_users_folder(
    tiny, server_wheel, tmp_path, source
):
    environment = Environment(tmp_path / "environment")
    added = environment.install("--no-deps", server_wheel if source == "wheel" else GIT_URL)
    assert added == {"kvrelay", f"kvrelay-{VERSION}.dist-info"}
    assert list(environment.site_packages.glob("kvrelay/_server/engine/kernels/cpu/_native*"))
    environment.borrow_dependencies()
    program, folder = environment.bin / "kvrelay", write_users_folder(tmp_path)
    with running_up(program, folder, tiny) as (up, children, answer):
        assert b"to the decode node" in answer.stderr
        libraries = {it.path for child in children for it in child.memory_maps()}
        (kernels,) = (Path(path) for path in libraries if "kernels/cpu/_native" in path)
        assert kernels.is_relative_to(environment.site_packages)
        up.terminate()
        assert up.wait(30) == 0
    python = environment.bin / "python"
    assert_an_application_keeps_its_namespace_package(python, tmp_path / "application", tiny)


def test_the_editable_install_takes_one_name(tiny, tmp_path):
    result = run_python(sys.executable, "-c", "import common", folder=tmp_path)
    assert "No module named 'common'" in result.stderr
    assert_an_application_keeps_its_namespace_package(sys.executable, tmp_path, tiny)


def test_the_clients_wheel_is_the_servers_without_its_private_folder(server_wheel, client_wheel):
    files = package_files(server_wheel)
    shared = {name: data for name, data in files.items() if "/_server/" not in name}
    assert package_files(client_wheel) == shared
    assert client_wheel.name == f"kvrelay_client-{VERSION}-py3-none-any.whl"


def test_the_client_is_small_and_needs_only_grpc_and_protobuf(light_client):
    environment, added = light_client
    installed = {name.partition("-")[0] for name in added if name.endswith(".dist-info")}
    assert installed - {"typing_extensions"} == {"kvrelay_client", "grpcio", "protobuf"}
    files = (path for path in environment.site_packages.rglob("*") if path.is_file())
    assert sum(path.stat().st_size for path in files) < MAX_CLIENT_BYTES


def test_the_client_streams_an_answer_and_reads_a_typed_error(light_client, start, tiny):
    decode = start("decode", tiny, "--max-num-seqs=1", fault="slow")
    all_ready(prefill := start("prefill", tiny, f"--decode={decode.address}", "--max-wait=3"))
    environment, _ = light_client
    result = environment.python("-c", LIGHT_CLIENT, prefill.address)
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert sum(seen["tokens_by_message"]) == 8 and len(seen["tokens_by_message"]) > 1
    assert seen["reason"] == "ERROR_REASON_WAITED_TOO_LONG"
    assert seen["details"]["request_id"] == "late"
    assert 0.1 <= seen["retry_delay"] <= 10


def test_the_client_says_that_it_has_no_server(light_client):
    environment, _ = light_client
    command = environment.python("-m", "kvrelay", "up")
    assert command.returncode == 1
    (message,) = command.stderr.splitlines()
    assert message.startswith("Error: this is kvrelay-client, which has no server")
    script = environment.python("-c", "import kvrelay\nwith kvrelay.serve(): pass")
    assert script.stderr.endswith(f"StartError: {message.removeprefix('Error: ')}\n")
