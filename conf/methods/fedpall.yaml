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
  head_init: random
reads: [kl_weight, nce_weight, nce_temp, global_head, mix_min, mask_keep, mask_per,
  server_epochs, server_optimizer, server_lr, server_momentum, server_weight_decay]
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
  paper:  # for the digits; docs/fedpall.md has the photographs' settings
    network: resnet
    model: resnet50
    pretrained: false
    image_size: 28
    comm: 100
    local_epochs: 5
    batch_size: 64
    momentum: 0
