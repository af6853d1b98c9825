"""Samples of several views: volumes, clips, and sets of slices or tiles.

`listing` decides which files make one scan. `views` turns a sample into pixels, with a file here
for each format. No reader holds a whole scan in memory: each takes only the views that are wanted.
"""
