"""Copies a Hub folder into the package, as a weight tag."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from timm_hybrids.hub.folder import write_json, write_tensors
from timm_hybrids.weights.checkpoint import read_checkpoint, sha256
from timm_hybrids.weights.contract_file import read_contract
from timm_hybrids.weights.filenames import CONTRACT, REFERENCE, WEIGHTS
from timm_hybrids.weights.registry import SHIPPED


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tag")
    parser.add_argument("--half", action="store_true", help="store matrices and kernels in float16")
    parser.add_argument("--force", action="store_true", help="replace the tag if it exists")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    contract = read_contract(args.folder / CONTRACT)
    contract = replace(contract, tag=args.tag, source="shipped with timm_hybrids")
    tensors = read_checkpoint(args.folder / WEIGHTS).tensors
    if args.half:
        # Vectors are few, and BatchNorm's variances may not fit float16's range.
        tensors = {key: value.half() if value.ndim > 1 else value for key, value in tensors.items()}

    target = SHIPPED / contract.name
    target.mkdir(exist_ok=args.force)
    write_tensors(target / WEIGHTS, tensors)
    (target / REFERENCE).unlink(missing_ok=True)
    if (args.folder / REFERENCE).is_file():
        shutil.copyfile(args.folder / REFERENCE, target / REFERENCE)
    contract = replace(contract, checksum=sha256(target / WEIGHTS))
    write_json(target / CONTRACT, contract.to_dict())


if __name__ == "__main__":
    main()
