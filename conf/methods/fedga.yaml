# scope-flwr run method=fedga
# Generalization Adjustment (Zhang et al., 2023).
extends: fedavg
on_vit: null
strategy: scope_flwr.strategies.fedga:FedGaStrategy
client: scope_flwr.clients.fedga:FedGaClient
protocols: [unseen]
recipe_of: arith
reads: [ga_step, ga_centre]
