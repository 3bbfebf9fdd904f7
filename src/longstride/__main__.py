"""Runs the `longstride` command as `python -m longstride`, which is how torchrun starts it."""

import sys

from longstride.cli import main

sys.exit(main())
