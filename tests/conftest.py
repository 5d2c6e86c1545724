import os

import pytest

from tests.support.kafka import new_broker, require_kafka, unique_prefix
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.connect import open_log


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """The address of a real broker: TOKENTAPE_TEST_KAFKA, or one started for this run."""
    if address := os.getenv("TOKENTAPE_TEST_KAFKA"):
        yield address
        return
    require_kafka()
    with new_broker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker.address
        broker.kill()  # Its data is of no more use, and a clean stop syncs every partition.


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.kafka)])
def log_settings(request, tmp_path):
    """Settings for an empty log, once of each kind."""
    address = request.getfixturevalue("kafka") if request.param == "kafka" else None
    return LogSettings(kafka=address, data=tmp_path / "data", topic_prefix=unique_prefix())


@pytest.fixture
async def log(log_settings):
    async with open_log(log_settings) as opened:
        yield opened
