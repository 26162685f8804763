import json
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from cli.bench.workload import Limits, Workload
from cli.main import main
from cli.plan.hardware import Hardware, read_hardware
from cli.plan.layouts import Planner
from cli.plan.simulator.fleet import FleetSpec, Simulator
from common.latency.costs import StepCosts, Work
from common.settings import EngineSettings
from engine.config import SchedulerConfig
from tests.cli.saving import SAVED

H200 = Path(__file__).parents[3] / "examples" / "h200-llama-8b.json"
# A prompt takes 0.1 s, and a decode step 1 ms for each request in it.
NODE = Hardware(
    costs=StepCosts(token_s=(0.001, 0, 0)),
    scheduler=SchedulerConfig(num_blocks=2000, block_size=16, max_num_seqs=256, token_budget=512),
)
WORKLOAD = Workload(60, prompt_tokens=[100], output_tokens=[11])
LOOSE = Limits(ttft_s=1e6, itl_s=1e6)


def planner(limits, workload=WORKLOAD, node=NODE):
    return Planner(lambda servers: workload.jobs(1), limits, node=node, local=node, local_size=1)


def plan(*flags):
    return CliRunner().invoke(main, ["plan", *map(str, flags)])


def test_without_limits_capacity_is_throughput():
    each = planner(LOOSE).capacities
    assert [each.prefill, each.decode, each.local] == pytest.approx([10, 100, 1 / 0.11], rel=0.02)
    assert planner(Limits(ttft_s=0.09, itl_s=1)).capacities.prefill == 0


def test_jitter_counts_against_a_tight_itl_limit():
    steady = replace(NODE, costs=StepCosts(base_s=0.02, token_s=(0.001, 0, 0)))
    jittery = replace(steady, step_ratios=[0.9] * 9 + [1.9])
    limits = Limits(ttft_s=10, itl_s=0.045)
    capacities = [planner(limits, node=it).capacities.decode for it in (steady, jittery)]
    assert capacities[1] < capacities[0] / 2


def test_elastic_matches_local_servers_where_a_fixed_split_leaves_a_node_idle():
    layouts = planner(Limits(ttft_s=1, itl_s=0.1)).for_machine(2)
    assert [it.kind for it in layouts] == ["local", "elastic", "split"]
    local, elastic, split = (it.goodput_per_s for it in layouts)
    assert split < 0.6 * local and elastic > 0.9 * local


def test_a_rate_gets_the_smallest_layout_of_each_kind():
    small = {it.kind: it for it in planner(LOOSE).for_rate(25)}
    assert small["local"].local_servers == 3
    assert (small["split"].prefill_nodes, small["split"].decode_nodes) == (3, 1)
    large = planner(LOOSE).for_rate(2500)
    assert all(2500 <= it.goodput_per_s < 2600 for it in large)


@pytest.mark.parametrize("elastic", [False, True])
def test_every_simulated_request_finishes_in_small_pools(elastic):
    tight = replace(NODE, scheduler=replace(NODE.scheduler, num_blocks=40))
    jobs = Workload(80, prompt_tokens=range(20, 300), output_tokens=range(1, 200)).jobs(1)
    fleet = FleetSpec(hardware=tight, servers=2, decode_nodes=2, elastic=elastic)
    outcome = Simulator(jobs, Limits(0.3, 0.02), block_size=16).run(fleet, 30, to_the_end=True)
    assert outcome.reasons.total() == 80
    assert bool(outcome.reasons["prefill_busy"]) == bool(outcome.reasons["decode_busy"]) == elastic


def test_the_h200_file_gives_the_measured_step_times():
    costs = read_hardware(H200, EngineSettings()).costs
    decodes = [Work.of_streams(count, 512) for count in (1, 16, 256)]
    prompts = [Work.of_prompt(0, tokens) for tokens in (128, 512, 4096)]
    times_ms = [1e3 * costs.step_s(it) for it in decodes + prompts]
    assert times_ms == pytest.approx([4.39, 4.9, 12.5, 6.3, 12.3, 94], rel=0.01)


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_hardware_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "hardware").write_bytes(saved(H200.read_text()))
    assert read_hardware(path, EngineSettings()) == read_hardware(H200, EngineSettings())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version"),
        ({"kv_token": 5}, "kv_token: Extra"),
        ({"step_costs": {"base_s": -1}}, "step_costs: base_s"),
        ({"kv_tokens": 64}, "but 64 fit"),
    ],
)
def test_a_bad_hardware_file_is_explained(tmp_path, change, words):
    (path := tmp_path / "hardware").write_text(json.dumps(json.loads(H200.read_text()) | change))
    result = plan("--hardware", path, "--nodes=2")
    assert (result.exit_code, words in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--model=x"], "--model"), (["--trace", H200, "--prompt-tokens=5"], "--prompt-tokens")],
)
def test_a_flag_that_would_be_ignored_is_refused(flags, words):
    result = plan("--hardware", H200, "--nodes=2", *flags)
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_the_command_plans_a_trace_on_given_hardware(tmp_path):
    rows = (f"2023-11-16 18:15:{n:02},{100 + 90 * (n % 7)},{5 + n % 9}" for n in range(40))
    (trace := tmp_path / "trace.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows])
    )
    flags = ["--hardware", H200, "--kv-blocks=2000", "--nodes=3", "--trace", trace]
    figures = json.loads(plan(*flags, "--json").stdout)
    assert {it["kind"] for it in figures["layouts"]} == {"local", "split"}
    assert figures["elastic"]["prefill_nodes"] + figures["elastic"]["decode_nodes"] == 3
    longer = json.loads(plan(*flags, "--json", "--prompt-scale=4").stdout)
    assert longer["recommended"]["goodput_per_s"] < figures["recommended"]["goodput_per_s"] / 2


def test_the_command_measures_a_model_and_gives_layouts(tiny):
    flags = [f"--model={tiny}", "--requests=10", "--output-tokens=4", "--kv-blocks=512"]
    result = plan(*flags, "--json", "--rate=1")
    assert all(layout["goodput_per_s"] >= 1 for layout in json.loads(result.stdout)["layouts"])
    result = plan(*flags, "--first-token-limit=1e-9")
    assert (result.exit_code, "misses the limits" in result.stderr) == (1, True)
