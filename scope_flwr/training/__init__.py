"""Local training and prediction, on whichever device is at hand."""
