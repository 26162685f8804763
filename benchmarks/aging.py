"""Ages a prefill pool and a decode pool with seeded chat traffic, on the real schedulers."""

import itertools
import random
from collections import defaultdict, deque

from engine import messages
from engine.config import SchedulerConfig
from engine.kv_cache.layout import BlockRuns
from engine.messages import Destination, JobInput, Run
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler

CONCURRENCY = 24
MAX_PROMPT_TOKENS = 6000
TOKEN = 0  # what every step samples


class SplitPair:
    """A prefill and a decode scheduler that hand requests over as the servers do, with no model.

    A third of the requests continue a recent conversation, and half of the others start with one
    of eight system prompts. Lengths are log-normal: a median of 400 new tokens in, and 100 out.
    """

    def __init__(self, *, pool_blocks: int, block_size: int, seed: int = 0) -> None:
        config = SchedulerConfig(
            num_blocks=pool_blocks, block_size=block_size, max_num_seqs=64, token_budget=512
        )
        self.prefill, self.decode = Scheduler(config), Scheduler(config)
        self._chance, self._ids = random.Random(seed), itertools.count()
        self._system_prompts = [self._text(self._chance.randint(50, 600)) for _ in range(8)]
        self._conversations: deque[list[int]] = deque(maxlen=100)
        self._live: dict[int, tuple[JobInput, int]] = {}  # with the length of its answer
        self._awaiting_lease: deque[int] = deque()
        self._pushed: dict[int, list[BlockRuns]] = defaultdict(list)

    def serve(self, requests: int) -> None:
        """Starts that many requests as others end, and leaves the last ones running."""
        for _ in range(requests):
            while len(self._live) >= CONCURRENCY:
                self._step()
            if self._conversations and self._chance.random() < 1 / 3:
                prefix = self._chance.choice(self._conversations)
            else:
                prefix = self._chance.choice(self._system_prompts) * self._chance.randrange(2)
            prompt = prefix + self._text(self._length(median=400))
            self._start(prompt[:MAX_PROMPT_TOKENS], answer_tokens=1 + self._length(median=100))

    def push_prompt(self, tokens: int) -> list[BlockRuns]:
        """Serves an uncached prompt among the running requests. Returns each chunk's runs."""
        job_id = self._start(self._text(tokens), answer_tokens=2)
        chunks = self._pushed[job_id]
        while job_id in self._live:
            self._step()
        return chunks

    def _length(self, median: int) -> int:
        return min(1 + int(median * self._chance.lognormvariate(0, 0.9)), 10 * median)

    def _text(self, tokens: int) -> list[int]:
        return [self._chance.randrange(1, 2**31)] * tokens

    def _start(self, prompt: list[int], answer_tokens: int) -> int:
        job_id = next(self._ids)
        self._live[job_id] = (job_input := JobInput(prompt, arrived_at=job_id)), answer_tokens
        self.prefill.handle(messages.Reserve(job_id, job_input))
        return job_id

    def _step(self) -> None:
        for scheduler in (self.prefill, self.decode):
            chunks = scheduler.plan()
            for chunk in chunks:
                if chunk.push_chunk:
                    self._pushed[chunk.job_id].append(chunk.push_chunk.runs)
            scheduler.complete(chunks, [TOKEN] * len(chunks))
        self.decode.take_events()
        for job_id, event in self.prefill.take_events():
            if isinstance(event, messages.Reserved):
                self._awaiting_lease.append(job_id)
            elif isinstance(event, messages.Token):
                self.prefill.handle(messages.Release(job_id))
                self.decode.handle(messages.Load(job_id))
                sampling = SamplingParams(self._live[job_id][1])
                self.decode.handle(Run(job_id, sampling, outputs={0: [TOKEN]}))
        running = {*self.prefill.waiting, *self.prefill.admitted, *self.decode.admitted}
        for job_id in sorted(self._live.keys() - running):
            job_input, answer_tokens = self._live.pop(job_id)
            self._conversations.append(job_input.prompt + [TOKEN] * answer_tokens)
            self._pushed.pop(job_id, None)
        while self._awaiting_lease and self._lease(self._awaiting_lease[0]):
            self._awaiting_lease.popleft()

    def _lease(self, job_id: int) -> bool:
        job_input, answer_tokens = self._live[job_id]
        self.decode.handle(messages.Receive(job_id, job_input))
        lease = dict(self.decode.take_events())[job_id]
        if not isinstance(lease, messages.Reserved):
            return False
        destination = Destination(job_id, lease.tables)
        self.prefill.handle(Run(job_id, SamplingParams(answer_tokens), destination=destination))
        return True
