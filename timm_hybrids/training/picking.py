"""Which images to label next: those that stand for many others that no label is near, or that a head doubts."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .ridge import USUAL_PENALTY, Labels, Ridge

# Of a larger pool, the images that are furthest from any label are weighed, and a sample stands for the rest.
MOST_WEIGHED, FURTHEST = 3000, 500
# Without the discount, a lone odd image would be picked for its own sake.
OWN_DISCOUNT, DOUBT = 0.3, 0.35
EXPLORE_FIRST, EXPLORE_EVERY, NEIGHBOURS = 4, 8, 3


def _similarity(vectors: Tensor, others: Tensor) -> Tensor:
    return (vectors @ others.T).sub_(1).exp_()


def _cover(vectors: Tensor, known: Tensor) -> Tensor:
    """Each image's similarity to the nearest known one."""
    if not len(known):
        return torch.zeros(len(vectors))
    return torch.cat([_similarity(part.float(), known).amax(1) for part in vectors.split(512)])


def doubt_of(labelled: Tensor, labels: Labels) -> Callable[[Tensor], Tensor]:
    """Gives 1 where a head on these labels cannot tell two classes apart, and near 0 where it is sure."""
    head = Ridge(labelled.float(), labels, USUAL_PENALTY).solve()

    def doubt(vectors: Tensor) -> Tensor:
        first, second = F.linear(vectors, *head).topk(2).values.T
        return ((second - first) / (DOUBT * (first - second).mean() + 1e-9)).exp()

    return doubt


def _weighed(vectors: Tensor, pool: np.ndarray, known: Tensor, seed: int) -> tuple[np.ndarray, Tensor]:
    """Some of the pool, and how many images each stands for."""
    if len(pool) <= MOST_WEIGHED:
        return pool, torch.ones(len(pool))
    pool = np.random.RandomState(seed).permutation(pool)
    sampled = MOST_WEIGHED - FURTHEST
    # A few of the sample count as known, so that the furthest are rare images even before there are labels.
    marks = torch.cat([known[:1000], vectors[pool[:64]].float()])
    furthest = sampled + _cover(vectors, marks)[pool[sampled:]].topk(FURTHEST, largest=False).indices.numpy()
    counts = torch.cat([torch.full((sampled,), (len(pool) - FURTHEST) / sampled), torch.ones(FURTHEST)])
    return np.concatenate([pool[:sampled], pool[furthest]]), counts / counts.mean()


def pick(
    vectors: Tensor,
    pool: np.ndarray,
    known: np.ndarray,
    doubt: Callable[[Tensor], Tensor] | None,
    count: int,
    seed: int,
) -> np.ndarray:
    """Rows of the pool, best first, by greedy facility location. `known` are labelled, or about to be."""
    marks = vectors[known].float()
    rows, weights = _weighed(vectors, pool, marks, seed)
    own = vectors[rows].float()
    similarity, cover = _similarity(own, own), _cover(own, marks)
    similarity.diagonal().sub_(OWN_DISCOUNT)
    weights = weights * doubt(own) if doubt else weights
    near = similarity.topk(min(NEIGHBOURS + 1, len(rows)))
    gains = (similarity - cover).clamp_(min=0) @ weights
    chosen: list[int] = []
    for turn in range(1, min(count, len(rows)) + 1):
        # Weighed by its few nearest neighbours alone, a small cluster that is far from every label beats a large one.
        apart = (near.values - cover[near.indices]).sum(1) if turn % EXPLORE_EVERY == EXPLORE_FIRST else gains.clone()
        apart[chosen] = -torch.inf
        chosen.append(best := int(apart.argmax()))
        nearer = (similarity[best] > cover).nonzero()[:, 0]
        before, after = cover[nearer, None], similarity[best, nearer, None]
        gains -= weights[nearer] @ similarity[nearer].clamp_(before, after).sub_(before)
        cover[nearer] = after[:, 0]
    return rows[chosen]
