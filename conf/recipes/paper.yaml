# scope-flwr run recipe=paper
# The published settings, where they differ from the tuned recipe.
model: clip_moe_style
backbone_projection: false  # its head reads the class token itself
private_blocks_count: 4
adapter_blocks: 1+3+6+8+10+11
where: every_qkv
expert_form: kronecker
lora_alpha: 8
decoder: light
train_rule: true
common_start: false
head_init: random
own_head: false

augment: basic
flip_prob: 0.5

comm: 20
select_by: accuracy
select_margin: 0
local_epochs: 10
batch_size: 32
token_keep: 1
optimizer: sgd
momentum: 0.9
lr: 0.001
relative_lr: false
head_lr_scale: 1
lr_policy: step
weight_decay: 0.0005
balanced_loss: false
label_smoothing: 0
private_dropout: 0
even_batches: false

drift_lambda_mean: 5
drift_lambda_var: 5
drift_form: raw
moments: exact
tta_scope: batch
blend_margin: 0
tta_correction: false
site_centring: false
