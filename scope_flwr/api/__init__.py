"""All that the commands do, callable from Python. `scope_flwr` has the public names."""
