"""Choosing the layers that get 8-bit weights among 4-bit ones, within a number of bytes."""

from collections.abc import Callable, Mapping


def choose_8_bit_layers(
    gains: Mapping[str, float], added_bytes: Mapping[str, float], room: float, excess: Callable[[list[str]], float]
) -> list[str]:
    """A greedy knapsack: the most gain per byte goes first.

    `added_bytes` are estimates, which miss padding and scales. So `excess` tells by how many bytes the written file
    is too large with those layers in 8 bits, and the choice is made again in less room until it fits.
    """
    ranked = sorted(gains, key=lambda name: -gains[name] / added_bytes[name])
    while True:
        chosen, used = [], 0.0
        for name in ranked:
            if used + added_bytes[name] <= room:
                chosen.append(name)
                used += added_bytes[name]
        if not chosen or (too_many := excess(chosen)) <= 0:
            return chosen
        if too_many < used:
            room = used - too_many
        else:
            # Some estimate is far off, most likely the largest, and less room would only crowd out the others.
            ranked.remove(max(chosen, key=added_bytes.__getitem__))
