# What secure_aggregation=true and dp_epsilon= change. A run cannot undo what is under `needs`.
secure_aggregation:
  needs:
    elma_at: [sites, the server sees no site's experts]
    ttablend_target: [none, a blend needs each site's adapters]

dp_epsilon:
  needs:
    elma_at: [sites, the server's anchor is drawn by the sites' scores]
    ttablend_target: [none, a blend needs each site's moments]
    do_drift: [false, moments would spend budget]
    site_centring: [false, it ties a batch's images together]
    select_by: [last, validation scores would spend budget]
  defaults:
    batch_size: 64
    lr: 0.002
