"""A job whose grammar masks are late sits steps out, and the others go on."""

from concurrent.futures import Future

from engine.messages import JobInput, Rejected, Release, Reserve, Run, Stop
from engine.sampling.params import SamplingError, SamplingParams
from tests.engine.scheduler.test_scheduler import Rig


class PlantedMasks:
    def __init__(self):
        self.closed = False

    def update(self, requests):
        self.requests, self.future = requests, Future()
        return self.future

    def finish(self):
        for request in self.requests:
            request.matcher.length = request.length
        self.future.set_result(None)

    def close(self):
        self.closed = True


def with_a_grammar_job(prompt, choices=1):
    rig, masks = Rig(), PlantedMasks()
    rig.scheduler._find_grammar = lambda grammar_id: lambda: masks
    rig.scheduler.handle(Reserve(0, JobInput(prompt, outputs={n: [] for n in range(choices)})))
    rig.scheduler.plan()
    rig.scheduler.handle(Run(0, SamplingParams(9, grammar="planted"), grammar_id=1))
    return rig, masks


def step(rig):
    rig.scheduler.request_masks()
    return [chunk.job_id for chunk in rig.step()]


def test_a_long_prompt_that_awaits_its_mask_keeps_no_other_out():
    rig, masks = with_a_grammar_job([1] * 60)
    assert step(rig) == []
    rig.start(1, [2] * 61)
    assert step(rig) == [1]
    masks.finish()
    assert step(rig) == [0]
    rig.scheduler.handle(Release(0))
    assert masks.closed


def test_choices_keep_their_shared_kv_while_they_wait():
    rig, masks = with_a_grammar_job([1, 2], choices=2)
    step(rig)
    masks.finish()
    assert (step(rig), step(rig)) == ([0], [])
    rig.scheduler.handle(Stop(0, choice=1))
    rig.start(1, [3, 3, 3], max_tokens=9)
    assert (step(rig), step(rig)) == ([1], [1])
    masks.finish()
    chunks = rig.scheduler.plan()
    rig.compute(chunks)
    assert rig.slots[chunks[0].blocks[0], 1] == (1, 2)


def test_a_failed_mask_rejects_its_job():
    rig, masks = with_a_grammar_job([1])
    step(rig)
    masks.future.set_exception(SamplingError("too slow"))
    assert step(rig) == [] and masks.closed
    assert dict(rig.scheduler.take_events())[0] == Rejected("too slow")
