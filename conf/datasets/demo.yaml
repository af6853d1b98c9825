# scope-flwr run dataset=demo
source: demo
settings:
  num_classes: 10
  test_domain: printed
  image_size: 56
  source_domain: printed
