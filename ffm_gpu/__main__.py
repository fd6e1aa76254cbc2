"""`python -m ffm_gpu` is `ffm-gpu`."""

import sys

from ffm_gpu.cli import main

sys.exit(main())
