import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import kernels, serving
from benchmarks.gpu.checkpoint import LLAMA_8B, save_random_model
from engine.kernels.cuda.runner import CudaGraphs

if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    device = torch.device("cuda:0")
    steps_s = kernels.main(device, LLAMA_8B, context=4096, graphs=CudaGraphs)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(Path(folder), LLAMA_8B, device)
        torch.cuda.empty_cache()
        serving.main(
            Path(folder),
            streams=128,
            bare_step_s=steps_s[128],
            gpus=torch.cuda.device_count(),
        )
