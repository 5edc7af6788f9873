"""Files as memory: long results and the plan live in a folder, not in the context."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from maskdecode.agent.observations import as_text
from maskdecode.errors import MaskdecodeError
from maskdecode.spec.checks import whole_number


class Workspace:
    """A folder that takes any result longer than `limit` characters and leaves a `preview` of it.

    Compile the guide with `tools` in its catalog, so that the model can read the rest.
    """

    def __init__(self, folder: str | os.PathLike[str], *, limit: int = 2000, preview: int = 200) -> None:
        self.limit = whole_number("limit", limit)
        self.preview = min(whole_number("preview", preview, least=0), limit)
        self.folder = _make_folder(folder)

    @property
    def tools(self) -> list[Callable[..., str]]:
        return [self.read_saved]

    def shorten(self, text: str) -> str:
        """`text` itself if it is short. Otherwise it is saved, and its start and path stand in for it."""
        text = as_text(text)
        if len(text) <= self.limit:
            return text
        return (
            f"{text[: self.preview]}\n[The first {self.preview} of {len(text)} characters. "
            f"Use read_saved for the rest: the path is {self._save(text)}]"
        )

    def read_saved(self, path: str, start: int = 0, length: int | None = None) -> str:
        """Read part of a long result that was saved to a file.

        Args:
            path: The path given with the shortened result.
            start: How many characters to skip.
            length: How many characters to read.
        """
        start = whole_number("start", start, least=0)
        length = self.limit if length is None else whole_number("length", length)
        try:
            text = self._find(path).read_bytes().decode()  # not read_text, which would change line endings
        except UnicodeDecodeError:
            raise MaskdecodeError(f"{path!r} is not UTF-8 text. Use the path given with a result.") from None
        if start > len(text):
            raise MaskdecodeError(f"{path!r} has only {len(text)} characters: pass a smaller start.")
        return text[start : start + min(length, self.limit)]

    def _find(self, path: str) -> Path:
        try:
            file = Path(os.path.realpath(self.folder / path))  # links are followed before the check
        except (TypeError, ValueError):
            raise MaskdecodeError(f"{path!r} is not a path. Use the path given with a result.") from None
        if not file.is_relative_to(self.folder):
            raise MaskdecodeError(f"{path!r} is outside the workspace. Use the path given with a result.")
        if not os.path.isfile(file):  # Path.is_file raises for a name that is too long
            raise MaskdecodeError(f"The workspace has no file {path!r}. Use the path given with a result.")
        return file

    def _save(self, text: str) -> str:
        names = (f"result-{number}.txt" for number in itertools.count(1))
        while True:
            name = next(names)
            try:
                with open(self.folder / name, "xb") as file:  # never over an earlier run's file
                    file.write(text.encode())
            except FileExistsError:
                continue
            return name


class Plan:
    """`todo.md` in a folder, which a conversation recites `every` few steps.

    Compile the guide with `tools` in its catalog, so that the model can keep the plan.
    """

    def __init__(self, folder: str | os.PathLike[str], *, every: int = 3) -> None:
        self.every = whole_number("every", every)
        self.path = _make_folder(folder) / "todo.md"

    @property
    def tools(self) -> list[Callable[..., str]]:
        return [self.update_plan]

    def update_plan(self, plan: str) -> str:
        """Replace your to-do list. Write it before a long task, and tick off each step as it is done.

        Args:
            plan: The whole list, in Markdown.
        """
        self.path.write_bytes(as_text(plan).encode())
        return "Saved to todo.md."

    def recite(self) -> str:
        """The reminder to append to the context; empty while there is no plan."""
        if not self.path.exists():
            return ""
        try:
            plan = self.path.read_text(encoding="utf-8-sig").strip()
        except UnicodeDecodeError:
            raise MaskdecodeError(f"{self.path} is not UTF-8. Save it as UTF-8.") from None
        return plan and f"Your current plan (todo.md):\n{plan}"


def _make_folder(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise MaskdecodeError(f"Pass a folder's path, not {folder!r:.60}.")
    path = Path(folder).expanduser().resolve()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MaskdecodeError(f"Cannot use {path} as a folder ({error.strerror}). Pass another.") from None
    return path
