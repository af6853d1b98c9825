# scope-flwr run method=fedprox
# FedProx (Li et al., 2020): FedAvg, with a pull towards the received model.
extends: fedavg
on_vit: null
client: scope_flwr.clients.fedprox:FedProxClient
recipe_of: fedpall
graphs: true
settings:
  prox_mu: {default: 0.01, at_least: 0, help: The strength of the pull towards the received model}
