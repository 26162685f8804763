"""The flags that describe a workload and its TTFT and ITL limits, for `bench` and `plan` alike."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cli.bench.trace import read_trace
from cli.bench.workload import MAX_TOKENS, BenchRequest, Limits, Workload
from cli.flags import Command, FiniteFloat, flag, parse, source_of

POSITIVE = FiniteFloat(min=0, min_open=True)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class Several(click.ParamType):  # type: ignore[type-arg]
    """A comma-separated list of values."""

    takes_commas = True  # tells cli.config to accept a TOML list

    def __init__(self, item_type: Any, name: str) -> None:
        self._item_type, self.name = item_type, name

    def convert(self, value: Any, param: Any, ctx: Any) -> Sequence[Any]:
        return [self._item_type.convert(part, param, ctx) for part in str(value).split(",")]


class Counts(Several):
    """A comma-separated list of integers, or an inclusive range A-B."""

    def __init__(self, minimum: int = 1) -> None:
        super().__init__(click.IntRange(minimum, MAX_TOKENS), "N|A,B|A-B")

    def convert(self, value: Any, param: Any, ctx: Any) -> Sequence[int]:
        if "-" not in str(value)[1:]:
            return super().convert(value, param, ctx)
        ends = super().convert(value.replace("-", ","), param, ctx)
        if len(ends) != 2 or ends[0] > ends[1]:
            self.fail(f"{value} is not a range from low to high.", param, ctx)
        return range(ends[0], ends[1] + 1)


def workload_flags(
    *, requests: int, trace_requests: int | None = None
) -> Callable[[Command], Command]:
    count, lengths = click.IntRange(min=1), Counts()
    shape = partial(flag, topic="Workload")
    flags = [
        shape("requests", type=count, default=requests, help="Requests in one run."),
        shape("prompt_tokens", type=lengths, default="256", help="Prompt lengths to sample."),
        shape("output_tokens", type=lengths, default="64", help="Output lengths to sample."),
        shape(
            "shared_prefix_tokens",
            type=click.IntRange(min=0),
            default=0,
            help="How much of each prompt is a prefix that others share.",
        ),
        shape("prefixes", type=count, default=1, help="How many different prefixes there are."),
        shape("seed", type=int, default=0, help="Fixes the lengths and the arrival times."),
        flag(
            "trace",
            topic="Trace",
            type=FILE,
            help="Take the requests from this file: Mooncake's JSONL, or Azure's CSV.",
        ),
        flag(
            "trace_requests",
            topic="Trace",
            type=count,
            default=trace_requests,
            help="Use only this many of the trace's first requests.",
        ),
        *(
            flag(
                f"{part}_scale",
                topic="Trace",
                type=POSITIVE,
                default=1.0,
                help=f"Multiplies the trace's {part} lengths.",
            )
            for part in ("prompt", "output")
        ),
        flag(
            "first_token_limit",
            topic="Latency limits",
            type=POSITIVE,
            default=8.0,
            help="Limit on the time to first token (TTFT), in seconds.",
        ),
        flag(
            "gap_limit",
            topic="Latency limits",
            type=POSITIVE,
            default=0.25,
            help="Limit on the mean of a request's worst 10% of inter-token latencies (ITL), in "
            "seconds.",
        ),
    ]

    def decorate(command: Command) -> Command:
        for option in reversed(flags):
            command = option(command)
        return command

    return decorate


def parse_workload(values: dict[str, Any]) -> tuple[Workload, Limits]:
    workload = parse(Workload, values)
    if workload.shared_prefix_tokens > min(workload.prompt_tokens):
        raise click.UsageError("--shared-prefix-tokens is more than --prompt-tokens.")
    return workload, Limits(ttft_s=values["first_token_limit"], itl_s=values["gap_limit"])


def parse_trace(values: dict[str, Any]) -> list[BenchRequest]:
    """Empty without --trace. Raises `ValueError` for a bad file."""
    scales = {name: values[name] for name in ("prompt_scale", "output_scale")}
    if values["trace"]:
        return read_trace(values["trace"], limit=values["trace_requests"], **scales)
    refuse_ignored(["trace_requests", *scales], because="it needs --trace")
    return []


def refuse_ignored(names: Iterable[str], *, because: str) -> None:
    """Only for the command line: a settings file or the environment may serve other commands."""
    source = click.get_current_context().get_parameter_source
    for name in names:
        if source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{source_of(name)} would have no effect: {because}.")
