"""Follow runs and studies from outside: callbacks, and MLflow. docs/tracking.md has the events."""

from scope_flwr.tracking.callbacks import Callback
from scope_flwr.tracking.mlflow_logger import MlflowLogger

__all__ = ["Callback", "MlflowLogger"]
