# scope-flwr benchmark paper_private_blocks [dataset=officehome]
# The paper's study of the private trunk's depth.
dataset: pacs
recipe: paper
private_blocks_count: [4, 6, 8, 10]
seeds: [0, 1, 2]
test_every_round: true
