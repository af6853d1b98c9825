"""Sources, decoding, the image cache and splits. Nothing here imports torch."""
