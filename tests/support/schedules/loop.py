"""An event loop with no clock, sockets or threads of its own."""

import asyncio
import selectors


class _Selector(selectors.SelectSelector):
    def __init__(self, wait):
        super().__init__()
        self._wait = wait

    def select(self, timeout=None):
        self._wait(timeout)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time jumps to the next timer. Delays are whole milliseconds, so that events often fall in one turn."""

    def __init__(self, rng):
        self.now_s = 1000.0
        self.between_turns = lambda at_rest: None
        self._rng = rng
        super().__init__(_Selector(self._wait))

    def time(self):
        return self.now_s

    def lag_s(self):
        return self._rng.choice((0, 0, 0.001, 0.001, 0.002, 0.005, 0.02))

    def run_in_executor(self, executor, function, *arguments):
        """As in a thread, work that has begun is done even if its caller has left, and its result comes later."""
        future = self.create_future()

        def work():
            if future.cancelled():
                return
            try:
                outcome = future.set_result, function(*arguments)
            except Exception as error:
                outcome = future.set_exception, error
            self.call_later(self.lag_s(), lambda: future.cancelled() or outcome[0](outcome[1]))

        self.call_later(self.lag_s(), work)
        return future

    def _wait(self, timeout_s):
        assert timeout_s is not None, f"no timer is left to wake {asyncio.all_tasks(self)}"
        self.between_turns(at_rest=timeout_s > 0)
        self.now_s += timeout_s
