"""What the TensorFlow side and the PyTorch side agree on."""

SHAPES = {"user": (150, 16), "item": (100, 16), "zip": (70, 16), "wide": (33, 32)}


def bags(table):
    """Three bags of two ids each. The first and the last row are among them."""
    return [[0, 17], [SHAPES[table][0] - 1, 5], [31, 32]]
