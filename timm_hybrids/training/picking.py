"""Which images to label next: those whose labels would tell most about the others.

Images are compared by short vectors of length 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Of a larger pool, the images that are furthest from any label are weighed, and a sample stands
# for the rest.
MOST_WEIGHED = 3000
FURTHEST = 500
# Similarity falls by e where the cosine of two vectors falls by this much.
REACH = 0.5
# What an image counts for even when a head is sure of it, since few labels make a head wrong.
LEAST_UNCERTAINTY = 0.15
# A label's noise, beside a similarity of at most 1.
NOISE = 0.1
# Without this discount, a lone odd image would be picked for its own sake.
SELF_DISCOUNT = 0.3
# Which picks go to a small cluster that is far from every label, and how small that may be.
EXPLORE_FIRST = 4
EXPLORE_EVERY = 8
NEIGHBOURS = 2
# How much a cluster's tightness counts, beside its distance.
TIGHTNESS = 0.25

# For each vector, from 1 where a head on the labels so far cannot tell, to 0 where it is sure.
Uncertainty = Callable[[Tensor], Tensor]


class ClassGuesses(NamedTuple):
    """How many labels each class has, and a head from vectors to the classes' probabilities."""

    counts: Tensor
    probabilities: Callable[[Tensor], Tensor]


def _similarity(vectors: Tensor, others: Tensor) -> Tensor:
    return (vectors @ others.T).sub_(1).div_(REACH).exp_()


def _coverage(vectors: Tensor, labelled: Tensor) -> Tensor:
    """Each image's similarity to the nearest labelled one."""
    if not len(labelled):
        return torch.zeros(len(vectors))
    return torch.cat([_similarity(part.float(), labelled).amax(1) for part in vectors.split(512)])


def _covariance(vectors: Tensor, labelled: Tensor) -> Tensor:
    """What the labelled images leave open about these, in a Gaussian process."""
    across = _similarity(labelled, vectors)
    noisy = _similarity(labelled, labelled) + NOISE * torch.eye(len(labelled))
    explained = torch.linalg.solve(noisy, across)
    return _similarity(vectors, vectors).addmm_(across.T, explained, alpha=-1)


def _representatives(
    vectors: Tensor, pool: np.ndarray, labelled: Tensor, seed: int
) -> tuple[np.ndarray, Tensor]:
    """Some of the pool, and how many images each stands for."""
    if len(pool) <= MOST_WEIGHED:
        return pool, torch.ones(len(pool))
    pool = np.random.RandomState(seed).permutation(pool)
    sampled = MOST_WEIGHED - FURTHEST
    others = pool[sampled:]
    # A few of the sample count as labelled, so that the furthest are rare from the start.
    landmarks = torch.cat([labelled[:1000], vectors[pool[:64]].float()])
    furthest = _coverage(vectors, landmarks)[others].topk(FURTHEST, largest=False).indices.numpy()
    counts = torch.ones(MOST_WEIGHED)
    counts[:sampled] = (len(pool) - FURTHEST) / sampled
    return np.concatenate([pool[:sampled], others[furthest]]), counts / counts.mean()


def pick(
    vectors: Tensor,
    *,
    pool: np.ndarray,
    taken: np.ndarray,
    uncertainty: Uncertainty | None,
    count: int,
    seed: int,
    guesses: ClassGuesses | None = None,
) -> np.ndarray:
    """Rows of the pool, best first. The rows that are `taken` are labelled, or about to be."""
    labelled = vectors[np.random.RandomState(seed).permutation(taken)[:MOST_WEIGHED]].float()
    rows, weights = _representatives(vectors, pool, labelled, seed)
    candidates = vectors[rows].float()
    if uncertainty:
        weights = weights * (uncertainty(candidates) + LEAST_UNCERTAINTY)
    # Without guesses, all images count as one class.
    probabilities = guesses.probabilities(candidates) if guesses else torch.ones(len(rows), 1)
    class_counts = guesses.counts if guesses else torch.ones(1)
    similarity = _similarity(candidates, candidates)
    neighbours = similarity.topk(min(NEIGHBOURS + 1, len(rows)))
    # Exploring takes a reach of 1, which still tells the far from the very far.
    closeness = neighbours.values**REACH
    closeness[:, :1] -= SELF_DISCOUNT
    similarity.diagonal().sub_(SELF_DISCOUNT)
    coverage = _coverage(candidates, labelled)
    covariance = _covariance(candidates, labelled)
    scratch = torch.empty_like(similarity)
    chosen: list[int] = []
    for turn in range(1, min(count, len(rows)) + 1):
        variance = covariance.diagonal() + NOISE
        if turn % EXPLORE_EVERY == EXPLORE_FIRST:
            # A small cluster that is far from every label may be a rare class.
            gains = (TIGHTNESS * closeness - coverage[neighbours.indices] ** REACH).sum(1)
        else:
            # How much nearer it brings the others to a label, times how much of their variance
            # it takes away.
            gains = torch.sub(similarity, coverage, out=scratch).clamp_(min=0) @ weights
            gains *= torch.square(covariance, out=scratch).fill_diagonal_(0) @ weights / variance
            # A label is worth more in a class that has few.
            gains *= probabilities @ (1 / class_counts)
        gains[chosen] = -torch.inf
        best = int(gains.argmax())
        chosen.append(best)
        class_counts = class_counts + probabilities[best]
        coverage = coverage.maximum(similarity[best])
        explained = covariance[best] / variance[best].sqrt()
        covariance.addr_(explained, explained, alpha=-1)
    return rows[chosen]
