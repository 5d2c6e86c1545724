import openai
import pytest

from tests.streams.jobs.support import open_shop
from tests.support.service import service
from tokentape.schemas.settings import LogSettings


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with service(LogSettings(data=tmp_path_factory.mktemp("data"), partitions=2)) as running:
        yield running


@pytest.fixture(scope="package")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


@pytest.fixture(scope="package")
def shop(server, tmp_path_factory):
    """One runner that no test harms. Tests tell their calls apart by order number."""
    with open_shop(server.url, tmp_path_factory.mktemp("shop")) as opened:
        opened.start()
        yield opened
