"""The noise and the rounding of 16-bit values. 32-bit words are held in int64 tensors."""

import math

import torch
from torch import Tensor

type Word = Tensor | int
_MASK = 0xFFFFFFFF


def multiply_wide(word: Word, factor: int) -> tuple[Word, Word]:
    """The high and the low word of the product, by halves so that int64 never overflows."""
    low, high = word * (factor & 0xFFFF), word * (factor >> 16)
    return (high + (low >> 16)) >> 16, (low + ((high & 0xFFFF) << 16)) & _MASK


def philox(counter: tuple[Word, Word, Word, Word], key: int) -> tuple[Word, Word, Word, Word]:
    """Philox4x32-7 under a 64-bit key."""
    a, b, c, d = counter
    for i in range(7):
        (high0, low0), (high1, low1) = multiply_wide(a, 0xD2511F53), multiply_wide(c, 0xCD9E8D57)
        key0, key1 = (key + i * 0x9E3779B9) & _MASK, ((key >> 32) + i * 0xBB67AE85) & _MASK
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
    return a, b, c, d


def _draw_words(
    seed: int, index: int, step: int, low: Word, high: Word
) -> tuple[Word, Word, Word, Word]:
    return philox((low, high | (step >> 32 & 0x7FFF) << 16, step & _MASK, index), seed)


def generate_normal(
    seed: int, index: int, step: int, elements: range, device: torch.device
) -> Tensor:
    """Standard normal float32 noise for these elements of parameter `index`."""
    counter = torch.arange(elements.start // 32 * 4, elements.stop // 32 * 4 + 4, device=device)
    draws = _draw_words(seed, index, step, counter & _MASK, counter >> 32)
    words = torch.stack([torch.as_tensor(word) for word in draws], dim=1)
    words = words.view(-1, 4, 2, 2).transpose(1, 2).flatten()  # [group, half, counter, word]
    radius = (-2 * ((words >> 1).float() * 2.0**-31 + 2.0**-32).log()).sqrt()
    turns = torch.as_tensor(multiply_wide(words, 0x9E3779B9)[1])
    angle = ((turns ^ 2**31) - 2**31).float() * (math.pi / 2**31)
    pairs = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return pairs.flatten()[elements.start % 32 :][: len(elements)]


def scramble(words: Tensor, shift: Word, mask: Word) -> Tensor:
    """A cheap keyed hash of each word, whose high bits are uniform."""
    spread = (multiply_wide(words, 0x9E3779B9)[1] + shift) & _MASK
    return torch.as_tensor(multiply_wide(spread ^ (spread >> 16) ^ mask, 0x846CA68B)[1])


def generate_dither(
    seed: int, index: int, step: int, elements: range, device: torch.device
) -> Tensor:
    """16 bits for each element's stochastic rounding."""
    shift, mask, _, _ = _draw_words(seed, index, step, 0, 1 << 31)
    element = torch.arange(elements.start, elements.stop, device=device)
    return scramble(element & _MASK, shift, (mask + (element >> 32) * 0x7FEB352D) & _MASK) >> 16
