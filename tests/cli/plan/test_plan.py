import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from cli.bench.workload import Limits, Workload
from cli.main import main
from cli.plan.layouts import Capacities, Layout, for_machine, for_rate
from cli.plan.simulation import Simulation
from engine.config import SchedulerConfig

# A prompt takes 0.1 s, and a decode step 1 ms for each request in it.
SIMULATION = Simulation(
    Workload(150, prompt_tokens=[100], output_tokens=[11]),
    Limits(ttft_s=1e6, itl_s=1e6),
    SchedulerConfig(num_blocks=5000, block_size=16, max_num_seqs=256, token_budget=512),
    lambda chunks: sum(len(chunk.tokens) for chunk in chunks) / 1000,
)


def test_without_limits_capacity_is_throughput():
    rates = [SIMULATION.capacity(role) for role in ("prefill", "decode", "local")]
    assert rates == pytest.approx([10, 100, 1 / 0.11])


def test_a_tight_itl_limit_hurts_a_local_server_and_not_a_split():
    tight = replace(SIMULATION, limits=Limits(ttft_s=1e6, itl_s=0.05))
    assert tight.capacity("prefill") == pytest.approx(10)
    assert tight.capacity("decode") > 50
    assert 0 < tight.capacity("local") < 7
    assert replace(SIMULATION, limits=Limits(ttft_s=0.09, itl_s=1)).capacity("prefill") == 0


def test_a_machine_is_divided_where_the_weaker_role_is_strongest():
    each = Capacities(prefill=1, decode=3, local=5, local_size=8)
    assert for_machine(each, 8) == [Layout(6, 6, 2), Layout(5, local_servers=1)]
    assert for_machine(replace(each, local=5.9), 8)[0].local_servers == 1
    assert for_rate(each, 10) == [Layout(10, 10, 4), Layout(10, local_servers=2)]


def test_the_command_measures_a_model_and_gives_layouts(tiny):
    flags = [f"--model={tiny}", "--requests=10", "--output-tokens=4", "--kv-blocks=512"]
    result = CliRunner().invoke(main, ["plan", *flags, "--json", "--rate=1"])
    assert all(layout["goodput_per_s"] >= 1 for layout in json.loads(result.stdout)["layouts"])
    result = CliRunner().invoke(main, ["plan", *flags, "--first-token-limit=1e-9"])
    assert (result.exit_code, "misses the limits" in result.stderr) == (1, True)
