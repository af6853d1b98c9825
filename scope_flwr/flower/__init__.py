"""All that knows Flower's processes, messages and wording. It knows nothing of training."""
