"""What a grammar may cost, and how its child process is held to that."""

import resource
import signal
import sys
from pathlib import Path

COMPILE_S = 3  # CPU time to translate a grammar, and again to compile it
COMPILE_BYTES = 160 << 20
TOKEN_S = 1  # CPU time for one token of one choice
# All the choices of a job together get `TOKEN_S` in a step, and this for each token consumed.
EXTRA_S_PER_TOKEN = 0.01
MATCHER_BYTES = 512 << 20  # for all the jobs that use one grammar
# Smaller than a thread's stack, because a decode node of the first release compiles in a thread.
STACK_BYTES = 3 << 19


def limit_cpu(seconds: float) -> None:
    """After this much more CPU time, SIGPROF ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(extra_bytes: int) -> None:
    """Lets the address space grow by this much. Only Linux enforces such a limit."""
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        set_soft_limit(resource.RLIMIT_AS, pages * resource.getpagesize() + extra_bytes)


def set_soft_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def describe_death(signal_number: int, *, seconds: float, memory_bytes: int) -> str:
    """Which limit ended a child process, as the predicate of a sentence."""
    if signal_number == signal.SIGPROF:
        return f"takes over {seconds:g} s"
    if signal_number == signal.SIGABRT:  # how Rust ends when an allocation fails
        return f"takes over {memory_bytes >> 20} MiB"
    return "crashes llguidance; its rules may nest too deeply"
