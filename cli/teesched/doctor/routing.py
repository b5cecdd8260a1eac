"""Whether the controller has what it needs to route well."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from teesched import _core
from teesched._core import TeeschedError
from teesched.doctor import Finding
from teesched.site import Site
from teesched.slurm.conf import is_controller


def check(site: Site, conf: Mapping[str, str]) -> Iterator[Finding]:
    """Check the other plugins, the minimums, and on a controller its snapshot and model."""
    if "all_partitions" in conf.get("jobsubmitplugins", "") and any(
        rule["partitions"] for rule in site.minimums
    ):
        harm = "all_partitions puts every job under a partition's minimum"
        yield Finding("fail", "minimum", f"{harm}; remove it, or make the rule by account or group")
    if "use_client_ids" in conf.get("authinfo", "") and any(r["groups"] for r in site.minimums):
        need = "every controller and node must be able to look users and groups up"
        yield Finding("warn", "minimum", f"with use_client_ids and a rule by group, {need}")
    if is_controller(conf):
        yield _snapshot(site)
        yield from _model(site, Path(conf.get("statesavelocation", "/var/spool")))


def _snapshot(site: Site) -> Finding:
    try:
        if site.load_path.exists() and _core.check_load(site.load_path):
            return Finding("ok", "queue", f"{site.load_path} is fresh")
    except TeeschedError as error:
        return Finding("fail", "queue", str(error))
    blind = "there is no fresh snapshot, so routing ignores waits, partition state and QOS limits"
    return Finding("warn", "queue", f"{blind}; run `systemctl enable --now teesched-load.timer`")


def _model(site: Site, state: Path) -> Iterator[Finding]:
    """Controllers share the last good copy, but each has a live model of its own."""
    own, used = site.model_path, state / "teesched" / "model.json.good"
    try:
        is_behind = used.stat().st_mtime > own.stat().st_ctime
        differs = used.read_bytes() != own.read_bytes()
    except OSError:
        return
    if is_behind and differs:
        harm = f"another controller has a newer model than {own}, and a takeover would undo it"
        yield Finding("fail", "model", f"{harm}; copy {site.state_dir} from that controller")
