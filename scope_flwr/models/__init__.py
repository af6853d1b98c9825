"""Backbone loading, the adapter and the adapted ViT."""
