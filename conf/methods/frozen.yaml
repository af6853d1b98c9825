# scope-flwr run method=frozen
# A baseline: the closed-form head on the frozen backbone, with no training.
extends: fedavg
networks: [vit_adapters]
fixed:
  adapter_blocks: none
  head_init: ridge
  comm: 0
