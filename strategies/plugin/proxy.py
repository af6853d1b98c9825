"""Flower's legacy loop waits 12 hours by default, and does not say which client failed."""

from typing import Any

from flwr.server.client_proxy import ClientProxy

DEFAULT_TIMEOUT = 3600.0  # as in the Message API


class NodeFailure(Exception):
    """An error in a call to a client, with the id of its node."""

    def __init__(self, node: str, cause: Exception) -> None:
        super().__init__(str(cause))
        self.node = node


class BoundedProxy(ClientProxy):
    """Passes every call on with a time limit, and puts its node's id on a failure."""

    def __init__(self, proxy: ClientProxy) -> None:
        super().__init__(proxy.cid)
        self.properties, self._proxy = proxy.properties, proxy
        if hasattr(proxy, "node_id"):  # Flower's workflows address messages by it
            self.node_id = proxy.node_id

    def fit(self, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        return self._call(self._proxy.fit, ins, timeout, group_id)

    def evaluate(self, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        return self._call(self._proxy.evaluate, ins, timeout, group_id)

    def get_properties(self, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        return self._call(self._proxy.get_properties, ins, timeout, group_id)

    def get_parameters(self, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        return self._call(self._proxy.get_parameters, ins, timeout, group_id)

    def reconnect(self, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        return self._call(self._proxy.reconnect, ins, timeout, group_id)

    def _call(self, method: Any, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        try:
            return method(ins, timeout or DEFAULT_TIMEOUT, group_id)
        except Exception as error:
            raise NodeFailure(self.cid, error) from error
