"""Git's rules for which files to ignore, read from the ignore files themselves so that git needn't be installed."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pathspec import RegexPattern


class _Rule(NamedTuple):
    prefix_chars: int
    """The length of the path of the folder to which the pattern is relative."""
    pattern: "RegexPattern"
    folders_only: bool


class IgnoreRules:
    """The rules that apply to the entries of one folder. A later rule overrides an earlier one."""

    def __init__(self, rules: tuple[_Rule, ...] = ()) -> None:
        self._rules = rules

    @classmethod
    def at(cls, folder: Path) -> "IgnoreRules":
        """A folder's own rules, after those of its parents up to the root of its repository."""
        folders = [folder, *folder.parents]
        top = next((index for index, each in enumerate(folders) if (each / ".git").exists()), 0)
        rules = cls()
        for each in folders[top::-1]:
            rules = rules.entering(each)
        return rules

    def entering(self, folder: Path) -> "IgnoreRules":
        added = (*_read_rules(_exclude_file(folder), folder), *_read_rules(folder / ".gitignore", folder))
        return IgnoreRules(self._rules + added)

    def ignores(self, path: Path, *, is_folder: bool) -> bool:
        """Whether the entry itself is ignored. The caller has already asked about the folders above it."""
        name = path.as_posix()
        for prefix_chars, pattern, folders_only in reversed(self._rules):
            found = (is_folder or not folders_only) and pattern.match_file(name[prefix_chars:])
            if found and found.match.lastgroup is None:  # pathspec sets a group where only a parent folder matches
                return bool(pattern.include)
        return False


def _exclude_file(folder: Path) -> Path:
    git = folder / ".git"
    with suppress(OSError):  # in a submodule or a work tree, .git is a file that names the real folder
        git = folder / _read(git).removeprefix("gitdir:").strip()
        git /= _read(git / "commondir").strip()
    return git / "info" / "exclude"


def _read_rules(file: Path, folder: Path) -> Iterator[_Rule]:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    prefix_chars = len(folder.as_posix().rstrip("/")) + 1
    with suppress(OSError):
        for line in _read(file).split("\n"):
            folders_only = line.rstrip().endswith("/")
            with suppress(ValueError):  # git also skips a pattern that is not valid
                pattern = GitIgnoreSpecPattern(line.rstrip()[:-1] if folders_only else line)
                if pattern.include is not None:
                    yield _Rule(prefix_chars, pattern, folders_only)


def _read(file: Path) -> str:
    if not file.is_file():  # opening a pipe would wait for ever
        raise FileNotFoundError(file)
    return file.read_text(encoding="utf-8-sig", errors="surrogateescape")
