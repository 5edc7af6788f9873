"""Says what to install when a feature's library is missing."""

from importlib.util import find_spec


def require_installed(feature: str, *modules: str, extra: str | None = None) -> None:
    """`extra` is the one of maskdecode's that brings these modules. Without it, pip knows them by name."""
    missing = [module for module in modules if find_spec(module) is None]
    if not missing:
        return
    command = f"in a checkout, pip install '.[{extra}]'" if extra else f"pip install {' '.join(missing)}"
    raise ModuleNotFoundError(
        f"{feature} needs {' and '.join(missing)}, which this environment lacks: {command}", name=missing[0]
    )
