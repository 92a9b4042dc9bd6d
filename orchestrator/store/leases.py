"""Who is alive. Whatever a dead process held is cleared up by the next one that comes by."""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from earmark.orchestrator.store import calls
from earmark.orchestrator.store.database import Database, lock_key


class Lease:
    """One process's proof to a store that it is alive."""

    def __init__(self, length_s: float) -> None:
        import psutil

        self.id, self.length_s = secrets.token_hex(8), length_s
        self.host = _host()
        self.lenient_until = 0.0
        """After an outage, others get time to renew before they are taken for dead."""
        self._born = psutil.Process().create_time()

    def renew(self, db: Database, now: float) -> None:
        _write(db, self.id, self.host, os.getpid(), self._born, now + self.length_s)

    def expire(self, db: Database, now: float) -> None:
        """Let it run out, so that the next sweep clears up anything that was left under it."""
        self.renew(db, now - 2 * self.length_s)

    def dead(self, db: Database, now: float) -> dict[str, float]:
        """Leases that have run out, or whose process was on this host and is gone."""
        found = db.run("SELECT id, host, pid, born, expires FROM leases WHERE expires < ? OR host = ?", now, self.host)
        return {
            lease: expires
            for lease, host, pid, born, expires in found
            if lease != self.id
            if (expires < now and self.lenient_until <= now) or (host == self.host and self._is_gone(pid, born))
        }

    def _is_gone(self, pid: int, born: float) -> bool:
        return (pid, born) != (os.getpid(), self._born) and not _is_alive(pid, born)

    def reap_dead(self, db: Database, now: float, tenant: str, run: str) -> None:
        """Under the lock of one tenant, or of a run that has none."""
        whose, name = ("tenant = ?", tenant) if tenant else ("tenant = '' AND run = ?", run)
        for lease in self.dead(db, now):
            _reap(db, now, lease, whose, name)

    def sweep(self, db: Database, now: float) -> None:
        """In a transaction of its own, since it takes whatever locks it finds that it needs."""
        if not (dead := self.dead(db, now)):
            return
        owned = {
            (tenant, "" if tenant else run)
            for table in ("runs", "claims", "holds")
            for tenant, run in db.run_for_keys(f"SELECT tenant, run FROM {table} WHERE lease IN (*)", list(dead))
        }
        db.lock([lock_key(*key) for key in owned])
        for key in owned:
            self.reap_dead(db, now, *key)
        for lease, expires in dead.items():
            db.run("DELETE FROM leases WHERE id = ? AND expires = ?", lease, expires)


def grant(db: Database, lease: str, expires: float) -> None:
    """A lease that belongs to no process, and lasts only as long as someone keeps granting it."""
    _write(db, lease, "", 0, 0, expires)


def release_run(db: Database, now: float, tenant: str, run: str) -> None:
    """Take a run from all who work on it. What it had not spent stops counting against its tenant."""
    calls.charge_expired(db, now, "run = ? AND tenant = ?", run, tenant)
    db.run("UPDATE claims SET lease = NULL WHERE run = ? AND tenant = ?", run, tenant)
    db.run("UPDATE runs SET lease = NULL, queued = NULL, updated = ? WHERE run = ? AND tenant = ?", now, run, tenant)


def _reap(db: Database, now: float, lease: str, whose: str, name: str) -> None:
    calls.charge_expired(db, now, f"lease = ? AND {whose}", lease, name)
    db.run(f"UPDATE claims SET lease = NULL WHERE lease = ? AND {whose}", lease, name)
    sql = f"UPDATE runs SET status = 'interrupted' WHERE lease = ? AND {whose} RETURNING tenant, run"
    for tenant, run in db.run(sql, lease, name):
        release_run(db, now, tenant, run)


def _write(db: Database, *lease: object) -> None:
    db.insert("leases (id, host, pid, born, expires)", [lease], "(id) DO UPDATE SET expires = excluded.expires")


def _host() -> str:
    """Equal only where process ids mean the same, which two containers' don't."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [
            Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            str(Path("/proc/self/ns/pid").readlink()),
        ]
    return " ".join(parts)


def _is_alive(pid: int, born: float) -> bool:
    import psutil

    try:
        process = psutil.Process(pid)
        # A start time shifts a little when the clock is set. A reused id only delays us until the lease ends.
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - born) < 60
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return True
