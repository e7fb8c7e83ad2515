"""Copies a folder that `fit` wrote into the package, as a weight tag."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from timm_hybrids.contracts import read_contract
from timm_hybrids.files import staged_folder
from timm_hybrids.hub.folder import write_json
from timm_hybrids.weights.fetch import CONTRACT, REFERENCE, WEIGHTS
from timm_hybrids.weights.registry import SHIPPED

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tag")
    args = parser.parse_args()
    contract = replace(read_contract(args.folder / CONTRACT), tag=args.tag, source="shipped with timm_hybrids")
    with staged_folder(SHIPPED / contract.name, force=False) as target:
        for name in (WEIGHTS, REFERENCE):
            shutil.copyfile(args.folder / name, target / name)
        write_json(target / CONTRACT, contract.to_dict())
