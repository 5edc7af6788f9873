"""Says what to install when a feature's library is missing, or too old."""

from importlib import metadata
from importlib.util import find_spec

# By module: its package, and the major version before which the names that are used here do not exist.
_SINCE = {"mcp": ("mcp", 2), "langchain_core": ("langchain-core", 1), "pydantic_ai": ("pydantic-ai-slim", 2)}


def require_installed(feature: str, *modules: str, extra: str | None = None) -> None:
    """`extra` is the one of maskdecode's that brings these modules. Without it, pip knows them by name."""
    missing = [module for module in modules if find_spec(module) is None]
    command = f"in a checkout, pip install '.[{extra}]'" if extra else f"pip install {' '.join(missing)}"
    if missing:
        raise ModuleNotFoundError(
            f"{feature} needs {' and '.join(missing)}, which this environment lacks: {command}",
            name=missing[0],
        )
    for module in _SINCE.keys() & modules:
        package, least = _SINCE[module]
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:  # it was not installed by pip
            continue
        major = version.partition(".")[0]
        if major.isdecimal() and int(major) < least:
            raise ModuleNotFoundError(
                f"{feature} needs {package} {least} or later, and this environment has {version}: {command}",
                name=module,
            )
