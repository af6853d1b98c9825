# scope-flwr run method=fedavg
# FedAvg (McMahan et al., 2017). The other methods extend this file.
strategy: scope_flwr.strategies.fedavg:FedAvgStrategy
client: scope_flwr.clients.fedavg:FedAvgClient
model: network
networks: [vit_adapters, cnn, resnet, focalnet]
protocols: [unseen, per_site]
graphs: true
recipe_of: scope
fixed:
  private_blocks_count: 0
  do_drift: false
  agg_strategy: fedavg
  ttablend_target: none
reads: [site_centring]
# On the ViT it has SCOPE's model, start and batches, so that only the method differs.
on_vit:
  model: adapters
  reads: [common_start]
