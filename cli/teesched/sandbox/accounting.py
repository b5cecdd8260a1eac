"""A sandbox's own MariaDB and slurmdbd."""

import os
import pwd

from teesched import slurm
from teesched._core import TeeschedError
from teesched.sandbox.daemons import Daemons
from teesched.sandbox.layout import Layout

PROGRAMS = {
    "slurmdbd": "slurmdbd",
    "mariadbd": "mariadb-server-core",
    "mariadb": "mariadb-client-core",
}


def configure(layout: Layout, port: int) -> None:
    """Write slurmdbd.conf, and have the controller use it."""
    if missing := [package for name, package in PROGRAMS.items() if not slurm.is_installed(name)]:
        raise TeeschedError(f"--accounting needs more programs; install {' '.join(missing)}")
    munge, me = layout.munge_socket, pwd.getpwuid(os.geteuid()).pw_name
    layout.slurmdbd_conf.touch(0o600)
    layout.slurmdbd_conf.write_text(
        f"DbdHost=localhost\nDbdPort={port}\nCommunicationParameters=NoInAddrAny\n"
        f"AuthType=auth/munge\nAuthInfo=socket={munge}\nSlurmUser={me}\n"
        f"PidFile={layout.run}/slurmdbd.pid\n"
        "StorageType=accounting_storage/mysql\nStorageHost=localhost\n"
    )
    with layout.slurm_conf.open("a") as conf:
        conf.write(
            "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=localhost\n"
            f"AccountingStoragePort={port}\nAccountingStoragePass={munge}\n"
        )


def start_database(daemons: Daemons) -> None:
    """Start an empty database. It has no passwords, so only its owner can reach its socket."""
    data, me = daemons.layout.database, pwd.getpwuid(os.geteuid()).pw_name
    data.mkdir(mode=0o700)
    own = ["--no-defaults", f"--datadir={data}", f"--user={me}", "--innodb-log-file-size=8M"]
    # A server that starts deletes every temporary table in this directory, even another's.
    own.append(f"--tmpdir={data}")
    remedy = "check that MariaDB is installed whole"
    slurm.ask("mariadb-install-db", *own, "--skip-test-db", remedy=remedy, timeout_s=600)
    # slurmdbd would make it after a failed connection, which libmariadb 11.8.9 cannot use again.
    (data / "slurm_acct_db").mkdir()
    # Slurm does not support this, which is on from MariaDB 11.6.
    own.append("--loose-innodb-snapshot-isolation=OFF")
    local = [f"--socket={data}/socket", "--skip-networking", "--skip-grant-tables"]
    daemons.start("mariadb", [slurm.program("mariadbd"), *own, *local])


def start_slurmdbd(daemons: Daemons) -> None:
    socket = f"MYSQL_UNIX_PORT={daemons.layout.database}/socket"
    daemons.start("slurmdbd", ["env", socket, slurm.program("slurmdbd"), "-D"])
