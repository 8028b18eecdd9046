#!/usr/bin/env python3
"""The same as `fusequant bench`; see --help."""

import sys

from fusequant.cli import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
