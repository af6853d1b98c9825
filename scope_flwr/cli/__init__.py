"""The `scope-flwr` command: one file a subcommand."""
