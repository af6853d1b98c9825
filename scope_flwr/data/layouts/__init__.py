"""What the names of folders and files say about images: domains, classes, splits and patients."""
