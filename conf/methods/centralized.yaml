# scope-flwr run method=centralized
# A baseline: the same network, trained on the clients' splits pooled.
extends: fedavg
protocols: [unseen]
pooled: true
fixed:
  aggregator: mean
