"""A model behind HTTP: `POST /predict` for a laboratory's system, and a page for its people."""
