import click

from benchmarks.adapters import adapters
from benchmarks.decisions import decisions
from benchmarks.doors import doors
from benchmarks.features import features
from benchmarks.kernels import kernels
from benchmarks.overload import overload
from benchmarks.relay import relay
from benchmarks.serving import serving
from benchmarks.transfer import transfer

if __name__ == "__main__":
    commands = [adapters, decisions, doors, features, kernels, overload, relay, serving, transfer]
    click.Group(commands=commands, help="Run these on an idle machine.")()
