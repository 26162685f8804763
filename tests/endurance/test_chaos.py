"""`make chaos`: 2 prefill and 3 decode servers, each in a network namespace, through 100 faults.

Each server has other features on, which may change no token. The weights change between faults.
"""

import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay import Admin, Client
from kvrelay.v1.inference_pb2 import RoutePlacement
from tests.e2e.servers import all_ready, assert_pools_empty, launcher, wait_for
from tests.endurance.network import add_host, ip, make_switch
from tests.engine.steps import random_prompts
from tests.models import save_lora, save_model

FAULTS = int(os.environ.get("FAULTS", 100))
SEED = int(os.environ.get("SEED", 0))
KINDS = ("kill", "freeze", "drain", "restart", "partition")
CLIENTS = 8
PORT = 50051
# Targets so tight that this server uses every placement
ELASTIC = ("--split=elastic", "--target-ttft=0.02", "--target-itl=0.03")

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(300 + 20 * FAULTS)]


class Machine:
    def __init__(self, number, start, role, *arguments):
        self.role, (self.name, host) = role, add_host(number)
        self.address = f"{host}:{PORT}"
        arguments += (f"--host={host}", f"--port={PORT}", "--kv-blocks=512", "--grace-period=1")
        arguments += ("--admin=on", "--quantization=int8", "--kv-cache-dtype=int8")
        within, fault = ("ip", "netns", "exec", self.name), "slow" if role == "decode" else None
        self._start = lambda: start(role, *arguments, fault=fault, within=within)
        self.server = self._start()

    def has_loaded(self):
        """A prefill server whose nodes have other weights is not ready."""
        return self.server.ready() or "differ in weights" in self.server.get("/ready")[1]

    def inject_fault(self, kind, seconds):
        process = self.server.process
        if kind == "freeze":
            process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            process.send_signal(signal.SIGCONT)
        elif kind == "partition":  # Packets are dropped, and neither end is notified.
            ip(f"link set {self.name} nomaster")
            time.sleep(seconds)
            ip(f"link set {self.name} master switch")
        else:
            number = {"kill": signal.SIGKILL, "drain": signal.SIGTERM, "restart": signal.SIGINT}
            process.send_signal(number[kind])
            assert process.wait(30) == (-signal.SIGKILL if kind == "kill" else 0)
            self.server = self._start()
        wait_for(self.has_loaded)


def answer(client, request):
    """Returns (tokens, text), all messages, and the longest wait for a message."""
    times, messages = [time.monotonic()], []
    for message in client.generate(**request):
        times.append(time.monotonic())
        messages.append(message)
    tokens = [token for message in messages for token in message.token_ids]
    pause_s = max(after - before for before, after in itertools.pairwise(times))
    return (tokens, "".join(message.text for message in messages)), messages, pause_s


def test_every_answer_equals_its_fault_free_run(tiny, tmp_path):
    make_switch()
    models = [tiny, *(save_model(tmp_path / f"weights{seed}", seed) for seed in (1, 2))]
    lora = f"--lora=tuned={save_lora(tmp_path / 'lora', tiny)}"
    store, draft = f"--kv-store=file:{tmp_path / 'kv'}", f"--draft-model={tiny}"
    rng, done, counts, pauses = random.Random(SEED), threading.Event(), Counter(), {}
    requests = [
        {
            "token_ids": {"ids": prompt},
            "sampling": {"max_tokens": rng.randint(2, 400), "seed": seed, "ignore_eos": True}
            | rng.choice(
                [{}, {"temperature": 0}, {"frequency_penalty": 0.1}, {"regex": "[a-f ]+"}]
            ),
            "adapter": rng.choice(["", "", "tuned"]),
        }
        for seed, prompt in enumerate(random_prompts(SEED, range(1, 600, 6)))
    ]

    def keep_asking(seed):
        rng = random.Random(seed)
        while not done.is_set():
            index = rng.randrange(len(requests))
            salted = requests[index] | {"cache_salt": str(time.monotonic() // 10)}
            got, messages, pause_s = answer(client, salted)
            assert got == expected[messages[-1].weights_version][index]
            resumes, route = sum(m.HasField("seed") for m in messages) - 1, messages[-1].route
            counts.update(answers=1, resumes=resumes, failovers=route.failovers, moves=route.moves)
            counts[RoutePlacement.Name(route.placement)] += 1
            pauses.setdefault("resumed" if resumes else "not resumed", []).append(pause_s)

    def update_weights():
        """A prefill server that has restarted has its first weights until this call."""
        counts.update(updates=1)
        with Admin([prefill.address for prefill in prefills]) as admin:
            return admin.update_weights(models[counts["updates"] % len(models)]).weights_version

    def calm_answers():
        return [answer(client, request | {"local_only": True})[0] for request in requests]

    def inject_faults(machines, count, seed):
        rng = random.Random(seed)
        for kind in rng.sample(KINDS * count, len(KINDS) * count):
            assert not any(task.done() for task in load), "a client has failed"
            machine, seconds = rng.choice(machines), rng.choice([1, 4, 7, 12])
            print(f"{time.strftime('%X')} {kind} {machine.role} {machine.address}", flush=True)
            machine.inject_fault(kind, seconds)
            counts.update(faults=1)
            time.sleep(rng.uniform(0.5, 2))
            if machine.role == "prefill":
                update_weights()
            all_ready(machine.server)

    with launcher(tmp_path) as start, ThreadPoolExecutor(CLIENTS + 2) as threads:
        features = [
            (store, "--speculative=ngram"),
            (draft, "--kv-host-cache=20MB"),
            ("--engine-process=on",),
        ]
        nodes = [Machine(n, start, "decode", tiny, lora, *it) for n, it in enumerate(features, 1)]
        targets = "--decode=" + ",".join(node.address for node in nodes)
        prefills = [
            Machine(4, start, "prefill", tiny, targets, lora, store, "--api-workers=2"),
            Machine(5, start, "prefill", tiny, targets, lora, draft, *ELASTIC),
        ]
        all_ready(*(machine.server for machine in nodes + prefills))
        with Client([prefill.address for prefill in prefills], resume_within=60) as client:
            expected = {update_weights(): calm_answers() for _ in models}
            load = [threads.submit(keep_asking, seed) for seed in range(CLIENTS)]
            rounds = FAULTS // len(KINDS)
            injectors = [
                threads.submit(inject_faults, nodes, rounds - rounds * 2 // 5, SEED),
                threads.submit(inject_faults, prefills, rounds * 2 // 5, SEED + 1),
            ]
            try:
                errors = [task.exception() for task in injectors]
            finally:
                done.set()
            for task in load + injectors:
                task.result()
        assert errors == [None, None]
        assert_pools_empty(*(machine.server for machine in nodes + prefills))
        print(f"\nEvery answer equalled its fault-free run: {dict(counts)}")
        for kind, seconds in sorted(pauses.items()):
            print(f"The longest pause in an answer that was {kind}: {max(seconds):.1f} s")
    assert counts["failovers"] and counts["moves"]
    assert all(counts[name] for name in RoutePlacement.keys()[1:])
