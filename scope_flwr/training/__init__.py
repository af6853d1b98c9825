"""Local training, on whichever device is at hand."""
