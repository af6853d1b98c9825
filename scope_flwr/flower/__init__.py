"""All that knows Flower's processes, messages and wording, and leaves nothing running."""
