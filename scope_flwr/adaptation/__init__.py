"""Adaptations to a new site. Each turns a model into another, from that site's images."""
