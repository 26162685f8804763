"""Server processes forked from one that has imported torch, which saves each start five seconds.

kvrelay itself is imported after the fork. The command's own start, from a new interpreter, is
tested by `kvrelay up`, and by every server that has an environment or a wrapper of its own.
"""

import contextlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "aiohttp.web",
        "pydantic.main",
        "torch",
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
    ]
)


class ForkedProcess:
    """`python -m module *arguments`, with as much of `subprocess.Popen` as the tests use."""

    def __init__(self, module, arguments, *, environment, log):
        ours, theirs = CONTEXT.Pipe(duplex=False)
        with ours, theirs:
            self._process = CONTEXT.Process(
                target=_run, args=(module, arguments, environment, theirs, log)
            )
            self._process.start()
            self.stdout = os.fdopen(os.dup(ours.fileno()))
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(module, arguments, environment, stdout, log):
    os.environ.clear()
    os.environ.update(environment)
    with stdout, log.open("a") as stderr:
        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
