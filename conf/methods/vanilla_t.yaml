# scope-flwr run method=vanilla_t
# TransFed without its generator: each site keeps its own projections.
extends: fedavg
networks: [focalnet]
protocols: [per_site]
recipe_of: transfed
private: projections
