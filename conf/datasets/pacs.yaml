# scope-flwr run dataset=pacs test_domain=cartoon
source: flwrlabs/pacs
settings:
  num_classes: 7
