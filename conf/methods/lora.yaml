# scope-flwr run method=lora
# A baseline: FedAvg over LoRA matrices on the same frozen ViT, in place of the experts.
extends: fedavg
networks: [vit_adapters]
fixed:
  adapter: lora
  train_rule: false
