# scope-flwr run method=transfed
extends: fedavg
strategy: scope_flwr.strategies.transfed:TransFedStrategy
networks: [focalnet]
protocols: [per_site]
recipe_of: transfed
reads: [server_training]
settings:
  embedding_size: {default: 128, at_least: 1, help: The length of each site's embedding}
  late_sites:
    default: null
    type: str
    may_change: true  # only to let new sites join
    help: Sites that join after training, by name as in `a+b`, or as a number to draw
  join_rounds: {default: 10, at_least: 1, help: The exchanges in which they fit their embeddings}
recipes:
  tuned:
    network: focalnet
    network_width: 32
    network_depth: 2
    partition: dirichlet
    num_clients: 10
    comm: 20
    local_epochs: 2
    batch_size: 16
    optimizer: adamw
    lr_policy: cosine
    lr: 0.01
    server_epochs: 10
    server_optimizer: adam
    server_lr: 0.0003
  paper:
    network: focalnet
    partition: dirichlet
    num_clients: 100
    client_fraction: 0.1
    comm: 1500
    local_epochs: 5
    batch_size: 64
    momentum: 0
    weight_decay: 1.0e-5
    server_weight_decay: 0.001
