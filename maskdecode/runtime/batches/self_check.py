"""CUDA kernels are trusted on a device only after a trial there has given the CPU's results."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from maskdecode.errors import MaskdecodeWarning

if TYPE_CHECKING:
    import torch


class SelfCheck:
    """Runs `trial(device, *arguments)` once for each device. It returns whether the results agreed."""

    def __init__(self, trial: Callable[..., bool], fallback: str) -> None:
        self._trial, self._fallback = trial, fallback
        self._obstacles: dict[torch.device, str | None] = {}
        self._warned: set[tuple[torch.device, str]] = set()
        self._lock = threading.Lock()

    def passes(self, device: torch.device, *arguments: Any) -> bool:
        """For a caller that can do without the kernels. Warns once of each obstacle."""
        obstacle = self.obstacle(device, *arguments)
        if obstacle and (device, obstacle) not in self._warned:
            self._warned.add((device, obstacle))
            self.warn(obstacle)
        return not obstacle

    def warn(self, obstacle: str) -> None:
        message = f"The logits are on a GPU but {obstacle}, so {self._fallback}."
        warnings.warn(message, MaskdecodeWarning, stacklevel=4)

    def obstacle(self, device: torch.device, *arguments: Any) -> str | None:
        """Why the kernels cannot be used on `device`. A cause that may pass is not remembered."""
        if device in self._obstacles:
            return self._obstacles[device]
        import torch

        if torch.cuda.is_current_stream_capturing():
            return "the CUDA kernels cannot have their trial while a graph is captured (use them once before)"
        with self._lock:
            if device not in self._obstacles:
                try:
                    agrees = self._trial(device, *arguments)
                except torch.OutOfMemoryError:
                    return "there is no memory left for the CUDA kernels' trial"
                except Exception as error:  # a driver or card that does not fit must not stop a generation
                    self._obstacles[device] = _cause(error)
                else:
                    self._obstacles[device] = (
                        None if agrees else "the CUDA kernels gave a wrong mask in a trial"
                    )
        return self._obstacles[device]


def _cause(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "cuda":
        return "maskdecode's `cuda` extra is not installed"
    return f"the CUDA kernels could not be run ({type(error).__name__}: {error!s:.300})"
