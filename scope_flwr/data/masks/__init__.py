"""From mask files to a class for each pixel, with checks on what their values mean."""
