import pytest

from tests.chaos.checker import History, check_history


@pytest.mark.parametrize(
    ("start", "seen", "kinds"),
    [
        (0, "0a 1b 2c", []),
        (1, "1b 2c", []),
        (0, "1b 2c", ["lost"]),
        (0, "0a 2c", ["lost"]),
        (0, "0a 1b 1b 2c", ["duplicated"]),
        (1, "0a 1b 2c", ["reordered"]),
        (0, "0a 2c 1b", ["reordered"]),
        (0, "0a 1b 1x 2c", ["divergent", "duplicated"]),
        (0, "0a 1b 2c 3d", ["phantom"]),
        (0, "0a 1b", ["stuck"]),
    ],
)
def test_each_anomaly_of_a_history_has_its_name(start, seen, kinds):
    history = History("id", "client", start, [(int(n), event) for n, event in seen.split()])
    assert [anomaly.kind for anomaly in check_history(history, "abc")] == kinds
