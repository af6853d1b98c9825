"""SCOPE with one more loss at the sites, and momentum at the server."""

from torch.nn import functional as F

from scope_flwr.clients import ScopeClient
from scope_flwr.strategies import ScopeStrategy

MOMENTUM = 0.3


class CompactClient(ScopeClient):
    def further_losses(self, features, labels):
        """The mean cosine distance between two images of one class."""
        units = F.normalize(features, dim=1)
        same_class = labels[:, None] == labels[None, :]
        distance = ((1 - units @ units.T) * same_class).sum() / same_class.sum()
        return {"compact": self.settings.compact_weight * distance}


class MomentumStrategy(ScopeStrategy):
    def aggregate(self, round):
        """FedAvgM (Hsu et al., 2019). `round.state` is checkpointed, so the run can be resumed."""
        before = round.state.get("velocity", {})
        velocity = round.state["velocity"] = {
            name: MOMENTUM * before.get(name, 0) + mean - round.previous[name]
            for name, mean in round.mean().items()
        }
        return {name: round.previous[name] + velocity[name] for name in velocity}
