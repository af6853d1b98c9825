"""What tables and lists say about images: their paths, labels, findings, domains and splits."""
