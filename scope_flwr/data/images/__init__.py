"""From an image file to RGB pixels: decoding, channels, and the rule for brightness."""
