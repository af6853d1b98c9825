"""Flower's pool of Ray actors, used without a SuperLink."""

from collections.abc import Callable

from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend
from flwr.supercore.task_identity import TaskIdentity


def start_pool(app: Callable[[], ClientApp], cpus: int, gpus: float) -> RayBackend:
    """Fill Ray's resources with workers that each have `cpus` and `gpus`, and that run `app()`."""
    # Flower builds a message only inside a task, so this process poses as one.
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    pool = RayBackend({"client_resources": {"num_cpus": cpus, "num_gpus": gpus}})
    pool.build(app)
    return pool
