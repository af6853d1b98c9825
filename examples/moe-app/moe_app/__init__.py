"""A Flower app with its own mixture-of-experts model."""
