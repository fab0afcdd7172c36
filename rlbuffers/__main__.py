"""`python -m rlbuffers` is the `rlbuffers` command."""

import sys

from rlbuffers.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
