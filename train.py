"""The same as `calibnet train`."""

import sys

from calibnet.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
