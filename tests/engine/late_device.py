"""A stand-in for a GPU, over the CPU's kernels: its results come late, and only by an event.

Whatever would make the host wait for a real one raises instead.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode

from engine import worker as worker_module
from engine.sampling import adjustments

HOST_READS = {"tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__index__"}
PAGEABLE_COPIES = {"tensor", "new_tensor", "as_tensor"}


def is_synchronous_index(index):
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(it, list) or getattr(it, "dtype", None) == torch.bool for it in parts)


class LateDevice(TorchFunctionMode):
    """`log` has "forward" for each launch, and "wait" for each wait for a step's results."""

    def __init__(self):
        super().__init__()
        self.log, self._downloads, self._is_checking = [], [], True

    def install(self, worker, monkeypatch):
        runner, launch = worker._runner, worker.launch
        worker.sampled_tokens = sampled = torch.zeros(4096, dtype=torch.int32)

        def forward(batch, on_kv_written):
            self.log.append("forward")
            with self._unchecked():
                for row, token in enumerate(batch.tokens):
                    batch.tokens[row] = int(sampled[-1 - token]) if token < 0 else token
                logits = runner(batch, on_kv_written)
                forward.states = runner.states
                return logits

        def sample(logits, requests):
            with self._unchecked():
                sampled[: len(requests)] = runner.sample(logits, requests)
            return sampled[: len(requests)]

        def checked_launch(*arguments):
            with self:
                launch_sampling = launch(*arguments)

            def checked():
                with self:
                    return launch_sampling()

            return checked

        forward.set_adapter, forward.warm_up = runner.set_adapter, runner.warm_up
        worker._runner, worker._sampler._kernel, worker.launch = forward, sample, checked_launch
        monkeypatch.setattr(worker_module, "record_event", self._record_event)
        apply_processors = self._unchecked()(adjustments.apply_processors)
        monkeypatch.setattr(adjustments, "apply_processors", apply_processors)

    def idle_steps(self):
        """The steps that were launched with none running."""
        running = idle = 0
        for entry in self.log:
            idle += entry == "forward" and not running
            running += 1 if entry == "forward" else -1
        return idle

    def __torch_function__(self, function, types, arguments=(), named=None):
        name, named = function.__name__, named or {}
        if self._is_checking:
            assert name not in HOST_READS | PAGEABLE_COPIES, f"{name} waits for the device"
            if name in ("__getitem__", "__setitem__"):
                assert not is_synchronous_index(arguments[1]), "this index waits for the device"
            if name == "to" and "cpu" in arguments[1:]:
                assert named.get("non_blocking"), "this copy waits for the device"
                self._downloads.append((torch.full_like(arguments[0], -7), arguments[0].clone()))
                return self._downloads[-1][0]
        return function(*arguments, **named)

    def _record_event(self, device):
        downloads, self._downloads = self._downloads, []

        @torch.inference_mode()
        def wait():
            self.log.append("wait")
            for target, source in downloads:
                target.copy_(source)

        return wait

    @contextlib.contextmanager
    def _unchecked(self):
        before, self._is_checking = self._is_checking, False
        try:
            yield
        finally:
            self._is_checking = before
