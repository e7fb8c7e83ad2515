"""What a list of views costs, and whose terms bind it, branch by branch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..contracts import Branch, Contract
from ..models.branched import COLOURS, IMAGE
from ..models.macs import count_parameters, macs_of
from ..weights.lineage import derive
from .views import SizedBackbone, View, by_branch, depths


class Cost(NamedTuple):
    """`macs` are the multiply-accumulates for one image."""

    parameters: int
    macs: int


def backbone_name(contract: Contract) -> str:
    """What a user would type to get these weights, as far as that is known."""
    if not contract.tag and contract.source.startswith("hf-hub:"):
        return contract.source
    return contract.name


def cost(backbone: SizedBackbone, depth: int) -> Cost:
    cut = backbone.cut(depth)
    image = torch.zeros(1, len(cut.mean), *backbone.size)
    return Cost(count_parameters(cut), macs_of(lambda: cut.maps(image, [depth])))


def describe(views: Sequence[View], size: tuple[int, int]) -> tuple[Branch, ...]:
    """The first branch of a backbone is given its parameters, which the others share."""
    branches = []
    uncounted = depths(views)
    for key, members in by_branch(views).items():
        if key.backbone is None:
            branches.append(Branch(backbone=key.channels, view=IMAGE, size=size))
            continue
        levels = tuple(sorted({view.level for view in members}))
        parameters, macs = cost(key.backbone, levels[-1])
        depth = uncounted.pop(key.backbone, None)
        if depth is None:
            parameters = 0
        elif depth != levels[-1]:
            parameters = count_parameters(key.backbone.cut(depth))
        contract = key.backbone.pretrained.contract
        branch = Branch(
            backbone=backbone_name(contract),
            view=key.channels,
            size=key.backbone.size,
            levels=levels,
            parameters=parameters,
            macs=2 * macs if key.channels == COLOURS else macs,
            license=derive(contract).parent_license,
            training_data=contract.training_data,
            data_terms=contract.data_terms,
            revision=contract.revision,
        )
        branches.append(branch)
    return tuple(branches)


def main_parent(views: Sequence[View]) -> Contract | None:
    """The last backbone, which is the one from the Hub where there is one."""
    backbones = list(depths(views))
    return backbones[-1].pretrained.contract if backbones else None
