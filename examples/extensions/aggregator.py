"""Server momentum (FedAvgM, Hsu et al., 2019) as an aggregator.

scope-flwr run aggregator=examples/extensions/aggregator.py:Momentum step_momentum=0.5

It reads only the mean of the uploads, so it works with secure_aggregation=true too.
"""

from dataclasses import dataclass, field


@dataclass
class Momentum:
    step_momentum: float = field(
        default=0.3,
        metadata={"help": "The share of the last step that is kept", "at_least": 0, "at_most": 1},
    )

    def __call__(self, round):
        before = round.state.get("velocity", {})  # The state is checkpointed, so a run can resume.
        velocity = round.state["velocity"] = {
            name: self.step_momentum * before.get(name, 0) + mean - round.previous[name]
            for name, mean in round.mean().items()
        }
        return {name: round.previous[name] + step for name, step in velocity.items()}
