"""Who is blamed for what, on a clock that the test moves."""

import math
import signal

from tarry.launch import clock
from tarry.launch.referee import START_SECONDS, Arrival, Meeting, Referee, Verdict, listing


class Job:
    def __init__(self, count=2, timeout=10, started=True):
        self.now = 0.0
        self.referee = Referee(count, timeout, lambda: self.now)
        if started:
            self.run(1, busy=range(count))

    def run(self, seconds, busy=(), idle=()):
        for _ in range(seconds):
            self.now += 1
            for rank in (*busy, *idle):
                self.referee.report(rank, f"train.py:{rank + 20}", rank in busy, [])
        return self.referee.verdict()

    def arrive(self, rank, label="a sum", waits=False, value=None):
        arrival = Arrival(label, f"train.py:{rank + 7}", waits, value)
        return self.referee.report(rank, "", True, [arrival])


def test_work_of_any_length_is_no_stall():
    job = Job()
    assert job.run(100, busy=[0], idle=[1]) is None
    job.referee.finished(1, 0)
    assert job.run(100, busy=[0], idle=[1]) is None
    assert not job.referee.all_finished
    job.referee.finished(0, 0)
    assert job.referee.all_finished
    for rank in (0, 1):
        job.referee.exited(rank, 0)
    assert job.referee.verdict() == Verdict(0, "")


def test_a_meeting_gives_every_value_once_all_have_come():
    job = Job()
    assert job.arrive(0) == job.arrive(1) == []
    assert job.arrive(1, waits=True, value="b") == []
    assert job.arrive(0, value="a") == [Meeting(2, ["a", "b"])]


def test_the_rank_that_does_not_come_is_blamed_though_it_is_busy():
    job = Job(3)
    job.arrive(0), job.arrive(2)
    assert job.run(10, busy=[1], idle=[0, 2]) is None
    status, reason = job.run(1, busy=[1], idle=[0, 2])
    assert status == 124
    assert "rank 1 did not come to a sum, where rank 0 is waiting at train.py:7" in reason
    assert "rank 1 is at train.py:21" in reason


def test_a_rank_that_lags_but_moves_is_not():
    job = Job()
    for _ in range(5):
        job.arrive(0)
    for _ in range(5):
        assert job.run(8, idle=[0, 1]) is None
        job.arrive(1)


def test_a_silent_rank_is_blamed():
    status, reason = Job().run(11, busy=[0])
    assert status == 124
    assert reason.startswith("rank 1 did not answer")
    assert "last seen at train.py:21" in reason


def test_a_deadlock_is_found_with_no_collective():
    job = Job()
    job.referee.finished(0, 0)
    assert job.run(11, idle=[0, 1]).reason.startswith("rank 1 did no work")


def test_a_slow_start_is_allowed_for_but_not_for_ever():
    job = Job(started=False)
    job.arrive(0)
    assert job.run(30, idle=[0]) is None
    assert job.run(int(START_SECONDS), idle=[0]).reason.startswith("rank 1 did not answer")


def test_no_timeout():
    assert Job(timeout=math.inf).run(1000) is None


def test_finishing_early_needs_no_timeout():
    job = Job()
    job.arrive(0)
    job.referee.finished(1, 0)
    assert not job.referee.all_finished
    assert job.referee.verdict().reason.startswith("rank 1 finished without coming to a sum")


def test_ranks_that_part_are_never_paired():
    job = Job()
    job.arrive(0, "a sum", waits=True)
    assert job.arrive(1, "a gather", waits=True) == []
    reason = job.referee.verdict().reason
    assert "rank 0 came to a sum at train.py:7\n  rank 1 came to a gather at train.py:8" in reason


def test_a_death_is_blamed_before_what_it_caused():
    job = Job(3)
    job.referee.finished(0, 1)
    job.referee.exited(2, -signal.SIGABRT)
    assert job.referee.verdict() is None
    job.referee.exited(1, -signal.SIGKILL)
    assert job.run(1) == Verdict(137, "rank 1 was killed by SIGKILL")


def test_of_two_failures_the_first_is_blamed():
    job = Job()
    job.referee.finished(1, 3)
    job.referee.exited(0, -signal.SIGABRT)
    job.referee.exited(1, -signal.SIGKILL)
    assert job.run(1) == Verdict(3, "rank 1 failed with exit status 3")


def test_a_long_list_of_ranks_is_cut_short():
    assert listing("rank", range(2)) == "ranks 0 and 1"
    assert listing("rank", range(100)) == "ranks 0, 1, 2, 3 and 96 more"


def test_time_spent_suspended_does_not_count(monkeypatch):
    readings = iter([0, 0.25, 3600, 3600.5])
    monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": readings.__next__}))
    watch = clock.Clock()
    assert [watch(), watch(), watch()] == [0.25, 1.25, 1.75]
