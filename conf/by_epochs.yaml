# The tuned recipe's planned steps, small batches and strong augmentation are made for adapters
# that learn without noise. A network that is trained whole, and a run with dp_epsilon, get these
# values in their place.
adapter_blocks: early
where: every_qkv
expert_form: kronecker
lora_alpha: 8
decoder: light
augment: basic
local_epochs: 1
batch_size: 32
token_keep: 1
optimizer: adamw
momentum: 0.9
label_smoothing: 0
