# scope-flwr run method=arith
extends: fedavg
on_vit: null
strategy: scope_flwr.strategies.arith:ArithStrategy
protocols: [unseen]
recipe_of: arith
fixed:
  aggregator: mean
settings:
  outer_optimizer:
    default: sgd
    choices: [sgd, adam]
    help: For the step that ends a round. `adam` needs an `outer_lr`. Fish reads it too
  outer_lr:
    default: null
    type: float
    above: 0
    help: That step's rate. Without it, (n + 1) / 2 for n sites
recipes:
  tuned:
    network: cnn
    network_width: 16
    comm: 50
    local_steps: 10
    momentum: 0
    lr_policy: cosine
    lr: 0.1
    validate_every: 5
    crop_min_area: 0.7
    color_jitter: 0.4
    greyscale_prob: 0.1
  paper:
    network: resnet
    model: resnet50.tv_in1k
    image_size: 224
    comm: 5100
    local_steps: 1
    batch_size: 36
    momentum: 0
    outer_optimizer: adam
    outer_lr: 6.0e-6
    validate_every: 300
    crop_min_area: 0.7
    flip_prob: 0.5
    color_jitter: 0.3
    greyscale_prob: 0.1
