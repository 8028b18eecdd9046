#!/usr/bin/env python3
"""The same as `fusequant generate`; see --help."""

import sys

from fusequant.cli import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
