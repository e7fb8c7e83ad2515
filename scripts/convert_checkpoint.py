"""The same as `timm-hybrids convert`."""

import sys

from timm_hybrids.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
