"""A database that lasts for one benchmark."""

import secrets
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from environments import folder_on_disk


@contextmanager
def new_sqlite():
    with folder_on_disk() as folder:
        yield str(Path(folder, "runs.db"))


@contextmanager
def new_postgres(server):
    import psycopg

    name = f"earmark_benchmark_{secrets.token_hex(6)}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server)._replace(path=name).geturl()
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
