"""Show each platform's predicted slowdown, its causes, and where sbatch would send the job.

The evidence is a profile, the request (--mem, --cpus, --time), or both: the profile of a small
sample is then scaled to the request. A refusal is an answer, and exits 0.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from teesched import api, units
from teesched._core import TeeschedError
from teesched.output import display
from teesched.site import load_site

EXAMPLES = """\
  teesched predict --mem 8G --cpus 4 --time 2:00:00
  teesched predict align.json --mem 64G --level enclave --json
  teesched predict -- ./align.sh sample.fq
  teesched predict align.json --sweep mem --plot align.png
  teesched predict --table jobs.csv > predicted.csv
"""

_JOB_OPTIONS = ("mem", "cpus", "time", "level", "platform", "max_slowdown", "account", "partition")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", nargs="?", metavar="PROFILE", help="a profile's file or name")
    add("--mem", metavar="SIZE", help="the native job's memory, such as 500M or 8G")
    add("--cpus", "--cpus-per-task", "-c", type=int, metavar="N", help="its CPUs")
    add("--time", "-t", help="its time, as for sbatch: 90, 1:30:00 or 2-12")
    add("--level", "--tee", help="its sensitivity (default: confidential)")
    add("--platform", "--tee-platform", metavar="NAME", help="consider only this platform")
    add("--max-slowdown", "--tee-max-slowdown", type=float, metavar="X", help="refuse above X")
    add("--account", "-A", help="its account, as for sbatch")
    add("--partition", "-p", help="its partitions, as for sbatch")
    add("--probe", action="store_true", help="with -- CMD: run it again, for a closer prediction")
    add("--sweep", choices=("cpus", "mem"), help="show how the answer changes with this")
    add(
        "--plot", type=Path, metavar="FILE", help="draw the sweep (default: mem) as PNG, SVG or PDF"
    )
    add("--table", type=Path, metavar="CSV", help="add predicted,low,high to rows (- for stdin)")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    job = {key: value for key in _JOB_OPTIONS if (value := getattr(args, key)) is not None}
    if args.table:
        if job or args.profile or args.command or args.sweep or args.plot or args.probe:
            raise TeeschedError("--table takes each job from its row; give no other job or option")
        from teesched.output import predicted_table

        predicted_table.write(args.table, args.config, as_json=args.json)
        return 0
    if args.probe and not args.command:
        raise TeeschedError(
            "--probe runs a command; add `-- CMD`, or use `teesched profile --probe`"
        )
    if args.plot:
        from teesched import plots

        plots.check_path(args.plot)
    if (site := load_site(args.config)).path and not site.state_dir.is_dir():
        print(
            f"teesched: warning: {site.state_dir} is not on this machine, so this uses the shipped "
            "model; if the site has trained its own, ask `sbatch --test-only`",
            file=sys.stderr,
        )
    job["config"] = args.config
    for key in ("account", "partition"):
        job.setdefault(key, os.environ.get(f"SBATCH_{key.upper()}") or None)
    if not args.command:
        return _show(args, args.profile, job)
    if args.profile:
        raise TeeschedError(f"both {args.profile} and a command were given; give one of them")

    import tempfile

    api.predict(**job)  # A mistake in the options should not cost a whole run.
    with tempfile.TemporaryDirectory(prefix="teesched-") as folder:
        return _show(args, _profile(args, Path(folder, "profile.json")), job)


def _profile(args: argparse.Namespace, path: Path) -> Path:
    from teesched.system import native

    probe = ["--probe"] if args.probe else []
    code = native.call(
        [native.find("teesched-profile"), "-o", path, *probe, "--", *args.command],
        stdout=sys.stderr if args.json else None,
    )
    if code:
        raise TeeschedError(
            f"{args.command[0]} failed with status {code}, so its run says little; fix it, or "
            "keep that run with `teesched profile` and predict from the file"
        )
    return path


def _show(args: argparse.Namespace, profile: api.File | None, job: dict[str, Any]) -> int:
    forecast = api.predict(profile, **job)
    answer, text = forecast.to_json(), display.forecast_text(forecast)
    if args.sweep or args.plot:
        from teesched.output.sweep import Sweep

        axis = args.sweep or "mem"
        own = args.cpus if axis == "cpus" else args.mem and units.parse_memory(args.mem)

        def at(value: Any) -> api.Forecast:
            return api.predict(profile, **job | {axis: value})

        sweep = Sweep.over(axis, own, at)
        key = "mem_mib" if axis == "mem" else axis
        answer["sweep"] = [{key: value, **f.to_json()} for value, f in sweep.forecasts.items()]
        text = sweep.text()
        if args.plot:
            sweep.plot(args.plot)
    print(json.dumps(answer, indent=2) if args.json else text)
    return 0
