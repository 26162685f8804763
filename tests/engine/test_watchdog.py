import pytest

from engine.watchdog import StepWatchdog


@pytest.mark.parametrize(
    ("last_s", "rows", "patience_s"),
    [(0.01, 4, 3), (2, 4, 8), (2, 1, 8), (0.5, 160, 20), (0.03, 256, 3)],
)
def test_a_step_is_a_stall_only_beyond_what_the_last_one_explains(last_s, rows, patience_s):
    watchdog = StepWatchdog()
    watchdog.begin(0)
    watchdog.rows = 4
    while watchdog.check() < last_s:
        pass
    watchdog.end(last_s)
    assert [watchdog.check() for _ in range(99)] == [0] * 99
    watchdog.begin(50)
    watchdog.rows = rows
    while (waited_s := watchdog.check()) < 99 and not watchdog.stalled_s:
        pass
    assert waited_s == patience_s
    watchdog.end(60)
    assert not watchdog.stalled_s


def test_a_step_that_compiles_is_no_stall_but_the_next_may_be():
    watchdog = StepWatchdog()
    for is_compiling in (True, False):
        watchdog.begin(0)
        watchdog.rows = 1
        if is_compiling:
            watchdog.excuse()
        assert max(watchdog.check() for _ in range(41)) == 10  # --step-timeout still counts it.
        assert watchdog.stalled_s == (0 if is_compiling else 10)
        watchdog.end(10)
