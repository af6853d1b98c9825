"""Flower's pool of Ray actors, driven directly.

`flwr run` reaches the same pool through a SuperLink, a SuperExec and a task. On one machine those
only add their start-up, and a copy of every message.
"""

import logging
import threading

import ray
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import FitIns, FitRes, Parameters

from scope_flwr.config import Settings
from scope_flwr.errors import WORKER_DIED, ScopeError
from scope_flwr.flower import wording
from scope_flwr.flower.environment import cluster_address
from scope_flwr.flower.messages import addressed, failure, request, result_of, within
from scope_flwr.flower.private.ray_pool import start_pool
from scope_flwr.simulation.resources import Shares

WARM_UP_SECONDS = 3600


class RayWorkers:
    """Starts Ray, or joins the cluster at RAY_ADDRESS, with the workers that `shares` describes."""

    def __init__(self, shares: Shares) -> None:
        if not cluster_address():
            # Flower fills Ray's resources with workers. Ray would count GPUs by other means.
            ray.init(
                "local",
                num_cpus=shares.workers * shares.cpus,
                num_gpus=shares.devices,
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
        self._backend = start_pool(_client_app, shares.cpus, shares.gpus)
        self._idle = threading.Semaphore(self._backend.num_workers)

    def warm_up(self, settings: Settings) -> None:
        """Have the workers load the backbone, without waiting for them."""
        ins = addressed(FitIns(Parameters([], ""), {}), settings, run="", site="")
        for _ in range(self._backend.num_workers):
            arguments = (0, request(ins, 1, WARM_UP_SECONDS))
            threading.Thread(target=self._process, args=arguments, daemon=True).start()

    def send(self, number: int, ins: FitIns, timeout: float) -> FitRes:
        """Have the next idle worker answer for the client with this number.

        Raises:
            ScopeError: If a worker has died.
        """
        try:
            reply = within(timeout, lambda: self._process(number, request(ins, number, timeout)))
        except ray.exceptions.RayError as error:
            # Flower never replaces a dead worker, so whatever the quorum this federation is spent.
            if wording.worker_died(f"{type(error)} {error}"):
                raise ScopeError(WORKER_DIED) from error
            return failure(wording.client_error(str(error)))
        return result_of(reply, timeout)

    def _process(self, number: int, message: Message) -> Message:
        context = Context(1, number, {"partition-id": number}, RecordDict(), {})
        with self._idle:
            return self._backend.process_message(message, context)[0]


def _client_app() -> ClientApp:
    from scope_flwr.simulation.node import app

    return app
