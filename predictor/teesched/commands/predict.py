"""Show each platform's predicted slowdown, its causes, and where sbatch would send the job.

The evidence is a profile, the request (--mem, --cpus, --time), or both: the profile of a small
sample is then scaled to the request. A refusal is an answer, and exits 0.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from teesched import api, display, units
from teesched._core import TeeschedError

EXAMPLES = """\
  teesched predict --mem 8G --cpus 4 --time 2:00:00
  teesched predict align.json --mem 64G --level enclave --json
  teesched predict -- ./align.sh sample.fq
  teesched predict align.json --sweep mem --plot align.png
  teesched predict --table jobs.csv > predicted.csv
"""

_ADDED = ["predicted", "low", "high"]
_JOB_OPTIONS = ("mem", "cpus", "time", "level", "platform", "max_slowdown")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", nargs="?", metavar="PROFILE", help="a profile's file or name")
    add("--mem", metavar="SIZE", help="the native job's memory, such as 500M or 8G")
    add("--cpus", "--cpus-per-task", "-c", type=int, metavar="N", help="its CPUs")
    add("--time", "-t", help="its time, as for sbatch: 90, 1:30:00 or 2-12")
    add("--level", help="its sensitivity (default: confidential)")
    add("--platform", metavar="NAME", help="consider only this platform")
    add("--max-slowdown", type=float, metavar="X", help="refuse to run over X times slower")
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
        return _table(args)
    if args.probe and not args.command:
        raise TeeschedError(
            "--probe runs a command; add `-- CMD`, or use `teesched profile --probe`"
        )
    if args.plot:
        from teesched import plots

        plots.check_path(args.plot)
    job["config"] = args.config
    if not args.command:
        return _show(args, args.profile, job)
    if args.profile:
        raise TeeschedError(f"both {args.profile} and a command were given; give one of them")

    import tempfile

    api.predict(**job)  # A mistake in the options should not cost a whole run.
    with tempfile.TemporaryDirectory(prefix="teesched-") as folder:
        return _show(args, _profile(args, Path(folder, "profile.json")), job)


def _profile(args: argparse.Namespace, path: Path) -> Path:
    from teesched import native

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
        from teesched.sweep import Sweep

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


def _table(args: argparse.Namespace) -> int:
    import csv
    import io

    from teesched import spreadsheet, table
    from teesched.site import load_site

    sheet = table.open_sheet(spreadsheet.read_text(args.table), str(args.table))
    unsized = []

    def rows() -> Iterator[table.Row]:
        for line, _, row in table.rows_of(sheet, load_site(args.config).platforms, results=False):
            if row["tee"] == "sgx1" and not row.get("resident_mib"):
                unsized.append(line)
            yield row

    intervals = api.predict_table(rows(), args.config)
    if unsized:
        print(
            f"teesched: {len(unsized)} sgx1 rows, from line {unsized[0]}, are taken to fit the "
            "EPC, and would be far slower if they do not; give their resident_mib",
            file=sys.stderr,
        )
    if missing := intervals.count(None):
        print(
            f"teesched: {missing} rows are left empty, as their platform has no model; "
            "`teesched calibrate` and `teesched train --promote` make one",
            file=sys.stderr,
        )
    kept = [i for i, key in enumerate(sheet.keys) if key not in _ADDED]
    headings = [sheet.headings[i].strip() for i in kept] + _ADDED
    lines = (
        (
            [cells[i] for i in kept],
            [float(f"{v:.6g}") for v in interval] if interval else [None] * 3,
        )
        for (_, cells), interval in zip(sheet, intervals, strict=True)
    )
    if args.json:
        print(
            json.dumps([dict(zip(headings, [*own, *added], strict=True)) for own, added in lines])
        )
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(table.as_text, headings))
        writer.writerows([*map(table.as_text, own), *added] for own, added in lines)
    return 0
