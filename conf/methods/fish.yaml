# scope-flwr run method=fish
# Fish (Shi et al., 2022): Arith's chain, with the same weight for every stage.
extends: fedavg
on_vit: null
strategy: scope_flwr.strategies.arith:FishStrategy
protocols: [unseen]
recipe_of: arith
reads: [outer_lr, outer_optimizer]
fixed:
  aggregator: mean
