# What secure_aggregation=true and dp_epsilon= change. A run cannot undo what is under `needs`.
secure_aggregation:
  needs:
    elma_at: [sites, the server sees no site's experts]
    ttablend_target: [none, a blend needs each site's adapters]

dp_epsilon:
  # The sites answer with this class, which trains by DP-SGD, in place of the method's client.
  private_client: scope_flwr.clients.private:PrivateClient
  # It has the losses of these clients, and answers these strategies. Any other method is refused.
  clients:
    - scope_flwr.clients.scope:ScopeClient
    - scope_flwr.clients.fedavg:FedAvgClient
    - scope_flwr.clients.fedprox:FedProxClient
  strategies:
    - scope_flwr.strategies.scope:ScopeStrategy
    - scope_flwr.strategies.fedavg:FedAvgStrategy
  needs:
    elma_at: [sites, the server's anchor is drawn by the sites' scores]
    ttablend_target: [none, a blend needs each site's moments]
    do_drift: [false, moments would spend budget]
    site_centring: [false, it ties a batch's images together]
    select_by: [last, validation scores would spend budget]
  defaults:
    batch_size: 64
    lr: 0.002
