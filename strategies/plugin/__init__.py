"""ELMA and DRIFT for other Flower apps. `scope_flwr.strategies` has the public names."""
