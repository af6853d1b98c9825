"""Measurements made of runs: traffic and studies."""
