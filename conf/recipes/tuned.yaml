# scope-flwr run recipe=tuned
# SCOPE's parts, started and trained so that a hundred steps are enough.
model: facebook/dinov2-small
backbone_projection: null  # as the checkpoint has it
private_blocks_count: 1
adapter_blocks: all
where: every_qkv
expert_form: low_rank
lora_alpha: 32  # Muon's steps have a fixed size, so this sets how quickly LoRA learns.
decoder: deep
train_rule: false
common_start: true
head_init: ridge
own_head: true

augment: general
flip_prob: 0

comm: 6
select_by: balanced_accuracy
select_margin: 2.5
local_epochs: null  # The steps are planned.
batch_size: 8
token_keep: 0.5
optimizer: muon
momentum: 0.8
lr: 0.01
relative_lr: true
head_lr_scale: 0.3
lr_policy: cosine
weight_decay: 0.01
balanced_loss: true
label_smoothing: 0.1
private_dropout: 0.5
even_batches: true

drift_lambda_mean: 0.1
drift_lambda_var: 0.1
drift_form: scale_free
moments: running
tta_scope: target
blend_margin: 0.1
tta_correction: true
site_centring: true
