import sys

from bench.gpu.command import main

raise SystemExit(main(sys.argv[1:]))
