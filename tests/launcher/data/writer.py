"""Adds to one SQLite database and one log, at the same time as other writers."""

import sqlite3
import sys
from pathlib import Path

name, rounds = sys.argv[1], int(sys.argv[2])
database = sqlite3.connect("shared.db", timeout=200, isolation_level=None)
print("ready", flush=True)
sys.stdin.readline()
with Path("shared.log").open("ab", buffering=0) as log:
    for number in range(rounds):
        database.execute("begin immediate")
        (count,) = database.execute("select count(*) from rows").fetchone()
        database.execute("insert into rows values (?, ?)", (name, count))
        database.execute("commit")
        log.write(name.encode() * (1 + number * 200_000 // rounds) + b"\n")
