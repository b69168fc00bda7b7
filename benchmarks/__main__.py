"""`xqa bench` under its other name."""

import sys

from xqa._cli import main

sys.exit(main(["bench", *sys.argv[1:]]))
