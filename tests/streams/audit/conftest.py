import pytest

from tests.streams.audit.support import Audit
from tokentape.schemas.settings import LogSettings
from tokentape.streams.log.connect import open_log


@pytest.fixture
async def audit(log, log_settings):
    return await Audit.on(log, log_settings.data)


@pytest.fixture
async def embedded(tmp_path):
    """For what does not depend on the kind of log."""
    async with open_log(LogSettings(data=tmp_path)) as log:
        yield await Audit.on(log, tmp_path)
