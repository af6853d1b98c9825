# scope-flwr run method=fedbn
# FedBN (Li et al., 2021): FedAvg, with batch normalisation kept at each site.
extends: fedavg
networks: [cnn, resnet]
protocols: [per_site]
recipe_of: fedpall
private: normalisation
