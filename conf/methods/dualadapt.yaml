# scope-flwr run method=dualadapt
extends: fedavg
on_vit: null
strategy: scope_flwr.strategies.dualadapt:DualAdaptStrategy
client: scope_flwr.clients.dualadapt:DualAdaptClient
protocols: [unlabelled]
recipe_of: dualadapt
head: paired
reads: [pretrain_epochs, server_epochs]
fixed:
  aggregator: mean
settings:
  client_lr: {default: 0.01, above: 0, help: The rate of the sites' heads. The server trains at `lr`}
  self_training_weight:
    default: 0.1
    at_least: 0
    help: How strongly a site's head follows the global head's answers
  mixture_weighting:
    default: true
    help: false weights all images alike, and uploads no mixture
  mixture_components:
    default: null
    type: int
    at_least: 1
    help: The Gaussians in a mixture. Without it, twice the classes
  mixture_covariance: {default: diag, choices: [diag, full], help: The form of their covariances}
  pca_dim: {default: 16, at_least: 1, help: The dimensions in which mixtures are fitted}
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
  paper:  # for the digits; docs/companions.md has the photographs' settings
    network: cnn
    comm: 100
    pretrain_epochs: 20
    local_epochs: 1
    batch_size: 64
    lr: 0.001
