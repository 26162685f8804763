"""A real Redis or Valkey on a loopback port."""

import os
import shutil
import socket
import subprocess

import pytest

from tests.e2e.servers import free_port, wait_for

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")
needs_redis = pytest.mark.skipif(
    not (PROGRAM or os.environ.get("CI")), reason="needs redis-server or valkey-server"
)


class RedisServer:
    def __init__(self, *flags):
        self.port, self._flags = free_port(), flags
        self.url = f"redis://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen([*command, *self._flags], stdout=subprocess.DEVNULL)
        wait_for(self._listens)

    def close(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))
