#!/usr/bin/env python3
"""The same as `fusequant eval`; see --help."""

import sys

from fusequant.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
