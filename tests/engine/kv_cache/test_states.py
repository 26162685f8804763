"""Where recurrent states leave snapshots. test_groups.py checks that every read is right."""

import pytest

from engine.kv_cache.prefix import PrefixKeys
from engine.messages import (
    Hold,
    JobInput,
    PinSession,
    Preempted,
    Release,
    Reserve,
    Retention,
    Run,
    Token,
)
from engine.sampling.params import SamplingParams
from tests.engine.kv_cache.test_groups import SIZE, Node, next_token

STATE = 5


def hybrid(blocks=200):
    return Node((0,), blocks, state_blocks=STATE)


def with_answer(prompt, count):
    for _ in range(count):
        prompt = [*prompt, next_token(prompt, choice=0)]
    return prompt


def test_a_repeated_prompt_and_a_next_turn_resume_at_the_last_block_boundary():
    node, prompt = hybrid(), list(range(42))
    assert node.run_alone(prompt, max_tokens=30) == 0
    assert node.run_alone(prompt) == 10
    assert node.run_alone([*with_answer(prompt, 30), 9]) == 17


@pytest.mark.parametrize("length", range(40, 44))
@pytest.mark.parametrize("dropped", [1, 4, 8])
def test_a_next_turn_that_drops_the_templates_last_tokens_still_resumes(length, dropped):
    node, prompt = hybrid(), list(range(length))
    node.run_alone(prompt)
    assert node.run_alone([*prompt[:-dropped], *[99] * 20]) >= (length - 8) // SIZE


def test_the_second_prompt_with_a_shared_prefix_leaves_a_snapshot_for_the_third():
    node, system = hybrid(), list(range(42))
    assert [node.run_alone([*system, *[user] * 30]) for user in (100, 101, 102)] == [0, 0, 10]


def test_a_long_prompt_leaves_snapshots_along_its_length():
    node, document = hybrid(400), list(range(600))
    node.run_alone(document)
    assert node.run_alone([*document[:550], 0]) == 128


def test_a_long_answer_leaves_one_snapshot():
    node = hybrid()
    node.run_alone([0], max_tokens=100)
    assert len(node.scheduler.pool.keys()) == 100 // SIZE + STATE


def test_a_rolling_snapshot_is_given_up_before_a_request_is_preempted_or_kept_waiting():
    node, events = hybrid(2 * (STATE + 10) + 1), []
    for job_id in range(2):
        node.ask(Reserve(job_id, JobInput([job_id])))
        node.scheduler.handle(Run(job_id, SamplingParams(40 - 8 * job_id)))
        events += [event for _ in range(8) for _, event in node.step()]
        assert node.scheduler.kv_cache.reclaimable
    while node.scheduler.admitted:
        events += [event for _, event in node.step()]
    assert Preempted() not in events and isinstance(events[-1], Token)
    assert node.scheduler.pool.used == 0


def test_a_session_and_a_retention_keep_the_snapshot_with_the_kv():
    node, pinned, retained = hybrid(60), list(range(30)), list(range(50, 80))
    node.scheduler.handle(PinSession(7))
    node.run_alone(pinned, max_tokens=9, pin_id=7)
    assert node.scheduler.pool.used == 9 + STATE
    node.ask(Reserve(0, JobInput(retained, retention=[Retention(0, 30, 90, duration_s=99)])))
    node.scheduler.handle(Run(0, SamplingParams(1)))
    while node.scheduler.admitted:
        node.step()
    for other in range(100, 110):
        node.run_alone([other] * 20)
    assert node.run_alone([*retained, 0]) == 7
    assert node.run_alone([*with_answer(pinned, 9), 0]) == 9


def test_the_longest_request_that_a_pool_takes_fits_it_after_any_cache_hit():
    longest = (30 - 2 * STATE) * SIZE
    assert hybrid(30).config.max_tokens_per_choice() == longest
    for first_turn in range(1, longest, 3):
        node = hybrid(30)
        node.run_alone([0] * first_turn)
        assert node.run_alone([0] * (longest - 1)) == (first_turn - 1) // SIZE


def test_a_snapshot_that_is_given_up_to_make_room_for_its_own_load_is_not_loaded():
    node = hybrid(2 * STATE + 8)
    node.ask(Reserve(0, JobInput([0])))
    node.scheduler.handle(Run(0, SamplingParams(12)))
    for _ in range(6):
        node.step()
    sequence, scheduler = node.scheduler.admitted[0].lead, node.scheduler
    pages = PrefixKeys(node.groups, SIZE).state_keys(sequence.keys.of(sequence.tokens)[0])
    held = node.ask(Hold(1, keys := [*pages, b"other"], loadable=keys))
    assert held.cached and not held.to_load.keys() & scheduler.pool.keys()
    for job_id in range(2):
        scheduler.handle(Release(job_id))
    assert scheduler.pool.used == 0
