"""A federation of real machines: its files, its server and its nodes."""
