# scope-flwr benchmark paper_rounds [dataset=officehome]
# The paper's study of rounds: the report draws the held-out accuracy of each.
# selection=last and selection=oracle make their tables from the same runs.
dataset: pacs
recipe: paper
seeds: [0, 1, 2]
test_every_round: true
