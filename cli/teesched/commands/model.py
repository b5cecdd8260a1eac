"""List, show, promote or roll back the site's models.

slurmctld reads the live model again whenever it changes, with no restart. A VERSION is a name from
`model list`, the start of one, `latest`, `live` or `shipped`.
"""

import argparse
import json
import sys
from pathlib import Path

from teesched.registry import text
from teesched.registry.drift import LABELS, drift
from teesched.registry.versions import SHIPPED, Registry, Version
from teesched.site import Site, load_site

EXAMPLES = """\
  teesched model list
  teesched model show
  teesched model promote site-3fa9c1d2
  teesched model rollback
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, act, default, summary in (
        ("list", _list, None, "list the versions"),
        ("show", _show, "live", "show a version's provenance and scores, and what has changed"),
        ("promote", _promote, "latest", "make a version live, unless it is worse"),
        ("rollback", _rollback, None, "go back one promotion, or restore a damaged live model"),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        action.set_defaults(act=act)
        add = action.add_argument
        if default:
            add(
                "version", nargs="?", default=default, metavar="VERSION", help=f"default: {default}"
            )
        if act is _promote:
            add("--force", action="store_true", help="even if it is worse than the live model")
        add("--json", action="store_true", help="print JSON")
        add("--config", type=Path, default=argparse.SUPPRESS, metavar="FILE", help="the site file")


def run(args: argparse.Namespace) -> int:
    site = load_site(args.config)
    registry = Registry(site)
    if args.act in (_list, _show) and (damage := registry.damage()):
        print(f"teesched: warning: {damage}", file=sys.stderr)
    value, words = args.act(site, registry, args)
    print(json.dumps(value, indent=2) if args.json else words)
    return 0


def _list(_: Site, registry: Registry, __: argparse.Namespace) -> tuple[object, str]:
    live = registry.live()
    records = [{"version": SHIPPED}, *registry.records()]
    if all(record["version"] != live.name for record in records):
        records.append({"version": live.name})
    lines = [["VERSION", "STATE", "TRAINED", "RECIPE", "SITE ROWS"]]
    for record in records:
        made = [record.get("trained_at", "-"), record.get("recipe", "-"), text.row_counts(record)]
        lines.append([record["version"], "live" * (record["version"] == live.name), *made])
    return {"live": live.name, "versions": records}, text.columns(lines)


def _show(site: Site, registry: Registry, args: argparse.Namespace) -> tuple[object, str]:
    version = registry.get(args.version)
    record, model = version.record, json.loads(version.text)
    is_live = version.name == registry.live().name
    changes = drift(site, None if is_live else record.get("stamps", {}))
    facts = [["version", version.name + " (live)" * is_live]]
    if model["version"] != version.name:
        facts.append(["in decisions", model["version"]])
    if "recipe" in record:
        made = f"{record['trained_at']} by {record['trained_by']}, teesched {record['teesched']}"
        facts += [["trained", made], ["recipe", record["recipe"]]]
    facts += [["published rows", ", ".join(model["tees"])], ["site rows", text.row_counts(record)]]
    for file in record.get("files", []):
        facts.append(["file", f"{file['path']} ({file['rows']} rows, {file['sha256'][:12]})"])
    for name, stamp in record.get("stamps", {}).items():
        facts += [
            [f"{name} {LABELS[key]}", "; ".join(stamp[key])] for key in LABELS if key in stamp
        ]
    parts = [text.columns(facts)]
    if record.get("scores"):
        parts.append(text.comparison(record["scores"], version.name, record["compared_with"]))
    if changes:
        parts.append("\n".join(f"changed: {change}" for change in changes))
    about = {"version": version.name, "live": is_live, "drift": changes}
    return record | about | {"provenance": model["provenance"]}, "\n\n".join(parts)


def _promote(site: Site, registry: Registry, args: argparse.Namespace) -> tuple[object, str]:
    version = registry.get(args.version)

    def check(live: Version) -> None:
        if not args.force:
            from teesched.registry import candidate

            candidate.refuse_if_worse(version, live, candidate.judge(site, version, live))

    before = registry.promote(version, check).name
    change = "already" if before == version.name else f"in place of {before}"
    return {"live": version.name, "previous": before}, f"{version.name} is live {change}"


def _rollback(_: Site, registry: Registry, __: argparse.Namespace) -> tuple[object, str]:
    name = registry.rollback().name
    return {"live": name}, f"{name} is live again"
