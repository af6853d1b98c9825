# What changes when a whole network is trained, in place of adapters on a frozen ViT.
# `reads` lists the settings that only some networks have.
vit_adapters:
  reads: [model, backbone, adapter_blocks, where, expert_form, num_experts, expert_rank,
    train_rule, relative_lr, adapter, lora_alpha, aux_loss_weight, backbone_facts]
cnn:
  reads: [network_width, network_depth]
  settings: &whole
    image_size: 32
    crop_min_area: 1
    flip_prob: 0
    color_jitter: 0
    greyscale_prob: 0
    head_init: random
    optimizer: sgd
    lr: 0.01
    head_lr_scale: 1
    lr_policy: constant
    weight_decay: 0
    balanced_loss: false
    test_batch_size: 128
focalnet:
  reads: [network_width, network_depth]
  settings: *whole
resnet:
  reads: [model, pretrained]
  settings:
    <<: *whole
    model: resnet18.a1_in1k
    image_size: 64
    test_batch_size: 32
deeplab:  # for task=segmentation
  reads: [model, pretrained]
  settings:
    <<: *whole
    model: mobilenetv2_050.lamb_in1k
    image_size: 224
