"""The run folder and what is stored in it. Nothing here imports torch."""
