import asyncio

import pytest

from tokentape.streams.tasks import together


async def test_the_first_failure_is_raised_once_the_others_have_ended():
    ended = []

    async def waits():
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0)
            ended.append(True)

    async def fails():
        raise KeyError

    with pytest.raises(KeyError):
        await together(waits(), fails())
    assert ended


@pytest.mark.parametrize("turns", range(1, 5))
async def test_a_cancellation_that_meets_a_failure_is_not_forgotten(turns):
    """A worker that is deposed as it loses its partition would otherwise claim it for ever."""

    async def fails():
        raise KeyError

    task = asyncio.create_task(together(fails(), asyncio.sleep(60)))
    for _ in range(turns):
        await asyncio.sleep(0)
    assert task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
