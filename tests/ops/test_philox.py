import pytest
import torch

from zerorng._ops import philox

# Random123's known answers for Philox4x32-10 (tests/kat_vectors): counter, key, output.
KNOWN_ANSWERS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


def numbers(text):
    return [int(word, 16) for word in text.split()]


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_published_answers(counter, key, output):
    low, high, *upper = numbers(counter)
    index = torch.tensor([high << 32 | low], dtype=torch.uint64).view(torch.int64)
    assert philox.blocks([*numbers(key), *upper], index).tolist() == [numbers(output)]


@pytest.mark.parametrize("count", range(1, 10))
def test_words_are_the_blocks_laid_end_to_end(count):
    key = [1, 2, 3, 4]
    sequence = philox.blocks(key, torch.arange(5)).flatten()
    assert torch.equal(philox.words(key, torch.arange(8), count), sequence.unfold(0, count, 1)[:8])
