"""SplitMix64, from Steele, Lea and Flood, "Fast splittable pseudorandom number generators" (2014).

Word number `i` of the stream `key` is `mixed(key + i * GAMMA)`, so any word can be had at once.
torch has no arithmetic for uint64, so the words are int64 with the same bits.
"""

from typing import TypeVar

from torch import Tensor

Word = TypeVar("Word", int, Tensor)
TILE = 1 << 16  # words to hash at once on a CPU, so that the steps stay in the cache


def wrapped(word: Word) -> Word:
    """Wrap a Python int around to the range of int64. A tensor overflows by itself."""
    return (word + (1 << 63)) % (1 << 64) - (1 << 63) if isinstance(word, int) else word


def top_bits(word: Word, count: int) -> Word:
    return (word >> (64 - count)) & ((1 << count) - 1)


def scaled(words: Tensor, span: int) -> Tensor:
    """`words * span >> 64` of unsigned numbers, without the carries, which add at most 2."""
    upper, lower, (high, low) = top_bits(words, 32), words & 0xFFFFFFFF, divmod(span, 1 << 32)
    return upper * high + top_bits(upper * low, 32) + top_bits(lower * high, 32)


GAMMA = wrapped(0x9E3779B97F4A7C15)
_FIRST, _SECOND = wrapped(0xBF58476D1CE4E5B9), wrapped(0x94D049BB133111EB)


def mixed(word: Word) -> Word:
    word = wrapped((word ^ top_bits(word, 34)) * _FIRST)
    word = wrapped((word ^ top_bits(word, 37)) * _SECOND)
    return word ^ top_bits(word, 33)


def stride_from(word: int) -> int:
    """Make an increment like GAMMA from `word`: odd, with enough bit transitions to mix well."""
    changes = ((word ^ (word >> 1)) % (1 << 63)).bit_count()
    return wrapped((word if changes >= 24 else word ^ 0xAAAAAAAAAAAAAAAA) | 1)
