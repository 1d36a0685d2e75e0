"""The shapes of a model that is too large to build."""


def llama_3_8b() -> list[tuple[int, ...]]:
    """Its parameters' shapes, in order."""
    width, hidden, keys, vocabulary = 4096, 14336, 1024, 128256
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(vocabulary, width), *layer * 32, (width,), (vocabulary, width)]
