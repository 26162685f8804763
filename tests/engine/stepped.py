"""Engines with real models, which a test steps by hand."""

import queue

from common.settings import EngineSettings
from engine import control
from engine.engine import Engine
from engine.executor import Executor
from engine.messages import JobInput, Reserve, Run, Token
from engine.startup import load_model
from engine.watchdog import StepWatchdog


class SteppedEngine(Engine):
    def __init__(self, model, compile_grammar=None, **settings):
        defaults = {"device": "cpu", "threads": 1, "kv_blocks": 256, "max_model_len": 512}
        defaults |= {"max_num_batched_tokens": 64, "fixed_speculation": True}
        self.model, self.events = load_model(EngineSettings(model, **defaults | settings)), []
        self._answers = queue.SimpleQueue()
        for storage in filter(None, [self.model.worker.storage, self.model.worker.storage.draft]):
            storage.tensor.fill_(255 if storage.shape.quantized else float("nan"))
        super().__init__(
            self.model.info.scheduler,
            Executor(self.model),
            compile_grammar=compile_grammar,
            emit=self._note,
            watchdog=StepWatchdog(),
            calibration=self.model.calibration,
            new_proposer=self.model.new_proposer,
        )

    def send(self, *commands):
        """Runs until it is idle, and returns the events."""
        self.events = []
        for command in commands:
            self.submit(command)
        while self._iterate():
            pass
        return self.events

    def call(self, command):
        self.send(command)
        return self._answers.get(timeout=120)

    def update(self, path):
        """Returns the new weights' `WeightsInfo`, or why they were refused."""
        staged = self.call(control.StageWeights(0, str(path)))
        if not isinstance(staged, control.Done):
            return staged.cause
        assert self.call(control.SwitchWeights(0)) == control.Done(True)
        return staged.result

    def sleep(self):
        assert self.call(control.Sleep(0)) == control.Done(True)

    def _note(self, output):
        self.events.extend(output.events)
        for _, reply in output.replies:
            self._answers.put(reply)

    def generate(self, prompts, sampling, choices=1):
        """The `Token`s of each (prompt, choice)."""
        outputs = {choice: [] for choice in range(choices)}
        for job_id, prompt in enumerate(prompts):
            self.send(Reserve(job_id, JobInput(prompt, outputs=outputs), priority=-99 * job_id))
        found = {}
        for job_id, event in self.send(*(Run(it, sampling) for it in range(len(prompts)))):
            assert isinstance(event, Token), event
            found.setdefault((job_id, event.choice), []).append(event)
        assert len(found) == len(prompts) * choices and not self._scheduler.pool.used
        return found

    def take_counts(self):
        """Draft tokens proposed and accepted since the last call."""
        scheduler = self._scheduler
        counts = scheduler.draft_tokens_proposed, scheduler.draft_tokens_accepted
        scheduler.draft_tokens_proposed = scheduler.draft_tokens_accepted = 0
        return counts
