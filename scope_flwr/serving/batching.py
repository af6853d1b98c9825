"""Let requests that wait at the same time share one pass of the model."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Runs `work` in one thread, each time on all that arrived while it was last busy.

    It never waits for a batch to fill, so a lone request starts at once. A request is never split,
    so one model answers all of its images.

    Args:
        work: Turns a list of items into as many results, in order.
        size: The most items in a batch of several requests.
    """

    def __init__(self, work: Callable[[list[Item]], list[Result]], size: int) -> None:
        self._work, self._size = work, size
        self._waiting: deque[tuple[list[Item], Future[list[Result]]]] = deque()
        self._thread = ThreadPoolExecutor(1, "model")

    def submit(self, items: list[Item]) -> Future[list[Result]]:
        """Queue one request's items, and return the future of their results."""
        future: Future[list[Result]] = Future()
        self._waiting.append((items, future))
        self._thread.submit(self._run_batch)
        return future

    def _run_batch(self) -> None:
        batch: list[Item] = []
        places = []
        while self._waiting and (not batch or len(batch) + len(self._waiting[0][0]) <= self._size):
            items, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                places.append((future, slice(len(batch), len(batch) + len(items))))
                batch += items
        try:
            results = self._work(batch) if batch else []
        except Exception as error:
            for future, _ in places:
                future.set_exception(error)
        else:
            for future, place in places:
                future.set_result(results[place])
