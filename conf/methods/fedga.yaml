# scope-flwr run method=fedga
# Generalization Adjustment (Zhang et al., 2023).
extends: fedavg
on_vit: null
strategy: scope_flwr.strategies.fedga:FedGaStrategy
client: scope_flwr.clients.fedga:FedGaClient
protocols: [unseen]
recipe_of: arith
graphs: true
fixed:
  aggregator: mean
settings:
  ga_step: {default: 0.2, at_least: 0, help: How far the sites' weights move in a round}
  ga_centre: {default: false, help: Subtract the mean gap from each site's gap}
