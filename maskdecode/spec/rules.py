"""What `values` may ask of one argument: a list of values, a schema, a folder, or several of these."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeAlias

from maskdecode.errors import ChoiceError, ToolError
from maskdecode.spec.json_copy import json_copy

Rule: TypeAlias = "list[Any] | dict[str, Any] | Under"

# Windows takes a backslash for a slash, and C ends a path at NUL. Some tools trim spaces and quotes from a
# path, which makes ".. " a step up. So each step needs a character that is none of those, nor a dot.
_BANNED = r"/\\\x00-\x1f"
_STEP = rf"[. \x22']*[^.\s\x22'{_BANNED}][^{_BANNED}]*"
_MORE_STEPS = f"(/{_STEP})*/?$"
_INSIDE = f"/{_STEP}{_MORE_STEPS}"
_OPTIONAL_DOT = r"(\./)?"

# The first step of a relative path is no home, variable, drive or scheme.
_FIRST_STEP = rf"(\.+[^.\s\x22':{_BANNED}]|[^.~$%\s\x22':{_BANNED}])[^:{_BANNED}]*"
_RELATIVE_PATH = rf"^(\./{_STEP}|{_FIRST_STEP}){_MORE_STEPS}"


class _Joinable:
    def __and__(self, other: Any) -> "AllOf":
        return AllOf(tuple(read_rules(self, "&") + read_rules(other, f"the other side of {self!r} &")))

    __rand__ = __and__


@dataclass(frozen=True)
class Under(_Joinable):
    """Made by `under`."""

    folder: str  # with no "./" before it, and no slash behind it unless it is the root

    def __repr__(self) -> str:
        return f"under({self.folder!r})"

    @property
    def pattern(self) -> str:
        if self.folder == ".":
            return _RELATIVE_PATH
        dot = _OPTIONAL_DOT if re.match(_RELATIVE_PATH, self.folder) else ""
        folder = re.sub(r"[$()*+.?\[\]^{|}]", r"\\\g<0>", self.folder.rstrip("/"))
        return f"^{dot}{folder}{_INSIDE}"


@dataclass(frozen=True)
class AllOf(_Joinable):
    """Rules that `&` has joined."""

    rules: tuple[Rule, ...]

    def __repr__(self) -> str:
        return " & ".join(map(repr, self.rules))


def under(folder: str | os.PathLike[str]) -> Under:
    """For `values`: a path inside `folder`, with no `..` step. For an array, each of its items.

    The path is judged as text, so links are not followed. `under(folder) & paths` allows those of `paths`
    that are inside.

    >>> md.auto(values={"write_file": {"path": md.under("notes/")}})
    auto(values={'write_file': {'path': under('notes')}})
    """
    if isinstance(folder, os.PathLike):
        folder = folder.as_posix() if isinstance(folder, PurePath) else os.fspath(folder)
    if not isinstance(folder, str) or not folder:
        raise ChoiceError(f"under() takes a folder as a string or a Path, not {folder!r:.60}.")
    root = "/" if folder.startswith("/") else ""
    steps = [step for step in folder.split("/") if step not in ("", ".")]
    if "://" in folder or not all(re.fullmatch(_STEP, step) for step in steps):
        raise ChoiceError(
            f"under() takes a plain path with forward slashes and no `..` step, not {folder!r:.120}. "
            "Pass Path(folder).resolve(), or for a URL a schema with a `pattern`."
        )
    return Under(root + "/".join(steps) or ".")


def mismatch(text: str, pattern: str) -> str:
    """The error for a text that a pattern refuses. A model reads it, so that of `under` is put in words."""
    if pattern == _RELATIVE_PATH:
        folder = "."
    elif pattern.endswith(_INSIDE):
        escaped = pattern.removesuffix(_INSIDE).removeprefix("^").removeprefix(_OPTIONAL_DOT)
        folder = escaped.replace("\\", "")
    else:
        return f"{text!r} does not match {pattern!r}"
    return f"{text!r} is not allowed: only plain paths inside {folder + '/'!r} are, with no '..'"


def read_rules(given: Any, place: str) -> list[Rule]:
    """Private copies, in plain JSON. `place` names the argument in errors."""
    if isinstance(given, Under):
        return [given]
    if isinstance(given, AllOf):
        return [copy for rule in given.rules for copy in read_rules(rule, place)]
    if hasattr(given, "tolist"):
        given = given.tolist()
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise ChoiceError(
            f"The values for {place} are {given!r:.60}. Pass a list of them, even of one, a JSON Schema, or "
            "under(folder)."
        )
    if not isinstance(given, Mapping):
        given = [item if type(item) is str else _plain(item) for item in given]
    try:
        return [json_copy(given, f"the values for {place}")]
    except ToolError as error:
        raise ChoiceError(str(error)) from None


def _plain(item: Any) -> Any:
    """Paths and NumPy's numbers, as a directory listing or a data frame gives them."""
    if isinstance(item, os.PathLike):
        return os.fspath(item)
    return item.tolist() if hasattr(item, "tolist") else item
