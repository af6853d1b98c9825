# scope-flwr run method=scope
strategy: scope_flwr.strategies.scope:ScopeStrategy
client: scope_flwr.clients.scope:ScopeClient
model: adapters
networks: [vit_adapters]
protocols: [unseen, per_site]
private: trunk
graphs: true
reads: [scope_training, scope_adaptation, common_start, site_centring]
