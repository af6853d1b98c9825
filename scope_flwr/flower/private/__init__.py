"""The only code that imports Flower's private modules, which may change in any release.

Each module here wraps one part of Flower behind a few plain calls, and imports nothing else of
ours. Import the one that you need: some take seconds to load. tests/flower/test_private.py lists
every private module with what it is needed for.
"""
