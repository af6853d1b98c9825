# scope-flwr run method=fedper
# FedPer (Arivazhagan et al., 2019): FedAvg, with the last linear layer kept at each site.
extends: fedavg
on_vit: null
protocols: [per_site]
recipe_of: transfed
private: last_layer
