"""What a list of blocks costs, and whose terms bind it, branch by branch."""

from collections.abc import Sequence
from itertools import groupby

import torch

from ..contracts import Branch, Contract, derive
from ..models.branched import COLOURS, IMAGE
from ..models.macs import count_parameters, macs_of
from .views import Block, Source, depths


def backbone_name(contract: Contract) -> str:
    """What a user would type to get these weights, as far as that is known."""
    return (
        contract.source
        if not contract.tag and contract.source.startswith("hf-hub:")
        else contract.name
    )


def cost(source: Source, depth: int) -> tuple[int, int]:
    """The parameters, and the multiply-accumulates for one image."""
    cut = source.cut(depth)
    macs = macs_of(lambda: cut(torch.zeros(1, len(cut.mean), *source.size), [depth]))
    return count_parameters(cut), macs


def describe(blocks: Sequence[Block], size: tuple[int, int]) -> tuple[Branch, ...]:
    """The first branch of a source is given its parameters, which the others share."""
    branches, unlisted = [], depths(blocks)
    for (source, view), own in groupby(blocks, lambda block: block.branch):
        if source is None:
            branches.append(Branch(view, IMAGE, size))
            continue
        levels, known = tuple(sorted({block.level for block in own})), source.backbone.contract
        parameters, macs = cost(source, levels[-1])
        if (deepest := unlisted.pop(source, None)) != levels[-1]:
            parameters = 0 if deepest is None else cost(source, deepest)[0]
        macs *= 2 if view == COLOURS else 1
        terms = derive(known).parent_license, known.training_data, known.data_terms
        branches.append(
            Branch(backbone_name(known), view, source.size, levels, parameters, macs, *terms)
        )
    return tuple(branches)


def main_parent(blocks: Sequence[Block]) -> Contract | None:
    """The last backbone, which is the one from the Hub where there is one."""
    return next((source.backbone.contract for source in reversed(depths(blocks))), None)
