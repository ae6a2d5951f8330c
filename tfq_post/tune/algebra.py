"""Linear algebra on float32 stacks of matrices, [groups, rows, columns].

NumPy factorizes in float64, and LAPACK's triangular solves are slow. Working in blocks leaves nearly all the
work to float32 matrix products, which are several times quicker.
"""

from __future__ import annotations

import numpy as np

_BLOCK = 48


class Cholesky:
    """Of positive definite matrices: `lower` times its transpose gives them back."""

    def __init__(self, matrices: np.ndarray) -> None:
        self.lower = lower = np.zeros_like(matrices)
        self._blocks: list[tuple[slice, np.ndarray]] = []  # each with the inverse of its square on the diagonal
        for start in range(0, matrices.shape[-1], _BLOCK):
            block = np.s_[start : start + _BLOCK]
            panel = matrices[:, start:, block] - lower[:, start:, :start] @ transposed(lower[:, block, :start])
            lower[:, block, block] = square = np.linalg.cholesky(panel[:, :_BLOCK])
            if matrices.shape[-1] > _BLOCK:
                self._blocks.append((block, inverse := np.linalg.inv(square)))
                lower[:, block.stop :, block] = panel[:, _BLOCK:] @ transposed(inverse)

    def solve(self, right: np.ndarray) -> np.ndarray:
        lower, solution = self.lower, np.empty_like(right)
        blocks = self._blocks or [(np.s_[0:_BLOCK], np.linalg.inv(lower))]
        for block, inverse in blocks:
            done = np.s_[: block.start]
            solution[:, block] = inverse @ (right[:, block] - lower[:, block, done] @ solution[:, done])
        for block, inverse in reversed(blocks):
            done = np.s_[block.stop :]
            rest = solution[:, block] - transposed(lower[:, done, block]) @ solution[:, done]
            solution[:, block] = transposed(inverse) @ rest
        return solution


def transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(1, 2)


def diagonal(matrices: np.ndarray) -> np.ndarray:
    """A view, which can be written to."""
    return np.einsum("gii->gi", matrices)


def column_means(matrices: np.ndarray) -> np.ndarray:
    """Over the last axis but one, which is kept."""
    rows = matrices.shape[-2]
    return np.full((1, rows), 1 / rows, np.float32) @ matrices


def add_to_rows(matrices: np.ndarray, row: np.ndarray, abreast: int) -> None:
    """In place. NumPy is slow on short rows, so `abreast` of them are taken as one."""
    assert matrices.flags.c_contiguous
    wide = matrices.reshape(len(matrices), -1, abreast * row.shape[-1])
    wide += np.tile(row, abreast)
