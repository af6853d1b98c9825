# scope-flwr benchmark paper_vlcs data_dir=VLCS.tar.gz
# The paper's main table, with our baselines. Its headline is comparable with selection=oracle.
dataset: vlcs
recipe: paper
method: [scope, fedavg, frozen, centralized]
seeds: [0, 1, 2]
test_every_round: true
