# scope-flwr benchmark paper_lambda [dataset=officehome]
# The paper's study of DRIFT's weight.
dataset: pacs
recipe: paper
seeds: [0, 1, 2]
test_every_round: true
variants:
  lambda 0.1: {drift_lambda_mean: 0.1, drift_lambda_var: 0.1}
  lambda 1: {drift_lambda_mean: 1, drift_lambda_var: 1}
  lambda 5: {drift_lambda_mean: 5, drift_lambda_var: 5}
  lambda 10: {drift_lambda_mean: 10, drift_lambda_var: 10}
