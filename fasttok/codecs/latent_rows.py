"""From a continuous encoder's raw rows to latents and concentrations.

It uses NumPy, which sums each row and takes each softplus by itself. PyTorch rounds a vector's
last few elements differently, so a latent would depend on its place in the batch.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def means(rows: Floats, kind: str, dim: int) -> Floats:
    """[..., a latent's parameters] -> [..., dim]"""
    mean = np.ascontiguousarray(rows[..., :dim])
    if kind != "sphere":
        return mean
    return mean / np.sqrt(np.square(mean).mean(-1, keepdims=True)).clip(1e-12)


def concentrations(rows: Floats) -> Floats:
    """[..., a sphere's parameters] -> [...]"""
    return np.logaddexp(rows[..., -1], np.float32(0)) + np.float32(1)
