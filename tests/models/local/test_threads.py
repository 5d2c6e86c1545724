from types import SimpleNamespace

import pytest
import torch

from tokentape.models.local import threads


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, where `run` lets a second pass under the given loads."""
    state = SimpleNamespace(now=0.0, own=0.0, busy=0.0, quota=99, threads=None)

    def cpu_times(percpu):
        return [SimpleNamespace(user=state.busy / 8, nice=0, system=0)] * 8

    def run(governor, own, others):
        state.now, state.own, state.busy = state.now + 1, state.own + own, state.busy + own + others
        governor.apply()
        return state.threads

    clock = SimpleNamespace(monotonic=lambda: state.now, process_time=lambda: state.own)
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads, "os", SimpleNamespace(sched_getaffinity=lambda _: range(8)))
    monkeypatch.setattr(
        threads, "psutil", SimpleNamespace(cpu_times=cpu_times, cpu_count=lambda logical: 8)
    )
    monkeypatch.setattr(threads, "cpu_limit", lambda: state.quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: state.threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(state, "threads", count))
    state.run = run
    return state


def test_cores_that_other_processes_use_are_left_to_them(machine):
    governor = threads.ThreadGovernor(None, shares_process=False)
    loads = [(8, 0), (7, 0.2), (5, 3), (1, 7.9), (1, 0)]
    assert [machine.run(governor, *load) for load in loads] == [8, 8, 5, 1, 8]


def test_the_event_loop_a_quota_and_a_fixed_count_are_respected(machine):
    assert machine.run(threads.ThreadGovernor(None, shares_process=True), 0, 0) == 7
    assert machine.run(threads.ThreadGovernor(6, shares_process=True), 0, 8) == 6
    machine.quota = 2.5
    assert machine.run(threads.ThreadGovernor(None, shares_process=False), 0, 0) == 2
