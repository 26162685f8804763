"""Real server processes on free loopback ports, and a client for them."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay import error_reason
from kvrelay.v1 import admin_pb2, admin_pb2_grpc, errors_pb2, inference_pb2, inference_pb2_grpc
from tests.e2e.forked import ForkedProcess

KVRELAY = str(Path(sys.executable).with_name("kvrelay"))
SEEDED = {"temperature": 1, "seed": 7}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, log, role, model, *flags, fault=None, within=(), environment=None):
        defaults = [f"--model={model}", "--port=0", "--http-port=0", "--threads=1", "--device=cpu"]
        arguments = [*([fault] if fault else []), role, *defaults, *flags]
        variables = os.environ | {"FAULT_SWITCH": str(log.with_suffix(".fault"))}
        module = "tests.e2e.faulty" if fault else "kvrelay"
        self.log = log
        self.switch("")
        with log.open("w") as output:
            if within or environment:
                self.process = subprocess.Popen(
                    [
                        *within,
                        *([sys.executable, "-m", module] if fault else [KVRELAY]),
                        *arguments,
                    ],
                    env=variables | (environment or {}),
                    stdout=subprocess.PIPE,
                    stderr=output,
                    text=True,
                )
            else:
                self.process = ForkedProcess(module, arguments, environment=variables, log=log)
        found = re.search(r"grpc=(\S+) http=(\S+)", self.process.stdout.readline())
        assert found, log.read_text()
        self.address, self.http = found.groups()

    def switch(self, fault):
        self.log.with_suffix(".new").write_text(fault)
        self.log.with_suffix(".new").replace(self.log.with_suffix(".fault"))

    def get(self, path):
        try:
            with HTTP.open(f"http://{self.http}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def ready(self):
        assert self.process.poll() is None, self.log.read_text()
        return self.get("/ready")[0] == 200

    def metric(self, name, **labels):
        samples = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"kvrelay_{name}" and labels.items() <= sample.labels.items()
        ]
        assert samples, name
        return sum(samples)

    def call(self, stub, method, request):
        with grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)]) as channel:
            return getattr(stub(channel), method)(request, timeout=60)

    def admin(self, method, **fields):
        request = getattr(admin_pb2, f"{method}Request")(**fields)
        return self.call(admin_pb2_grpc.AdminServiceStub, method, request)

    def post(self, path, body):
        try:
            with HTTP.open(f"http://{self.http}{path}", json.dumps(body).encode(), 600) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@contextlib.contextmanager
def launcher(folder):
    """Yields a function that starts a server. Any traceback but a planted fault's fails."""
    started, numbers = [], itertools.count()

    def start(*arguments, **options):
        started.append(server := Server(folder / f"{next(numbers)}.log", *arguments, **options))
        return server

    try:
        yield start
    finally:
        for server in started:
            server.kill()
    for log in (server.log.read_text() for server in started):
        assert log.count("Traceback") <= log.count("RuntimeError: a planted fault\n"), log


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def all_ready(*servers):
    for server in servers:
        wait_for(server.ready)


def seen_usable(prefill, *nodes):
    """Returns a condition that holds once the prefill server's log shows every node as usable."""

    def usable(node):
        name, state, suspect = f"node {node.address}", "", False
        for line in prefill.log.read_text().splitlines():
            if f"{name}: passed a probe" in line or f"{name}: has restarted" in line:
                suspect = False
            elif f"{name}: " in line:
                state = line.partition(f"{name}: ")[2]
            suspect |= f"{name} failed" in line
        return state == "usable" and not suspect

    return lambda: all(map(usable, nodes))


def assert_pools_empty(*servers):
    for server in servers:
        for gauge in ("kv_blocks_used", "requests_running", "requests_waiting"):
            wait_for(lambda: server.metric(gauge) == 0, timeout_s=20)  # noqa: B023


@dataclass
class Answer:
    messages: list

    @property
    def tokens(self):
        return [token for message in self.messages for token in message.token_ids]

    @property
    def text(self):
        return "".join(message.text for message in self.messages)

    def __getattr__(self, name):
        return getattr(self.messages[-1], name)


@contextlib.asynccontextmanager
async def stream(server, prompt, count=8, deadline_s=None, sampling=None, options=(), **fields):
    """Opens a `Generate` call, which is greedy and ignores EOS unless `sampling` overrides it."""
    defaults = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
    if prompt is not None:
        fields |= {"prompt": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    request = inference_pb2.GenerateRequest(sampling=defaults | (sampling or {}), **fields)
    async with grpc.aio.insecure_channel(
        server.address, [("grpc.enable_http_proxy", 0), *options]
    ) as channel:
        yield inference_pb2_grpc.InferenceServiceStub(channel).Generate(request, timeout=deadline_s)


async def rest_of(call):
    messages = []
    while (message := await call.read()) is not grpc.aio.EOF:
        messages.append(message)
    return messages


async def ask(*arguments, **fields):
    async with stream(*arguments, **fields) as call:
        answer = Answer(await rest_of(call))
    assert [bool(m.finish_reason) for m in answer.messages].index(True) == len(answer.messages) - 1
    resumed = sum(len(choice["token_ids"]) for choice in fields.get("resume", []))
    assert answer.usage.completion_tokens == resumed + len(answer.tokens)
    return answer


async def ask_across(harm, *arguments, **fields):
    """Calls `harm` once a decode node has streamed tokens, and expects exactly one failover."""
    async with stream(*arguments, **fields) as call:
        early = [await call.read() for _ in range(3)]
        harm()
        answer = Answer([*early, *await rest_of(call)])
    assert answer.route.failovers == 1
    return answer


async def until(condition):
    await asyncio.to_thread(wait_for, condition)


@contextlib.contextmanager
def fails(code, reason, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    error = caught.value
    assert error.code().name == code, error
    assert errors_pb2.ErrorReason.Name(error_reason(error)) == f"ERROR_REASON_{reason}", error
    for word in words:
        assert word in error.details()
