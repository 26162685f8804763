import click

from benchmarks.adapters import adapters
from benchmarks.decisions import decisions
from benchmarks.features import features
from benchmarks.fleet import fleet
from benchmarks.host.front_end import relay, step_rate
from benchmarks.host.step_cpu import step_cpu
from benchmarks.http_overhead import http_overhead
from benchmarks.kernels import kernels
from benchmarks.overload import overload
from benchmarks.pauses.measure import pauses
from benchmarks.quantization.accuracy import accuracy
from benchmarks.quantization.memory import memory
from benchmarks.reuse.loading import reuse
from benchmarks.reuse.replay import replay
from benchmarks.serving.measure import serving
from benchmarks.speculation.measure import speculation
from benchmarks.transfer import transfer
from benchmarks.weights import weights

if __name__ == "__main__":
    commands = [
        accuracy,
        adapters,
        decisions,
        http_overhead,
        features,
        fleet,
        kernels,
        memory,
        overload,
        pauses,
        relay,
        replay,
        reuse,
        serving,
        speculation,
        step_cpu,
        step_rate,
        transfer,
        weights,
    ]
    click.Group(commands=commands, help="Run these on an idle machine.")()
