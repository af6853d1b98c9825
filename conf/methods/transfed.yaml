# scope-flwr run method=transfed
extends: fedavg
strategy: scope_flwr.strategies.transfed:TransFedStrategy
networks: [focalnet]
protocols: [per_site]
recipe_of: transfed
reads: [embedding_size, late_sites, join_rounds, server_epochs, server_optimizer, server_lr,
  server_momentum, server_weight_decay]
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
