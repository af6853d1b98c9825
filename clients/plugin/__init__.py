"""The client's half of the plug-in. `scope_flwr.clients` has the public names."""
