"""A store on a PostgreSQL server, in the schema `earmark`."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

from earmark.orchestrator.store.database import Database, StoreError, StoreUnavailable

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.types.numeric import IntLoader
except ImportError:
    raise StoreError("A PostgreSQL store needs the postgres extra: pip install 'earmark[postgres]'.") from None

_NETWORK: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "tcp_user_timeout": 20_000,
}
_SESSION = """
    SET search_path = earmark;
    SET idle_in_transaction_session_timeout = '5s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
"""A process that is paused inside a transaction loses its connection, and with it the locks that others wait for."""


class Postgres(Database):
    def __init__(self, url: str) -> None:
        try:
            given: dict[str, Any] = conninfo_to_dict(url)
        except psycopg.Error:  # its message quotes the URL, password and all
            raise StoreError("The store's URL can't be read; write it like postgresql://user@host/database.") from None
        if "%40" not in url and any("@" in given.get(part, "").lstrip("@") for part in ("host", "dbname")):
            # Part of the password has been taken for a name, which an error would show.
            raise StoreError("The store's URL can't be read; in its password, write @ as %40 and / as %2F.")
        self._password = str(given.get("password", ""))
        with self._translated():
            self._connection = psycopg.connect(
                **_NETWORK | given, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
            )
            self._connection.adapters.register_loader("numeric", IntLoader)  # sums of whole picodollars
            self._connection.execute(_SESSION)
            self.clock_offset = self.one("SELECT date_part('epoch', clock_timestamp())")[0] - time.time()

    @property
    def is_broken(self) -> bool:
        return True  # after a failover the connection may be open, and lead to a replica

    def run(self, sql: str, *values: Any) -> list[Any]:
        # Numbered here, because psycopg's own scan of a long statement costs more than the rest of a call.
        numbered = sql.replace("%", "%%").replace("?", "$%d") % tuple(range(1, len(values) + 1))
        cursor = self._connection.execute(numbered, values)
        return cursor.fetchall() if cursor.description else []

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._translated(), self._connection.transaction():
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self.writing():
            self.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            self.run("SET LOCAL idle_in_transaction_session_timeout = '5min'")
            yield

    def lock(self, keys: Collection[str]) -> None:
        if keys:  # in one order everywhere, so that two writers never wait for each other
            numbers = sorted(
                {int.from_bytes(blake2b(key.encode(), digest_size=8).digest(), signed=True) for key in keys}
            )
            self.run("SELECT count(pg_advisory_xact_lock(key)) FROM unnest(CAST(? AS BIGINT[])) AS key", numbers)

    def tables(self) -> set[str]:
        return {name for (name,) in self.run("SELECT tablename FROM pg_tables WHERE schemaname = 'earmark'")}

    def prepare(self) -> None:
        with self.writing():
            self.lock(["schema"])
            if not self.one("SELECT 1 FROM pg_namespace WHERE nspname = 'earmark'"):
                self.run("CREATE SCHEMA earmark")

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        errors = psycopg.errors
        passing = (errors.IdleInTransactionSessionTimeout, errors.ReadOnlySqlTransaction, psycopg.InterfaceError)
        try:
            yield
        except (psycopg.OperationalError, errors.InsufficientPrivilege, *passing) as error:
            said = " ".join(str(error).partition("\n")[0].split()).rstrip(".")
            said = said.replace(self._password, "[password]") if self._password else said
            kind = StoreError if isinstance(error, errors.InsufficientPrivilege) else StoreUnavailable
            raise kind(f"The PostgreSQL store can't be used now: {said}.") from None
