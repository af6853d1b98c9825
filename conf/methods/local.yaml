# scope-flwr run method=local
# A baseline: each site trains alone, from the same start.
extends: fedavg
on_vit: null
protocols: [per_site]
recipe_of: fedpall
private: all
reads: [own_head]
fixed:
  aggregator: mean
  head_init: random
