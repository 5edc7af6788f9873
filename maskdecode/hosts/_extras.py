"""Says which extra to install when a host is missing."""

from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        host = extra.replace("-", "_")
        raise ModuleNotFoundError(
            f"maskdecode.hosts.{host} needs {extra}, which is not installed. Install maskdecode with its "
            f"`{extra}` extra: in a checkout, pip install '.[{extra}]'",
            name=module,
        )
