import pytest
import torch

from tests.models.support import load
from tests.models.tiny import save_tiny


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny tensors gain nothing from more, and crawl when a thread loses its core."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder)
    return folder


@pytest.fixture
async def tiny(tiny_folder):
    """Loads engines over a tiny Llama, with the settings given."""
    engines = []

    def start(folder=tiny_folder, **settings):
        engines.append(load(folder, **{"format": "smollm2"} | settings))
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()
