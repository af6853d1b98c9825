"""What the server and a site say to each other, and what the server accepts. No torch."""
