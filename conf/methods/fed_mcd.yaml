# scope-flwr run method=fed_mcd
# A baseline of DualAdapt: the sites align the extractor themselves, and upload all of it.
extends: source_only
strategy: scope_flwr.strategies.fed_mcd:FedMcdStrategy
client: scope_flwr.clients.fed_mcd:FedMcdClient
head: paired
reads: [client_lr]
