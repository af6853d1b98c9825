# scope-flwr run
# What both recipes share. Recipes, networks and methods build on it;
# docs/settings.md describes every key.
method: scope
recipe: tuned
recipe_of: scope
network: vit_adapters
protocol: unseen
seed: 0
output_dir: null

dataset: demo
data_dir: null
test_domain: null
source_domains: null
source_domain: null
num_classes: null
clients_per_domain: 1
partition: domain
num_clients: 100
dirichlet_beta: 0.3
classes_per_client: 2
val_fraction: 0.1
test_fraction: 0.2
max_per_class: null
max_test_images: null
group_pattern: null
skip_bad_images: false
image_size: 224
crop_min_area: 0.7
color_jitter: 0.4
greyscale_prob: 0.1

where: every_qkv
num_experts: 4
expert_rank: 8
pretrained: true
network_width: 64
network_depth: 4

batch_size: 32
local_steps: null
client_fraction: 1
momentum: 0.9
aux_loss_weight: 0.01
select_by: accuracy
validate_every: 1
test_every_round: false

do_drift: true
avg_tokens: false
agg_strategy: elma
elma_temp: 0.5

ttablend_target: layer_wise
release_private_trunk: false
domain_tracker: offline_cosine_muvar
normalize_features: true
batch_agg_type: pre_similarity
inv_temp: 2
test_batch_size: 32

server_epochs: 1
server_optimizer: sgd
server_lr: 0.01
server_momentum: 0.9
server_weight_decay: 1.0e-5

kl_weight: 0.3
nce_weight: 0.7
nce_temp: 3
global_head: true
head_width: 512
mix_min: 0.8
mask_keep: 0.9
mask_per: image

pretrain_epochs: 2
client_lr: 0.01
self_training_weight: 0.1
mixture_weighting: true
mixture_components: null
mixture_covariance: diag
pca_dim: 16

outer_optimizer: sgd
outer_lr: null

embedding_size: 128
late_sites: null
join_rounds: 10

prox_mu: 0.01
ga_step: 0.2
ga_centre: false

device: auto
precision: auto
compile: auto
cuda_graphs: true
parallel_clients: null
sites: null
quorum: null
round_timeout: 21600
join_timeout: 600
cache_dir: auto
cache_gb: 50
