# scope-flwr run method=dualadapt_oracle
# DualAdapt's upper bound: the server aligns on the sites' real images, so it is only simulated.
extends: dualadapt
strategy: scope_flwr.strategies.dualadapt:OracleStrategy
recipe_of: dualadapt
pooled: true
