"""A gateway's keys. Only their digests are kept; they are random enough to need no slow hash."""

import secrets
from hashlib import sha256
from typing import NamedTuple

from earmark.guards import Refusal
from earmark.orchestrator.store.database import Database

INVALID = Refusal("invalid_key", "The key is missing, unknown or revoked; send one from `earmark key create`.")
_COLUMNS = "id, tenant, run, feature, created, revoked"


class Key(NamedTuple):
    id: str
    """The part of the key that may be shown."""
    tenant: str
    run: str | None
    """The only run that it may spend in, if it is bound to one."""
    feature: str | None
    created: float
    revoked: float | None


def generate(prefix: str) -> tuple[str, str]:
    """A new key's id, and the key."""
    key_id = secrets.token_hex(5)
    return key_id, f"{prefix}{key_id}_{secrets.token_hex(24)}"


def digest(secret: str) -> str:
    return sha256(secret.encode(errors="replace")).hexdigest()


def add(db: Database, key: Key, secret: str) -> None:
    db.insert(f"keys ({_COLUMNS}, digest)", [(*key, digest(secret))])


def find(db: Database, secret_digest: str) -> Key | None:
    found = db.one(f"SELECT {_COLUMNS} FROM keys WHERE digest = ? AND revoked IS NULL", secret_digest)
    return found and Key(*found)


def is_active(db: Database, key_id: str) -> bool:
    return bool(db.one("SELECT 1 FROM keys WHERE id = ? AND revoked IS NULL", key_id))


def listed(db: Database) -> list[Key]:
    return [Key(*found) for found in db.run(f"SELECT {_COLUMNS} FROM keys ORDER BY tenant, created")]


def revoke(db: Database, now: float, key_id: str) -> bool:
    return bool(db.run("UPDATE keys SET revoked = COALESCE(revoked, ?) WHERE id = ? RETURNING 1", now, key_id))
