"""The same as `calibnet evaluate`."""

import sys

from calibnet.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
