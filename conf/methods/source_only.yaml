# scope-flwr run method=source_only
# A baseline: DualAdapt's server, with as many passes over the source and no help from the sites.
extends: fedavg
on_vit: null
strategy: scope_flwr.strategies.source_only:SourceOnlyStrategy
protocols: [unlabelled]
recipe_of: dualadapt
graphs: true
reads: [server_epochs]
fixed:
  aggregator: mean
settings:
  pretrain_epochs:
    default: 2
    at_least: 1
    help: Passes over the server's images before the sites take part. DualAdapt reads it too
