# scope-flwr run method=source_only
# A baseline: DualAdapt's server, with as many passes over the source and no help from the sites.
extends: fedavg
on_vit: null
strategy: scope_flwr.strategies.source_only:SourceOnlyStrategy
protocols: [unlabelled]
recipe_of: dualadapt
reads: [pretrain_epochs, server_epochs]
