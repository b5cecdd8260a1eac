"""Write one self-contained HTML page on how well a model fits the site's measurements.

It shows predicted against measured slowdown, error by family, slowdown against size and threads,
and the change from the previous model. Without site rows it shows the published ones. It ends with
the limits and start-up of recent jobs, as `teesched stats` gives them.
"""

import argparse
from pathlib import Path

from teesched import userfiles
from teesched.jobs import outcomes
from teesched.registry.drift import drift
from teesched.registry.store import site_rows
from teesched.registry.versions import Registry
from teesched.site import load_site

EXAMPLES = """\
  teesched report
  teesched report latest -o candidate.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("version", nargs="?", default="live", metavar="VERSION", help="default: live")
    add(
        "--against",
        metavar="VERSION",
        help="the previous model (default: the live one, or the one before if VERSION is live)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("teesched-report.html"),
        metavar="FILE",
        help="default: %(default)s",
    )


def run(args: argparse.Namespace) -> int:
    from teesched.registry.compare import compare
    from teesched.report.page import page

    userfiles.check_replaceable(args.output, "report", b"<title>teesched model ")
    site = load_site(args.config)
    registry = Registry(site)
    version, live = registry.get(args.version), registry.live()
    if args.against:
        previous = registry.get(args.against)
    else:
        previous = registry.previous() if version.name == live.name else live
    groups = compare(version, previous, site_rows(site), published=True)
    changes = drift(site, version.record.get("stamps", {}))
    html = page(version, previous, groups, changes, outcomes.tables(outcomes.if_known()))
    userfiles.write(args.output, html.encode())
    print(args.output)
    return 0
