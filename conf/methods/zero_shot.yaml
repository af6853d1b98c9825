# scope-flwr run method=zero_shot model=google/siglip-base-patch16-224
# A baseline: the head that the backbone's text tower makes of the class names. Nothing is trained.
extends: frozen
fixed:
  head_init: text
# So that a site sends nothing but counts.
defaults:
  calibrate: false
  flag_unfamiliar: false
