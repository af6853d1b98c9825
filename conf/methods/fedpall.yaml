# scope-flwr run method=fedpall
extends: fedavg
on_vit: null
strategy: scope_flwr.strategies.fedpall:FedPallStrategy
client: scope_flwr.clients.fedpall:FedPallClient
protocols: [per_site]
recipe_of: fedpall
private: all
head: mlp
fixed:
  aggregator: mean
  head_init: random
graphs: true
reads: [server_training]
settings:
  kl_weight: {default: 0.3, at_least: 0, help: The weight of the adversarial loss. 0 turns it off}
  nce_weight: {default: 0.7, at_least: 0, help: The weight of the contrastive loss. 0 turns it off}
  nce_temp: {default: 3.0, above: 0, help: The contrastive loss's temperature}
  global_head: {default: true, help: Train a classifier on the server and copy it to the sites}
  mix_min:
    default: 0.8
    at_least: 0
    at_most: 1
    help: A feature's least share when it is mixed with its prototype
  mask_keep:
    default: 0.9
    above: 0
    at_most: 1
    help: The share of a mixed feature's entries that are kept
  mask_per:
    default: image
    choices: [image, site]
    help: Draw the mix and the mask for each image, or once for a site
recipes:
  tuned:
    network: cnn
    network_width: 16
    head_width: 128
    comm: 25
    lr_policy: cosine
    lr: 0.05
    crop_min_area: 0.7
    color_jitter: 0.4
    kl_weight: 0.03
    nce_temp: 0.3
  paper:  # for the digits; docs/companions.md has the photographs' settings
    network: resnet
    model: resnet50
    pretrained: false
    image_size: 28
    comm: 100
    local_epochs: 5
    batch_size: 64
    momentum: 0
