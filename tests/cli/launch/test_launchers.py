"""Ranks from the variables that launchers set on several machines."""

import pytest
import torch

from cli.launch.launchers import launched_rank
from common.errors import StartupError
from engine.distributed.sharding import RankInfo, Shard
from engine.kernels.selector import select_device

MPI = {
    "OMPI_COMM_WORLD_SIZE": "6",
    "OMPI_APP_CTX_NUM_PROCS": "2 4",
    "OMPI_COMM_WORLD_RANK": "5",
    "OMPI_COMM_WORLD_LOCAL_RANK": "2",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "3",
}
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),3",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "MASTER_ADDR": "fd00::1",
}


def test_a_program_of_an_mpi_line_that_spans_machines_needs_rank_0_s_host():
    with pytest.raises(StartupError, match="MASTER_ADDR"):
        launched_rank(1, MPI)
    found = launched_rank(4, MPI | SLURM | {"MASTER_ADDR": "a"})
    assert (found.shard, found.local, found.rendezvous) == (
        Shard(3, 4),
        Shard(2, 3),
        "tcp://a:29501",
    )
    assert launched_rank(2, MPI | SLURM) is None  # Each task starts two ranks of its own.


def test_only_the_tasks_of_an_srun_are_ranks():
    found = launched_rank(1, SLURM)
    assert (found.shard, found.local) == (Shard(5, 7), Shard(1, 3))
    assert (found.rendezvous, found.leader_host) == ("tcp://[fd00::1]:29613", "fd00::1")
    batch_script = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
    for env in (
        batch_script,
        SLURM | {"SLURM_PTY_PORT": "1"},
        SLURM | {"SLURM_STEP_NUM_TASKS": "1"},
    ):
        assert launched_rank(1, env) is None


def test_a_launched_rank_that_sees_one_gpu_takes_it(monkeypatch):
    for count, index in ((1, 0), (4, 1)):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        assert select_device("cuda", launched_rank(1, SLURM)).index == index
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(StartupError, match="this needs 2"):
        select_device("cuda", RankInfo(shard=Shard(1, 2), local=Shard(1, 2)))
