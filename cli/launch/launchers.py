"""The TP rank that torchrun, Open MPI or Slurm gave this process, read from its environment."""

import os
import re
import subprocess
from collections.abc import Mapping

from common.addresses import Address
from common.errors import StartupError
from engine.distributed.sharding import RankInfo, Shard

RENDEZVOUS = "KVRELAY_RENDEZVOUS"  # set for the ranks that a server starts itself
MPI_SIZE, SLURM_SIZE = "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
FIRST_PORT, PORTS = 29500, 2000  # for the rendezvous, below Linux's ephemeral ports

Environment = Mapping[str, str]


def launched_rank(tensor_parallel: int, env: Environment = os.environ) -> RankInfo | None:
    """None if no launcher, and no rank 0, started this process as one of several.

    A task of MPI or Slurm whose `tensor_parallel` is not the number of tasks starts its own ranks.
    """
    try:
        found = (
            _by_torchrun(env, tensor_parallel)
            or _by_mpi(env, tensor_parallel)
            or _by_slurm(env, tensor_parallel)
        )
    except KeyError as error:
        raise StartupError(f"the launcher did not set {error.args[0]}") from None
    except ValueError as error:
        raise StartupError(f"the launcher's rank or size: {error}") from None
    if found and tensor_parallel not in (1, ranks := found.shard.ranks):
        raise StartupError(f"--tensor-parallel is {tensor_parallel}, but WORLD_SIZE {ranks}")
    return found


def ignore_mpi_and_slurm() -> None:
    """This process and its children are then servers of their own, whatever started them."""
    for name in (MPI_SIZE, SLURM_SIZE):
        os.environ.pop(name, None)


def _by_torchrun(env: Environment, tensor_parallel: int) -> RankInfo | None:
    has_launcher = "TORCHELASTIC_RUN_ID" in env or tensor_parallel > 1
    if not (has_launcher and "RANK" in env and env.get("WORLD_SIZE", "1") != "1"):
        return None
    shard = Shard(int(env["RANK"]), int(env["WORLD_SIZE"]))
    local = Shard(int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))
    return RankInfo(
        shard=shard,
        local=local,
        rendezvous=env.get(RENDEZVOUS, "env://"),
        leader_host=env.get("MASTER_ADDR", "") if local.ranks < shard.ranks else "",
        may_see_only_its_gpu=RENDEZVOUS not in env,
    )


def _by_mpi(env: Environment, tensor_parallel: int) -> RankInfo | None:
    """Each program of a line such as `mpirun -n 1 A : -n 2 B` is a server."""
    if env.get(MPI_SIZE, "1") == "1":
        return None
    rank, program = int(env["OMPI_COMM_WORLD_RANK"]), 0
    sizes = [int(it) for it in env.get("OMPI_APP_CTX_NUM_PROCS", env[MPI_SIZE]).split()]
    while rank >= sizes[program]:
        rank, program = rank - sizes[program], program + 1
    if tensor_parallel not in (1, sizes[program]):
        return None
    shard = Shard(rank, sizes[program])
    local = Shard(int(env["OMPI_COMM_WORLD_LOCAL_RANK"]), int(env["OMPI_COMM_WORLD_LOCAL_SIZE"]))
    if shard.ranks > 1 and (host := env.get("MASTER_ADDR")):
        return _tcp_rendezvous(Address(host, _port(env, offset=0) + program), shard, local)
    if not 0 <= local.rank - rank <= local.ranks - shard.ranks:
        raise StartupError("the ranks span machines, so name rank 0's: mpirun -x MASTER_ADDR=HOST")
    # mpirun's own folder is private, and goes when the job ends.
    name = f"kvrelay-{env['PMIX_NAMESPACE']}-{program}"
    rendezvous = f"file://{env['PMIX_SERVER_TMPDIR']}/{name}"
    return RankInfo(shard=shard, local=local, rendezvous=rendezvous, may_see_only_its_gpu=True)


def _by_slurm(env: Environment, tensor_parallel: int) -> RankInfo | None:
    """The tasks of one `srun` are a server. A batch script, or a shell of `srun --pty`, is none."""
    if env.get(SLURM_SIZE, "1") == "1" or MPI_SIZE in env or "SLURM_PTY_PORT" in env:
        return None
    if tensor_parallel not in (1, int(env[SLURM_SIZE])):
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # as in 8(x3),4
    tasks_by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    shard = Shard(int(env["SLURM_PROCID"]), int(env[SLURM_SIZE]))
    local = Shard(int(env["SLURM_LOCALID"]), tasks_by_node[int(env["SLURM_NODEID"])])
    host = env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"])
    step = int(env["SLURM_STEP_ID"])  # Steps and jobs may share a machine.
    port = _port(env, offset=int(env["SLURM_JOB_ID"]) * 16) + step % 16
    return _tcp_rendezvous(Address(host, port), shard, local)


def _tcp_rendezvous(address: Address, shard: Shard, local: Shard) -> RankInfo:
    return RankInfo(
        shard=shard,
        local=local,
        rendezvous=f"tcp://{address}",
        leader_host=address.host,
        may_see_only_its_gpu=True,
    )


def _port(env: Environment, *, offset: int) -> int:
    return int(env.get("MASTER_PORT") or FIRST_PORT + offset % PORTS)


def _first_host(nodes: str) -> str:
    try:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise StartupError(f"set MASTER_ADDR to the first host of {nodes}: {error}") from None
    return hosts.split()[0]
