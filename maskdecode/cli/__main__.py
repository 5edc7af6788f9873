"""`python -m maskdecode.cli`, for where the `maskdecode` script is not on the path."""

import sys

from maskdecode.cli import main

sys.exit(main())
