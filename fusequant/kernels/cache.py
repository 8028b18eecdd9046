"""Where compiled kernels are kept. Processes can share the folder."""

import os
from pathlib import Path

CACHE_VARIABLE = "FUSEQUANT_CACHE_DIR"


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or "~/.cache/fusequant").expanduser()
