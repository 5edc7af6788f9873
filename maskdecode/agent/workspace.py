"""Files as memory: long results and the plan live in a folder, not in the context."""

import codecs
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from maskdecode.agent.observations import as_text
from maskdecode.errors import MaskdecodeError, ToolError
from maskdecode.spec.checks import whole_number

_STRIDE = 1 << 14
"""The model counts in characters and a file in bytes, so the offset of every this many is remembered."""


class Workspace:
    """A folder that takes any result longer than `limit` characters and leaves a `preview` of it.

    Compile the guide with `tools` in its catalog, so that the model can read the rest.
    """

    def __init__(self, folder: str | os.PathLike[str], *, limit: int = 2000, preview: int = 200) -> None:
        self.limit = whole_number("limit", limit)
        self.preview = min(whole_number("preview", preview, least=0), limit)
        self.folder = _make_folder(folder)
        self._numbers = itertools.count(1)
        self._offsets: dict[tuple[int, ...], list[int]] = {}  # by `_version`

    @property
    def tools(self) -> list[Callable[..., str]]:
        return [self.read_saved]

    def shorten(self, text: str) -> str:
        """`text` itself if it is short. Otherwise it is saved, and its start and path stand in for it.

        messages.append({"role": "tool", "tool_call_id": call.id, "content": workspace.shorten(page)})
        """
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
            with self._find(path).open("rb") as file:
                offsets = self._offsets.get(_version(file)) or [0]
                offsets = self._offsets[_version(file)] = _reaching(start, file, offsets)
                stride = min(start // _STRIDE, len(offsets) - 1)
                skipped = start - stride * _STRIDE
                text = _characters(file, offsets[stride], min(skipped, _STRIDE) + min(length, self.limit))
        except UnicodeDecodeError:
            raise MaskdecodeError(f"{path!r} is not UTF-8 text. Use the path given with a result.") from None
        if skipped > len(text):
            total = stride * _STRIDE + len(text)
            raise MaskdecodeError(f"{path!r} has only {total} characters: pass a smaller start.")
        return text[skipped:]

    def _find(self, path: str) -> Path:
        try:
            # Unless strict, this gives up at a loop of links and leaves those behind it unresolved.
            file = Path(os.path.realpath(self.folder / path, strict=True))
        except (TypeError, ValueError):
            raise MaskdecodeError(f"{path!r} is not a path. Use the path given with a result.") from None
        except OSError:
            file = self.folder
        if not file.is_relative_to(self.folder):
            raise MaskdecodeError(f"{path!r} is outside the workspace. Use the path given with a result.")
        if not file.is_file():
            raise MaskdecodeError(f"The workspace has no file {path!r}. Use the path given with a result.")
        return file

    def _save(self, text: str) -> str:
        pieces = [text[start : start + _STRIDE].encode() for start in range(0, len(text), _STRIDE)]
        with _writing_in(self.folder):
            while True:
                name = f"result-{next(self._numbers)}.txt"
                try:
                    with open(self.folder / name, "xb") as file:  # never over an earlier run's file
                        file.writelines(pieces)
                        file.flush()
                        self._offsets[_version(file)] = [0, *itertools.accumulate(map(len, pieces[:-1]))]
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
        with _writing_in(self.path.parent):
            self._file().write_bytes(as_text(plan).encode())
        return "Saved to todo.md."

    def recite(self) -> str:
        """The reminder to append to the context; empty while there is no plan.

        messages.append({"role": "user", "content": plan.recite() or "Go on."})
        """
        if not self.path.exists():
            return ""
        try:
            plan = self._file().read_text(encoding="utf-8-sig").strip()
        except UnicodeDecodeError:
            raise MaskdecodeError(f"{self.path} is not UTF-8. Save it as UTF-8.") from None
        return plan and f"Your current plan (todo.md):\n{plan}"

    def _file(self) -> Path:
        file = Path(os.path.realpath(self.path))
        if self.path.is_symlink() and not (self.path.exists() and file.is_relative_to(self.path.parent)):
            raise MaskdecodeError(f"{self.path} is a link that leads to no file in its folder. Remove it.")
        return file


def provided_handlers(names: Collection[str], workspace: Any, plan: Any) -> dict[str, Callable[..., str]]:
    """The handlers of a conversation's own tools, which must be among the catalog's `names`."""
    handlers = {}
    for option, kind, part in (("workspace", Workspace, workspace), ("plan", Plan, plan)):
        if part is not None and not isinstance(part, kind):
            raise MaskdecodeError(f"Pass {option}=maskdecode.agent.{kind.__name__}(folder), not {part!r}.")
        for function in part.tools if part else ():
            if function.__name__ not in names:
                raise ToolError(
                    f"The {option} needs its tool {function.__name__!r} in the catalog. Compile the guide "
                    f"with [*tools, *{option}.tools]."
                )
            handlers[function.__name__] = function
    return handlers


def _make_folder(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise MaskdecodeError(f"Pass a folder's path, not {folder!r:.60}.")
    path = Path(folder).expanduser().resolve()
    with _writing_in(path):
        return path


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Makes the folder, also if it was deleted in the middle of a run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise MaskdecodeError(f"Cannot use {folder} as a folder ({error.strerror}). Pass another.") from None


def _version(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _reaching(start: int, file: BinaryIO, offsets: list[int]) -> list[int]:
    """`offsets`, continued to the stride that holds character `start`, or else to the file's last."""
    more, offset = [], offsets[-1]
    for _ in range(len(offsets), start // _STRIDE + 1):
        if len(piece := _characters(file, offset, _STRIDE)) < _STRIDE:
            break
        more.append(offset := offset + len(piece.encode()))
    return offsets + more if more else offsets


def _characters(file: BinaryIO, offset: int, count: int) -> str:
    """Read as bytes, since text mode would change line endings."""
    file.seek(offset)
    data = file.read(4 * count)
    return codecs.getincrementaldecoder("utf-8")().decode(data, final=len(data) < 4 * count)[:count]
