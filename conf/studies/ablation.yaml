# scope-flwr benchmark ablation dataset=PATH
# SCOPE with each of its parts turned off in turn.
seeds: [0, 1, 2]
variants:
  SCOPE: {}
  no private trunk: {private_blocks_count: 0}
  no ELMA: {agg_strategy: fedavg}
  no DRIFT: {do_drift: false}
  no L-TTA: {ttablend_target: none}
  no centring: {site_centring: false}
  no correction: {tta_correction: false}
