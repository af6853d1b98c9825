# scope-flwr run method=compact.yaml compact_weight=0.3
extends: scope
client: compact:CompactClient
strategy: compact:MomentumStrategy
settings:
  compact_weight:
    default: 0.1
    at_least: 0
    help: How strongly a batch's features of one class are pulled together
