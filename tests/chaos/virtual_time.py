"""An event loop whose clock jumps to the next timer, so a seed gives one and the same run."""

import asyncio


class Deadlock(Exception):
    pass


class _Jumper:
    def __init__(self):
        self.now = 0.0

    def select(self, timeout):
        if timeout is None:
            raise Deadlock("every task waits, and no timer is set")
        self.now += timeout


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self, thread_seconds):
        """`thread_seconds()` says how long a call in a thread takes."""
        super().__init__()
        self._selector = _Jumper()
        self._thread_seconds = thread_seconds

    def time(self):
        return self._selector.now

    def run_in_executor(self, executor, function, *arguments):
        async def call():
            await asyncio.sleep(self._thread_seconds())
            return function(*arguments)

        return self.create_task(call())

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
