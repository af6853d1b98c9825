# scope-flwr run method=scope
strategy: scope_flwr.strategies.scope:ScopeStrategy
client: scope_flwr.clients.scope:ScopeClient
model: adapters
networks: [vit_adapters]
protocols: [unseen, per_site]
reads: [private_blocks_count, private_dropout, common_start, do_drift, drift_lambda_mean,
  drift_lambda_var, drift_form, moments, avg_tokens, agg_strategy, elma_temp, ttablend_target,
  tta_scope, tta_correction, release_private_trunk, domain_tracker, normalize_features,
  batch_agg_type, inv_temp, compile, cuda_graphs]
