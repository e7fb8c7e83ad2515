"""Which images to label next: those whose labels would tell most about the others, above all the doubtful ones."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .ridge import USUAL_PENALTY, Labels, Ridge

# Of a larger pool, the images that are furthest from any label are weighed, and a sample stands for the rest.
MOST_WEIGHED, FURTHEST = 3000, 500
# A label's noise, beside a similarity of at most 1; and the margin, relative to the mean, at which doubt falls by e.
NOISE, DOUBT = 0.1, 0.35
# Without the discount, a lone odd image would be picked for its own sake.
OWN_DISCOUNT = 0.3
EXPLORE_FIRST, EXPLORE_EVERY, NEIGHBOURS = 4, 8, 3


def _similarity(vectors: Tensor, others: Tensor) -> Tensor:
    return (vectors @ others.T).sub_(1).exp_()


def _cover(vectors: Tensor, known: Tensor) -> Tensor:
    """Each image's similarity to the nearest known one."""
    if not len(known):
        return torch.zeros(len(vectors))
    return torch.cat([_similarity(part.float(), known).amax(1) for part in vectors.split(512)])


def _covariance(vectors: Tensor, known: Tensor) -> Tensor:
    """What the known images leave open about these, in a Gaussian process."""
    across = _similarity(known, vectors)
    explained = torch.linalg.solve(
        _similarity(known, known) + NOISE * torch.eye(len(known)), across
    )
    return _similarity(vectors, vectors).addmm_(across.T, explained, alpha=-1)


def doubt_of(labelled: Tensor, labels: Labels) -> Callable[[Tensor], Tensor]:
    """Gives 1 where a head on these labels cannot tell two classes apart, and near 0 where it is sure."""
    head = Ridge(labelled.float(), labels, USUAL_PENALTY).solve()

    def doubt(vectors: Tensor) -> Tensor:
        first, second = F.linear(vectors, *head).topk(2).values.T
        return ((second - first) / (DOUBT * (first - second).mean() + 1e-9)).exp()

    return doubt


def _weighed(
    vectors: Tensor, pool: np.ndarray, known: Tensor, seed: int
) -> tuple[np.ndarray, Tensor]:
    """Some of the pool, and how many images each stands for."""
    if len(pool) <= MOST_WEIGHED:
        return pool, torch.ones(len(pool))
    pool = np.random.RandomState(seed).permutation(pool)
    sampled = MOST_WEIGHED - FURTHEST
    # A few of the sample count as known, so that the furthest are rare images even before there are labels.
    marks = torch.cat([known[:1000], vectors[pool[:64]].float()])
    furthest = (
        sampled
        + _cover(vectors, marks)[pool[sampled:]].topk(FURTHEST, largest=False).indices.numpy()
    )
    counts = torch.cat(
        [torch.full((sampled,), (len(pool) - FURTHEST) / sampled), torch.ones(FURTHEST)]
    )
    return np.concatenate([pool[:sampled], pool[furthest]]), counts / counts.mean()


def pick(
    vectors: Tensor,
    pool: np.ndarray,
    known: np.ndarray,
    doubt: Callable[[Tensor], Tensor] | None,
    count: int,
    seed: int,
) -> np.ndarray:
    """Rows of the pool, best first. `known` are labelled, or about to be."""
    marks = vectors[np.random.RandomState(seed).permutation(known)[:MOST_WEIGHED]].float()
    rows, weights = _weighed(vectors, pool, marks, seed)
    own = vectors[rows].float()
    similarity, cover, covariance = (
        _similarity(own, own),
        _cover(own, marks),
        _covariance(own, marks),
    )
    similarity.diagonal().sub_(OWN_DISCOUNT)
    weights = weights * doubt(own) if doubt else weights
    near, scratch = similarity.topk(min(NEIGHBOURS + 1, len(rows))), torch.empty_like(similarity)
    chosen: list[int] = []
    for turn in range(1, min(count, len(rows)) + 1):
        variance = covariance.diagonal() + NOISE
        if (
            turn % EXPLORE_EVERY == EXPLORE_FIRST
        ):  # A small cluster that is far from every label may be a rare class.
            gains = (near.values - cover[near.indices]).sum(1)
        else:  # How much nearer it brings the others to a label, times how much of their variance it takes away.
            gains = torch.sub(similarity, cover, out=scratch).clamp_(min=0) @ weights
            gains *= torch.square(covariance, out=scratch).fill_diagonal_(0) @ weights / variance
        gains[chosen] = -torch.inf
        chosen.append(best := int(gains.argmax()))
        step, cover = covariance[best] / variance[best].sqrt(), cover.maximum(similarity[best])
        covariance.addr_(step, step, alpha=-1)
    return rows[chosen]
