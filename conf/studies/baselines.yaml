# scope-flwr benchmark baselines dataset=PATH
# SCOPE and its baselines on equal terms: each has the same head, site centring and correction.
# The last two rows show what the centring adds.
seeds: [0, 1, 2]
variants:
  SCOPE: {}
  FedAvg: {method: fedavg}
  LoRA: {method: lora}
  frozen: {method: frozen}
  centralized: {method: centralized}
  FedAvg without centring: {method: fedavg, site_centring: false}
  LoRA without centring: {method: lora, site_centring: false}
