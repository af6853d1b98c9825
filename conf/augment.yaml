# The policies that augment= names. `settings` are laid over the recipe, and the user's win.
# The other keys are the fields of `Policy`, in scope_flwr/config/policies.py.
basic: {}  # A crop and a colour matrix, as strong as the recipe has them.
none:
  settings: {crop_min_area: 1, flip_prob: 0, color_jitter: 0, greyscale_prob: 0}
general:
  settings: {crop_min_area: 0.6, flip_prob: 0, color_jitter: 0.4, greyscale_prob: 0.1}
  tilt: 14
  overhang: 0.2
  stain: 0.7
  texture: 0.75
  shading: 0.3
  optics: 1
  spares_colour: true
microscopy:
  settings: {crop_min_area: 0.4, flip_prob: 0.5, color_jitter: 0.05, greyscale_prob: 0}
  any_turn: true
  overhang: 0.25
  stain: 1
  optics: 1
radiology:
  settings: {crop_min_area: 0.7, flip_prob: 0, color_jitter: 0.2, greyscale_prob: 0}
  tilt: 10
  overhang: 0.1
  shading: 0.08
  optics: 1
  adds_colour: false
photos:
  settings: {crop_min_area: 0.5, flip_prob: 0.5, color_jitter: 0.4, greyscale_prob: 0.1}
  tilt: 10
  overhang: 0.1
  texture: 0.25
  optics: 0.5
  spares_colour: true
