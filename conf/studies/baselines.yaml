# scope-flwr benchmark baselines dataset=PATH
# SCOPE and its baselines on equal terms: each has the same head, site centring and correction.
# The last two rows show what the centring adds.
seeds: [0, 1, 2]
variants:
  SCOPE: {}
  FedAvg: {method: fedavg, site_centring: true}
  LoRA: {method: lora, site_centring: true}
  frozen: {method: frozen, site_centring: true}
  centralized: {method: centralized, site_centring: true}
  FedAvg without centring: {method: fedavg}
  LoRA without centring: {method: lora}
