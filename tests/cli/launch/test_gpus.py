import asyncio
from types import SimpleNamespace

import pytest

from cli.launch import local_cluster
from cli.launch.gpus import share_gpus
from common.settings import DecodeSettings, EngineSettings, PrefillSettings, ServerSettings


@pytest.mark.parametrize(
    ("device", "gpus", "ranks", "expected"),
    [
        ("auto", 8, 1, "cuda:0/1 cuda:1/1 cuda:2/1"),
        ("cuda", 7, 2, "cuda:0/1 cuda:2/1 cuda:4/1"),
        ("auto", 2, 1, "cuda:0/2 cuda:1/1 cuda:0/2"),
        ("auto", 3, 2, "cuda:0/3 cuda:0/3 cuda:0/3"),
        ("cuda:1", 8, 1, "cuda:1/3 cuda:1/3 cuda:1/3"),
        ("auto", 0, 1, "auto/3 auto/3 auto/3"),
        ("cuda", 1, 2, "cuda/3 cuda/3 cuda/3"),  # Each server then says what it lacks.
    ],
)
def test_servers_share_gpus_only_if_there_are_too_few(device, gpus, ranks, expected):
    shares = share_gpus(device, gpus=gpus, servers=3, ranks=ranks)
    assert " ".join(f"{it.device}/{it.servers}" for it in shares) == expected


async def test_up_gives_each_server_its_gpu_and_its_share_of_that_gpu(tiny, monkeypatch):
    started = []

    async def start(*command, **options):
        started.append([it for it in command if it.startswith(("--device", "--gpu-memory"))])
        stdout = asyncio.StreamReader()
        stdout.feed_data(b"listening: grpc=127.0.0.1:1 http=127.0.0.1:2\n")
        return SimpleNamespace(stdout=stdout, wait=lambda: asyncio.sleep(0))

    async def stop_here(cluster):
        raise InterruptedError

    monkeypatch.setattr(asyncio, "create_subprocess_exec", start)
    monkeypatch.setattr(local_cluster, "count_gpus", lambda device: 2)
    monkeypatch.setattr(local_cluster.LocalCluster, "_wait_until_ready", stop_here)
    settings = EngineSettings(tiny), ServerSettings(), PrefillSettings(), DecodeSettings()
    with pytest.raises(InterruptedError):
        await local_cluster.LocalCluster(*settings)._serve(prefill_nodes=1, decode_nodes=2)
    assert started == [
        [f"--device=cuda:{gpu}", f"--gpu-memory-utilization={share}"]
        for gpu, share in ((0, 0.45), (1, 0.9), (0, 0.45))
    ]
