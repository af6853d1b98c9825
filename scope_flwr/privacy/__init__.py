"""Secure sums and differential privacy, on plain arrays and packets. See docs/security.md."""
