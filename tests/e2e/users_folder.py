"""Runs `kvrelay up` in a user's project whose modules have the names of the server's packages."""

import contextlib
import os
import re
import subprocess

import psutil

from tests.e2e.servers import wait_for

NEVER_IMPORTED = 'raise SystemExit("the user\'s own module was imported")'


def write_users_folder(parent):
    folder = parent / "project"
    for name in ("common/__init__.py", "cli/__init__.py", "engine.py", "serving.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(NEVER_IMPORTED)
    return folder


@contextlib.contextmanager
def running_up(program, folder, model, *flags):
    """Yields the `up` process, its descendants, and the result of one `kvrelay generate`.

    `folder` is the working folder and is on PYTHONPATH. No descendant may outlive the block.
    """
    command = [program, "up", "--port=0", "--http-port=0", "--kv-blocks=64", *flags]
    environment = os.environ | {"KVRELAY_MODEL": model, "PYTHONPATH": str(folder)}
    options = {"cwd": folder, "env": environment}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, process_group=0, **options
    ) as up:
        try:
            ready = next(filter(None, (re.match(r"prefill.*?:(\d+)", line) for line in up.stdout)))
            generate = ["generate", "Hi", f"--port={ready[1]}", "--max-tokens=4", "--timeline"]
            answer = subprocess.run(
                [program, *generate], capture_output=True, check=True, **options
            )
            children = psutil.Process(up.pid).children(recursive=True)
            yield up, children, answer
            wait_for(lambda: not any(map(is_alive, children)))
        finally:
            up.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
