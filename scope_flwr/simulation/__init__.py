"""A federation on one machine or a Ray cluster: virtual sites, and scoring on held-out images."""
