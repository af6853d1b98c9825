# scope-flwr run dataset=officehome test_domain=clipart
# Office-Home is licensed for non-commercial use only.
source: flwrlabs/office-home
settings:
  num_classes: 65
