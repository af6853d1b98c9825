"""A site's own model: adapted to its images, taught with a few labels, and checked there."""
