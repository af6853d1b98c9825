# scope-flwr run method=dualadapt
extends: fedavg
on_vit: null
strategy: scope_flwr.strategies.dualadapt:DualAdaptStrategy
client: scope_flwr.clients.dualadapt:DualAdaptClient
protocols: [unlabelled]
recipe_of: dualadapt
head: paired
reads: [pretrain_epochs, server_epochs, client_lr, self_training_weight, mixture_weighting,
  mixture_components, mixture_covariance, pca_dim]
recipes:
  tuned:
    network: cnn
    network_width: 16
    comm: 8
    pretrain_epochs: 4
    lr_policy: cosine
    lr: 0.02
    crop_min_area: 0.7
    color_jitter: 0.4
  paper:  # for the digits; docs/dualadapt.md has the photographs' settings
    network: cnn
    comm: 100
    pretrain_epochs: 20
    local_epochs: 1
    batch_size: 64
    lr: 0.001
