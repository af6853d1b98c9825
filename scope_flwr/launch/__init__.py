"""Start `flwr run` on a private SuperLink, and leave nothing behind."""
