"""How much a site trains in a round, where the user has not said."""

A_CLASS = 20
FEWEST = (128, 192)  # With few classes, and with many.
FEWEST_WITH_MASKS = 64  # Each of these images teaches at every patch.
MOST_PASSES = 4  # Over the images of a tiny site, which more would only learn by heart.
MOST = 8000


def planned_images(images: int, classes: int, has_masks: bool) -> int:
    """What a round's batches show: one pass, but more at a small site and less at a large one."""
    enough = FEWEST_WITH_MASKS if has_masks else min(max(A_CLASS * classes, FEWEST[0]), FEWEST[1])
    return min(max(images, min(enough, MOST_PASSES * images)), MOST)
