import asyncio
import json

import pytest
from aiohttp import web
from click.testing import CliRunner
from rich.console import Console

from cli.bench import load, processes, report, targets
from cli.bench.targets import Reply
from cli.bench.trace import read_trace
from cli.bench.workload import BenchRequest, Limits, Prompts, Workload, sped_up
from cli.main import main
from kvrelay._entry import kvrelay_command
from tests.cli.saving import SAVED

TRACE = [
    {"timestamp": 3000, "input_length": 600, "output_length": 4, "hash_ids": [0, 2]},
    {"timestamp": 1000, "input_length": 700, "output_length": 9.0, "hash_ids": [0, 1]},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_trace_keeps_its_times_and_its_shared_blocks(tmp_path, encoding):
    (path := tmp_path / "trace").write_text("\r\n\r\n".join(map(json.dumps, TRACE)), encoding)
    jobs = sped_up(read_trace(path), 2)
    assert [(job.at_s, job.output_tokens) for job in jobs] == [(0, 9), (1, 4)]
    first, second = map(Prompts(range(10**6)).of, jobs)
    assert (len(first), len(second)) == (700, 600)
    assert first[:512] == second[:512]
    assert first[512:520] != second[512:520]
    assert Prompts(range(10**6)).of(jobs[0])[:8] != first[:8]


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_trace_gives_the_same_jobs_however_it_was_saved(tmp_path, saved):
    lines = [json.dumps(row | {"note": "a\u2028b\x85c"}, ensure_ascii=False) for row in TRACE]
    (path := tmp_path / "trace").write_bytes(saved("\n".join([*lines, ""])))
    assert read_trace(path) == [
        BenchRequest(at_s=0, prompt_tokens=700, output_tokens=9, shared=((0, 512), (1, 512))),
        BenchRequest(at_s=2, prompt_tokens=600, output_tokens=4, shared=((0, 512), (2, 512))),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON"),
        ("[]", "not a JSON object"),
        ('{"timestamp": "noon"}', "timestamp"),
        ('{"timestamp": 0, "input_length": 5}', "output_length"),
        ('{"timestamp": 0, "input_length": 1.5, "output_length": 1}', "input_length"),
    ],
)
def test_a_bad_trace_line_is_named(tmp_path, line, message):
    (path := tmp_path / "trace").write_text(f"{json.dumps(TRACE[0])}\n{line}\n")
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read_trace(path)


AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.5000000,374,44
2023-11-17 00:00:01.0000000,2,7
"""


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_an_azure_trace_is_read_and_scaled_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "trace").write_bytes(saved(AZURE))
    assert read_trace(path) == [BenchRequest(0, 374, 44), BenchRequest(1.5, 2, 7)]
    scaled = read_trace(path, prompt_scale=0.1, output_scale=2)
    assert scaled == [BenchRequest(0, 37, 88), BenchRequest(1.5, 1, 14)]
    assert read_trace(path, limit=1) == [BenchRequest(0, 374, 44)]


def test_scaling_keeps_the_shared_share_of_a_prompt(tmp_path):
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, TRACE)))
    first, second = map(Prompts(range(10**6)).of, read_trace(path, prompt_scale=0.25))
    assert (len(first), first[:128]) == (175, second[:128])
    assert first[128:140] != second[128:140]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,in,out\n", "line 1: .*TIMESTAMP,ContextTokens,GeneratedTokens"),
        (f"{AZURE}noon,1,1", "line 4: TIMESTAMP"),
        (f"{AZURE}2023-11-17 00:00:02,1", "line 4: it has 2 cells"),
        (f"{AZURE}2023-11-17 00:00:02,1,0", "line 4: GeneratedTokens"),
        (AZURE.split("\n")[0], "has no requests"),
    ],
)
def test_a_bad_azure_trace_is_explained(tmp_path, text, message):
    (path := tmp_path / "trace").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_trace(path)


def test_arrivals_have_the_rate_asked_for():
    jobs = Workload(5000, prompt_tokens=[8, 16], output_tokens=range(2, 5)).jobs(rate=50)
    assert jobs[-1].at_s == pytest.approx(100, rel=0.05)
    assert {(job.prompt_tokens, job.output_tokens) for job in jobs} == {
        (prompt, output) for prompt in (8, 16) for output in (2, 3, 4)
    }


def test_goodput_counts_only_requests_within_both_limits():
    replies = [
        Reply(prompt_tokens=5, sent_at=0, arrivals=[1, 1.1, 1.2], output_tokens=3),
        Reply(prompt_tokens=5, sent_at=0, arrivals=[3, 3.1, 3.2], output_tokens=3),
        Reply(prompt_tokens=5, sent_at=0, arrivals=[1, 1.1, 4], output_tokens=3),
        Reply(prompt_tokens=5, sent_at=0, error="refused"),
    ]
    run = load.summarise(replies, Limits(ttft_s=2, itl_s=0.2))
    assert (run["share_in_time"], run["goodput_per_s"], run["errors"]) == (
        0.25,
        0.25,
        {"refused": 1},
    )
    assert (run["first_token_ms"]["p50"], run["output_tokens_per_s"]) == (1000, 2.25)


def test_limits_keep_their_released_json_keys():
    assert Limits(ttft_s=2, itl_s=0.2).to_json() == {"first_token_s": 2, "gap_s": 0.2}


async def test_concurrency_is_reached_and_not_exceeded():
    running, peaks = set(), []

    async def ask(prompt, count):
        running.add(token := object())
        peaks.append(len(running))
        for _ in range(20):
            await asyncio.sleep(0)
        running.remove(token)

    jobs = [BenchRequest(at_s=0, prompt_tokens=4, output_tokens=1)] * 12
    await load.send(ask, jobs, Prompts(range(9)), concurrency=3)
    assert (len(peaks), max(peaks)) == (12, 3)


async def test_an_openai_style_server_is_read_and_its_failures_are_reported():
    async def models(_):
        return web.json_response({"data": [{"id": "listed"}]})

    async def complete(request):
        body = await request.json()
        assert (body["model"], request.headers["Authorization"]) == ("listed", "Bearer key")
        if body["prompt"] == [429]:
            return web.Response(status=429, text="busy")
        events = [{"choices": [{"text": "a"}]}] * 2
        if body["prompt"] == [1]:
            events += [
                {"choices": [{"finish_reason": "length"}]},
                {"usage": {"completion_tokens": 2}},
            ]
        lines = [f"data: {json.dumps(event)}\n\n" for event in events]
        return web.Response(text="".join(lines) + "data: [DONE]\n\n")

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with targets.connect(
        f"http://127.0.0.1:{runner.addresses[0][1]}/v1", timeout_s=9, api_key="key"
    ) as ask:
        whole, cut, refused = [await ask([token], 2) for token in (1, 2, 429)]
    await runner.cleanup()
    assert (whole.error, whole.output_tokens, len(whole.arrivals)) == ("", 2, 2)
    assert "without a finished answer" in cut.error
    assert refused.error == "HTTP 429: busy"


@pytest.mark.parametrize(
    "flags",
    ["--rate=1 --concurrency=2", "--rate=0", "--prompt-tokens=9-3", "--plot=a.doc", "--json=no/a"],
)
def test_a_bad_flag_is_refused_before_any_request(flags):
    result = CliRunner().invoke(main, ["bench", "not a target", *flags.split()])
    assert result.exit_code == 2
    assert flags.split("=")[0] in result.output


async def test_several_processes_share_a_run_its_concurrency_and_its_prefix(tmp_path):
    prompts, running, peaks = [], set(), []

    async def complete(request):
        prompts.append((await request.json())["prompt"])
        running.add(token := object())
        peaks.append(len(running))
        await asyncio.sleep(0.1)
        running.remove(token)
        return web.Response(text='data: {"choices": [{"finish_reason": "length"}]}\n\n')

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete)])
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    flags = ["--processes=2", "--concurrency=5", "--requests=21", "--prompt-tokens=32"]
    flags += ["--shared-prefix-tokens=16", f"--json={tmp_path / 'runs'}"]
    bench = await asyncio.create_subprocess_exec(
        *kvrelay_command("bench", f"http://127.0.0.1:{runner.addresses[0][1]}", *flags)
    )
    assert await bench.wait() == 0
    await runner.cleanup()
    (run,) = json.loads((tmp_path / "runs").read_text())["runs"]
    assert (run["requests"], run["client_processes"], max(peaks)) == (21, 2, 5)
    assert len({tuple(it[:16]) for it in prompts[1:]}) == 1
    assert len({tuple(it) for it in prompts[1:]}) == 21


@pytest.mark.parametrize(
    ("cores", "concurrency", "rate", "expected"),
    [
        (16, 8, None, 1),
        (16, 128, None, 4),
        (4, 128, None, 2),
        (1, 128, None, 1),
        (16, None, 200, 4),
    ],
)
def test_a_heavier_load_gets_more_processes(monkeypatch, cores, concurrency, rate, expected):
    monkeypatch.setattr(processes, "usable_cores", lambda: cores)
    jobs = [BenchRequest(n / (rate or 1), 8, output_tokens=120) for n in range(1000)]
    run = processes.Run(connect=None, jobs=jobs, prompts=None, concurrency=concurrency)
    assert processes.processes_for(run, asked=None) == expected


@pytest.mark.parametrize("share", [0.5, 0.97])
def test_a_run_says_when_the_load_generator_was_the_limit(capsys, share):
    run = load.summarise([Reply(5, sent_at=0, arrivals=[1], output_tokens=1)], Limits(1, 1))
    run |= {"load": "rate", "level": 1, "client_processes": 2, "client_cpu_share": share}
    report.print_run(Console(), run)
    assert ("The load generator was the limit" in capsys.readouterr().out) == (share > 0.9)
