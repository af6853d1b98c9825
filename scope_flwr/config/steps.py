"""How much a site trains in a round, where the user has not said."""

A_CLASS = 20
FEWEST = (128, 192)  # With few classes, and with many.
MOST_PASSES = 4  # Over the images of a tiny site, which more would only learn by heart.
MOST = 8000


def planned_images(images: int, classes: int) -> int:
    """How many images a site with so many training `images` and `classes` sees in a round.

    That is one pass, but more at a small site and less at a large one.
    """
    enough = min(max(A_CLASS * classes, FEWEST[0]), FEWEST[1])
    return min(max(images, min(enough, MOST_PASSES * images)), MOST)
