"""Running a script of this folder in a process of its own.

LiteRT's converter rearranges logging and JAX's settings, and Micro aborts on what it cannot run. Both write to stderr.
"""

import os
import subprocess
import sys
from pathlib import Path


def run_script(name: str, folder: Path) -> str | None:
    """Run it on the files in `folder`. If it fails, returns the last line that it wrote."""
    command = [sys.executable, "-P", str(Path(__file__).with_name(name)), str(folder)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if not done.returncode:
        return None
    return (done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"])[-1]
