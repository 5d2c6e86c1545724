from types import SimpleNamespace

import pytest

from tests.models.local import fake_gpu
from tokentape.models.local import cuda, generator
from tokentape.models.local.cpu import CpuRunner


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The time by which steps are paced. It moves only if a test moves it."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(generator, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture
def spans(monkeypatch):
    """The spans of each step that has run."""
    seen, logits = [], CpuRunner.logits
    monkeypatch.setattr(CpuRunner, "logits", lambda self, s: seen.append(s) or logits(self, s))
    return seen


@pytest.fixture
def gpu(monkeypatch):
    """Lets the GPU's runner work on the CPU."""
    monkeypatch.setattr(cuda, "GRAPH_SIZES", (1, 4, 16))
    with fake_gpu.installed(monkeypatch):
        yield
