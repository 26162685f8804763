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
