"""From a user's files to decoded images that are split among clients. Nothing here imports torch.

`sources.open_catalog` lists a data set through one of the `readers`, which use `tables` and
`layouts` to understand it. `dataset.load_dataset` decodes its `images`, `scans` and `masks` into
the `cache`, and `splits.split_dataset` divides them.
"""
