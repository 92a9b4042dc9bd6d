"""The books that outlive a process. Each rule is written once, in SQL that SQLite and PostgreSQL both run."""
