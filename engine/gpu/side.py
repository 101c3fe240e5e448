"""Work for the device that goes on beside the steps."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class SideThread:
    """A thread with a stream of its own, so work may wait for the device and still hold up no step.

    Work runs in the order of the calls, each after the steps that were queued before it. When its future is done, so
    is the device. Off a GPU it is only a thread.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._thread = ThreadPoolExecutor(1, "kvgate-side")

    def submit(self, work: Callable[[], object]) -> Future[object]:
        if self._stream is None:
            return self._thread.submit(work)
        return self._thread.submit(self._run, mark(self._device), work)

    def _run(self, wait_for_steps: Callable[[], None], work: Callable[[], object]) -> None:
        torch.cuda.set_device(self._device)  # or this thread would take memory for a context on the first GPU
        wait_for_steps()
        with torch.cuda.stream(self._stream):
            try:
                work()
            finally:
                mark(self._device)()


def mark(device: torch.device) -> Callable[[], None]:
    """Calling what this returns sleeps, in any thread, until the work queued so far on the current stream is done."""
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(device))
    return event.synchronize
