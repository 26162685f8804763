"""The actors. Ray sends this module by value, so it may import nothing else of the server."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

NODES_FILE = "{nodes file}"  # in an argument, stands for the path of the list of decode nodes


class RankActor:
    """Holds the process of one TP rank. That process exits when this one does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._ports: list[int] = []
        self._folder = tempfile.TemporaryDirectory(prefix="kvrelay-")
        self._nodes_file = Path(self._folder.name, "nodes")
        self._nodes_file.touch()

    def reset(self) -> tuple[str, int]:
        """Ends the process. Returns this machine's address, and a free port for the rendezvous."""
        import ray

        if process := self._process:
            process.kill()
            process.wait()
        self._process, self._ports, host = None, [], ray.util.get_node_ip_address()
        with socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]) as probe:
            return host, probe.getsockname()[1]

    def start(self, arguments: list[str], variables: dict[str, str]) -> None:
        arguments = [it.replace(NODES_FILE, str(self._nodes_file)) for it in arguments]
        # The server's settings are its flags, and none from the shell that started Ray.
        inherited = {name: it for name, it in os.environ.items() if not name.startswith("KVRELAY_")}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvrelay", *arguments, "--supervised"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=inherited | variables,
            text=True,
        )
        threading.Thread(target=_read_ports, args=(self._process, self._ports), daemon=True).start()

    def poll(self, nodes: list[str]) -> list[int] | None:
        """Writes the decode nodes. Returns the ports so far, or None if no process runs."""
        if (text := "\n".join(nodes)) != self._nodes_file.read_text():
            (new := self._nodes_file.with_suffix(".new")).write_text(text)
            new.replace(self._nodes_file)
        return self._ports if self._process and self._process.poll() is None else None

    def drain(self, timeout_s: float) -> None:
        if process := self._process:
            process.send_signal(signal.SIGTERM)
            deadline = time.monotonic() + timeout_s
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)


class SizeActor:
    """Named as its fleet is. `kvrelay scale` sets the wanted counts, and `up` the ready ones."""

    def __init__(self, wanted: dict[str, int]) -> None:
        self._wanted, self._is_reached = wanted, False

    def want(self, counts: dict[str, int]) -> dict[str, int]:
        if (wanted := self._wanted | counts) != self._wanted:
            self._wanted, self._is_reached = wanted, False
        return wanted

    def progress(self) -> tuple[dict[str, int], bool]:
        """The wanted counts, and whether the fleet has exactly those servers, all ready."""
        return self._wanted, self._is_reached

    def report(self, settled: dict[str, int] | None) -> dict[str, int]:
        self._is_reached = settled == self._wanted
        return self._wanted


def _read_ports(process: Any, ports: list[int]) -> None:
    for line in process.stdout:
        if found := re.search(r"listening: grpc=\S+:(\d+) http=\S+:(\d+)", line):
            ports.extend(map(int, found.groups()))
