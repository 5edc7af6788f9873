"""`python -m bench`: the CPU benchmark."""

import os

if __name__ == "__main__":
    # Thread pools read these when their libraries are first imported.
    for pool in ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON"):
        os.environ[f"{pool}_NUM_THREADS"] = "1"
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}

    from bench.cpu.command import main

    raise SystemExit(main())
