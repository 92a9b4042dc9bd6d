"""A store in one file."""

import sqlite3
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from earmark.orchestrator.store.database import MEMORY, Database, StoreError, StoreUnavailable

_BUSY_S = 2
_PASSING = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_PROTOCOL")


class Sqlite(Database):
    def __init__(self, path: str, *, create: bool) -> None:
        self._path = path
        if path != MEMORY and not Path(path).is_file():
            if not create:
                raise StoreError(
                    f"There is no store at {path} yet; `earmark run` makes one, or name yours with --store. "
                    "`earmark demo --week` makes a simulated one."
                )
            try:
                Path(path).parent.mkdir(0o700, parents=True, exist_ok=True)
                Path(path).touch(0o600)
                if Path(path).is_dir():
                    raise IsADirectoryError(0, "it is a folder")
            except OSError as error:
                raise StoreError(f"The store {path} can't be created: {error.strerror}.") from None
        # On closing, a connection that may write merges a leftover log into the file, which may not be ours.
        self._only_reads = path != MEMORY and Path(f"{path}-wal").exists()
        self._connection = self._open()
        if path == MEMORY:  # `close` would lose its data, so it is closed when the store is dropped
            weakref.finalize(self, self._connection.close).atexit = False

    def _open(self) -> sqlite3.Connection:
        where = f"{Path(self._path).as_uri()}?mode=ro" if self._only_reads else self._path
        with self._translated():
            return sqlite3.connect(
                where,
                timeout=_BUSY_S,
                isolation_level=None,
                check_same_thread=where != MEMORY,
                cached_statements=512,
                uri=self._only_reads,
            )

    def run(self, sql: str, *values: Any) -> list[Any]:
        return self._connection.execute(sql, values).fetchall()

    @contextmanager
    def writing(self) -> Iterator[None]:
        yield from self._transaction("BEGIN IMMEDIATE", "COMMIT")

    @contextmanager
    def reading(self) -> Iterator[None]:
        yield from self._transaction("BEGIN", "ROLLBACK")

    def lock(self, keys: Collection[str]) -> None:
        """There is only ever one writer."""

    def tables(self) -> set[str]:
        return {name for (name,) in self.run("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")}

    def prepare(self) -> None:
        if self._only_reads:
            self.close()
            self._only_reads = False
            self._connection = self._open()
        if self._path != MEMORY and not Path(self._path).stat().st_size:
            Path(self._path).chmod(0o600)  # SQLite gives its side files the same mode
        with self._translated():
            for setting in ("journal_mode = WAL", "synchronous = FULL", "cache_size = -16000", "secure_delete = ON"):
                self.run(f"PRAGMA {setting}")

    def close(self) -> None:
        if self._path != MEMORY:
            self._connection.close()

    def _transaction(self, begin: str, end: str) -> Iterator[None]:
        with self._translated():
            self.run(begin)
            try:
                yield
                self.run(end)
            finally:
                if self._connection.in_transaction:
                    with suppress(sqlite3.Error):
                        self.run("ROLLBACK")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorname", "")
            if code.startswith(_PASSING):
                raise StoreUnavailable(f"The store {self._path} can't be used now: {error}.") from None
            if code == "SQLITE_NOTADB":
                raise StoreError(f"{self._path} is not an Earmark store, and was left as it is.") from None
            if code.startswith(("SQLITE_CORRUPT", "SQLITE_READONLY")):
                raise StoreError(f"The store {self._path} can't be used: {error}.") from None
            raise
