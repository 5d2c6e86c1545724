import anthropic
import httpx
import openai
import pytest

from tests.support.kafka import unique_prefix
from tests.support.service import service
from tokentape.schemas.settings import LogSettings


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One service for the tests that change no setting, and never release a stall."""
    settings = LogSettings(data=tmp_path_factory.mktemp("edge"), partitions=2)
    with service(settings, edge={"heartbeat_seconds": 0.05, "drain_seconds": 0}) as running:
        yield running


@pytest.fixture
def embedded(tmp_path):
    return LogSettings(data=tmp_path / "data", topic_prefix=unique_prefix(), partitions=2)


@pytest.fixture(scope="package")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(base_url=server.url, timeout=30) as client:
        yield client
