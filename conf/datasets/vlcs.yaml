# scope-flwr run dataset=vlcs data_dir=VLCS.tar.gz test_domain=SUN09
settings:
  num_classes: 5
