"""The Ray actors on which a run's virtual clients take turns.

`flwr run` reaches such actors through a SuperLink, a SuperExec and a task. For a simulation those
only add their start-up, and several copies of every message.
"""

import queue
from typing import Any

import ray
from flwr.common import FitIns, FitRes, Parameters

from scope_flwr.config import Settings
from scope_flwr.errors import WORKER_DIED, ScopeError
from scope_flwr.flower.messages import addressed, failure, result_of, within
from scope_flwr.simulation import node
from scope_flwr.simulation.local_ray import print_to_launcher
from scope_flwr.simulation.resources import Shares


class ClientWorker:
    """Answers for any virtual client. It keeps its backbone from one request to the next."""

    def answer(self, ins: FitIns) -> FitRes:
        """Return the reply of the client that the request names."""
        print_to_launcher()
        return node.answer(ins)


class RayWorkers:
    """The workers that `shares` describes, on the Ray that this process has joined.

    They begin at once to load the backbone of the `first` run.
    """

    def __init__(self, shares: Shares, first: Settings) -> None:
        # A few requests wait beside each running one, so that no worker idles between clients.
        self.at_once = 3 * shares.workers
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        kind = ray.remote(num_cpus=shares.cpus, num_gpus=shares.gpus)(ClientWorker)
        warm_up = addressed(FitIns(Parameters([], ""), {}), first, run="", site="")
        self._workers: list[Any] = [kind.remote() for _ in range(shares.workers)]
        for worker in self._workers:
            # On a cluster that others use too, some may wait long for their place.
            loaded = worker.answer.remote(warm_up).future()
            loaded.add_done_callback(lambda _, worker=worker: self._idle.put(worker))

    def send(self, number: int, ins: FitIns, timeout: float) -> FitRes:
        """Have the next idle worker answer for a client.

        Raises:
            ScopeError: If a worker has died.
        """
        try:
            return within(timeout, lambda: self._ask(ins)) or result_of(None, timeout)
        except ray.exceptions.RayTaskError as error:
            return failure(str(error.cause))
        except ray.exceptions.RayError as error:
            # A dead worker is not replaced, so whatever the quorum this federation is spent.
            raise ScopeError(WORKER_DIED) from error

    def _ask(self, ins: FitIns) -> FitRes:
        worker = self._idle.get()
        try:
            return ray.get(worker.answer.remote(ins))
        finally:
            self._idle.put(worker)
