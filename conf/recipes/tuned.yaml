# scope-flwr run recipe=tuned
# SCOPE's parts, started and trained so that a few epochs are enough.
model: facebook/dinov2-small
backbone_projection: null  # as the checkpoint has it
private_blocks_count: 1
adapter_blocks: early
train_rule: false
common_start: true
head_init: ridge
own_head: true

flip_prob: 0

comm: 6
select_by: balanced_accuracy
local_epochs: 1
optimizer: adamw
lr: 0.01
relative_lr: true
head_lr_scale: 0.3
lr_policy: cosine
weight_decay: 0.01
balanced_loss: true
private_dropout: 0.5
even_batches: true

drift_lambda_mean: 0.1
drift_lambda_var: 0.1
drift_form: scale_free
moments: running
tta_scope: target
tta_correction: true
site_centring: true
