from scope_flwr.cli.main import main

main()
