import math

import psutil
import pytest

from tokentape.models.local import container


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_CGROUP", tmp_path)
    return tmp_path


def test_limits_are_read_from_the_control_group(cgroup):
    (cgroup / "cpu.max").write_text("150000 100000\n")
    (cgroup / "memory.max").write_text(f"{psutil.Process().memory_info().rss + 50_000_000}\n")
    assert container.cpu_limit() == 1.5
    assert container.free_memory() == pytest.approx(50_000_000, rel=0.2)


def test_without_limits_the_machine_decides(cgroup):
    (cgroup / "cpu.max").write_text("max 100000\n")
    (cgroup / "memory.max").write_text("max\n")
    assert container.cpu_limit() == math.inf
    assert container.free_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.5)
