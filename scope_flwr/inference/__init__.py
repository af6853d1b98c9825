"""Classify images with a trained model, and adapt it to a new site."""
