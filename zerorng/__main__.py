"""`python -m zerorng`: see docs/commands.md."""

import sys

from zerorng._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
