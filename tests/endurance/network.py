"""Hosts on one bridge, each in a network namespace, inside a namespace that `make` has made."""

import socket
import subprocess

import pytest

SWITCH = "10.77.0.254"


def ip(command):
    subprocess.check_call(["ip", *command.split()])


def make_switch():
    if {name for _, name in socket.if_nameindex()} & {"eth0", "switch"} or _routes():
        pytest.skip("it needs an empty network namespace: run it by its make target")
    subprocess.check_call(["mount", "-t", "tmpfs", "tmpfs", "/run"])  # for the namespaces' names
    ip("link add switch type bridge")
    ip(f"address add {SWITCH}/24 dev switch")
    ip("link set switch up")
    ip("link set lo up")


def _routes():
    return subprocess.check_output(["ip", "route", "show", "table", "all"])


def add_host(number):
    """Adds a host to the bridge, and returns its namespace's name and its address."""
    name, host = f"m{number}", f"10.77.0.{number}"
    ip(f"netns add {name}")
    ip(f"link add {name} type veth peer name eth0 netns {name}")
    ip(f"link set {name} master switch up")
    ip(f"-n {name} address add {host}/24 dev eth0")
    ip(f"-n {name} link set eth0 up")
    ip(f"-n {name} link set lo up")
    return name, host
