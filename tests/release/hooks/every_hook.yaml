extends: fedavg
strategy: every_hook:Strategy
client: every_hook:Client
on_vit: null
networks: [cnn]
protocols: [per_site]
fixed:
  select_by: last
reads: [prox_mu]
recipe_of: every_hook
recipes:
  tuned: {network: cnn, lr: 0.05}
