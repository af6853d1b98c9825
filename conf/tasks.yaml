# What goes with each task besides classification. `defaults` are laid over the recipe, and
# `tuned` over that recipe alone. `needs` gives each setting that can have only one value, with the
# reason.
multilabel:
  methods: [scope, fedavg, fedprox, lora, frozen, local, centralized]
  networks: [vit_adapters, cnn, resnet, focalnet]
  defaults: {}
  tuned:  # A crop or a dropped patch can remove a small finding.
    crop_min_area: 0.85
    token_keep: 1
  needs: &one_class_an_image
    tta_correction: [false, it moves an image from one class to another]
    site_centring: [false, it measures a site's style class by class]
    estimate_new_site: [false, it is an accuracy]
    test_every_round: [false, that curve is an accuracy]
    balanced_loss: [false, it weighs an image by its one class]
    text_prior: [false, a text tower ranks classes for a whole image]
    dp_epsilon: [null, we have not bounded what one image adds to this head's sums]
    max_per_class: [null, an image has several classes. max_train_images caps a domain]
    partition: [domain, an image has several classes]
    init_from: [null, an earlier head is not matched to other findings or masks]
segmentation:
  methods: [scope, fedavg, fedprox, lora, frozen, local, centralized, dualadapt,
    dualadapt_oracle, fed_mcd, source_only]
  networks: [vit_adapters, deeplab]
  defaults:
    batch_size: 8
    test_batch_size: 8
  needs:
    <<: *one_class_an_image
    calibrate: [false, a mask has no confidence]
