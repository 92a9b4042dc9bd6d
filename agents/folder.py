"""Tools that search and read one folder, and nothing outside it."""

import heapq
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from earmark.agents.errors import SetupError

MAX_FILE_BYTES = 32 * 2**20
_PAGE_LINES = 200
_PAGE_CHARS = 16_000
_PAGE_FILES = 200
_MATCHES = 30
_EXCERPT_CHARS = 300
_SECRET_SUFFIXES = (".pem", ".key", ".env")


class Folder:
    """`Folder(path).tools` can't write, follow a link out, or see hidden files and keys."""

    def __init__(self, path: str | Path) -> None:
        self._root = Path(path).expanduser().resolve()
        if not (str(path).strip() and self._root.is_dir()):
            raise SetupError(f"{str(path).strip() or 'An empty name'} is not a folder.")

    @property
    def tools(self) -> tuple[Callable[..., str], ...]:
        return self.search_files, self.read_file, self.list_files

    def list_files(self, skip: int = 0) -> str:
        """List the files that you can read.

        Args:
            skip: How many to skip, to see the rest of a long list.
        """
        names = [name for name, _ in islice(self._files(), max(0, skip), max(0, skip) + _PAGE_FILES + 1)]
        if len(names) > _PAGE_FILES:
            names[-1] = f"[There are more: use skip={skip + _PAGE_FILES}.]"
        return "\n".join(names) or "There are no files."

    def search_files(self, query: str) -> str:
        """Find the lines that hold the most words of a query, in any letter case.

        Args:
            query: A few words.
        """
        words = set(re.findall(r"\w+", unicodedata.normalize("NFC", query).lower())[:32])
        if not words:
            raise ValueError("The query has no words.")
        unread: list[str] = []
        best = heapq.nlargest(_MATCHES, self._matches(words, unread), key=lambda match: match[0])
        lines = [line for _, line in best] or ["No line matches."]
        if unread:
            lines.append(f"[{len(unread)} files were too large or not UTF-8 text, such as {unread[0]}.]")
        return "\n".join(lines)

    def read_file(self, path: str, line: int = 1) -> str:
        """Read a page of a text file.

        Args:
            path: As it was listed or found.
            line: Where to start.
        """
        file = self._inside(self._root / path.strip())
        if file is None:
            raise ValueError(f"There is no file {path!r} in the folder.")
        lines, page, room = _text(file).splitlines(), [], _PAGE_CHARS
        for number, text in islice(enumerate(lines, 1), max(0, line - 1), max(0, line - 1) + _PAGE_LINES):
            page.append(f"{number}: {text[:_PAGE_CHARS]}{' [… the line goes on]' * (len(text) > _PAGE_CHARS)}")
            if number < len(lines) and ((room := room - len(text)) < 0 or len(page) == _PAGE_LINES):
                return "\n".join([*page, f"[It has {len(lines)} lines: go on with line={number + 1}.]"])
        return "\n".join(page) or f"It has {len(lines)} lines."

    def _matches(self, words: set[str], unread: list[str]) -> Iterator[tuple[int, str]]:
        for name, file in self._files():
            try:
                text = unicodedata.normalize("NFC", _text(file))
            except (OSError, ValueError):
                unread.append(name)
                continue
            lowered = text.lower()
            present = [word for word in words if word in lowered]
            for number, line in enumerate(text.splitlines() if present else (), 1):
                lowered = line.lower()
                if places := [place for word in present if (place := lowered.find(word)) >= 0]:
                    start = max(0, min(places) - _EXCERPT_CHARS // 3)
                    yield len(places), f"{name}:{number}: {line[start : start + _EXCERPT_CHARS].strip()}"

    def _files(self) -> Iterator[tuple[str, Path]]:
        for folder, folders, names in os.walk(self._root):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for path in (Path(folder, name) for name in sorted(names)):
                if file := self._inside(path):
                    yield path.relative_to(self._root).as_posix(), file

    def _inside(self, path: Path) -> Path | None:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._root) or not real.is_file() or real.name.lower().endswith(_SECRET_SUFFIXES):
            return None
        return None if any(part.startswith(".") for part in real.relative_to(self._root).parts) else real


def _text(file: Path) -> str:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{file.name} is larger than 32 MB.")
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(f"{file.name} is not UTF-8 text.")
    return text
