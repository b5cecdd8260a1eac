"""Show where sbatch would send a job and why, and each platform's predicted slowdown.

The evidence is a profile, the request (--mem, --cpus, --time), or both: the profile of a small
sample is then scaled to the request. A refusal is an answer, and exits 0.
"""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from teesched import _core, api, units
from teesched._core import TeeschedError
from teesched.output import display
from teesched.site import load_site

EXAMPLES = """\
  teesched predict --mem 8G --cpus 4 --time 2:00:00
  teesched predict align.json --mem 64G --level enclave --json
  teesched predict --nodes 4 --ntasks-per-node 16 --mem 32G
  teesched predict --script job.sh
  teesched predict -- ./align.sh sample.fq
  teesched predict align.json --sweep mem --plot align.png
  teesched predict --table jobs.csv > predicted.csv
"""

# What describes a job, and its name as an option of sbatch.
_SBATCH = {
    "level": "tee",
    "profile": "tee-profile",
    "platform": "tee-platform",
    "max_slowdown": "tee-max-slowdown",
    "ports": "tee-port",
    "mem": "mem",
    "cpus": "cpus-per-task",
    "nodes": "nodes",
    "ntasks_per_node": "ntasks-per-node",
    "time": "time",
    "account": "account",
    "partition": "partition",
    "signal": "signal",
}
_JOB_OPTIONS = (*(key for key in _SBATCH if key != "profile"), "bundle", "script")
# What sbatch also takes from a variable, which wins over an #SBATCH line.
_VARIABLES = {
    "account": "SBATCH_ACCOUNT",
    "partition": "SBATCH_PARTITION",
    "signal": "SBATCH_SIGNAL",
}
_SCRIPT_VARIABLES = _VARIABLES | {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", nargs="?", metavar="PROFILE", help="a profile's file or name")
    add("--mem", metavar="SIZE", help="the native job's memory, such as 500M or 8G")
    add("--cpus", "--cpus-per-task", "-c", type=int, metavar="N", help="its CPUs")
    add("--nodes", "-N", type=int, metavar="N", help="its nodes; --mem and --cpus are for each")
    add("--ntasks-per-node", type=int, metavar="N", help="its tasks on each, of --cpus CPUs")
    add("--time", "-t", help="its time, as for sbatch: 90, 1:30:00 or 2-12")
    add("--level", "--tee", help="its sensitivity (default: confidential)")
    add("--platform", "--tee-platform", metavar="NAME", help="consider only this platform")
    add("--max-slowdown", "--tee-max-slowdown", type=float, metavar="X", help="refuse above X")
    add("--port", "--tee-port", action="append", help="a port that it serves; may be repeated")
    add("--script", metavar="FILE", help="take the request from its #SBATCH lines; options win")
    add("--bundle", metavar="DIR", help="the same for a sealed job, whose inputs count too")
    add("--account", "-A", help="its account, as for sbatch")
    add("--partition", "-p", help="its partitions, as for sbatch")
    add("--signal", metavar="SIG[@TIME]", help="the signal that it asks for, as for sbatch")
    add(
        "--probe",
        action="store_true",
        help="with -- CMD: run it again, to predict more closely and see if it works in an enclave",
    )
    add("--sweep", choices=("cpus", "mem"), help="show how the answer changes with this")
    add(
        "--plot", type=Path, metavar="FILE", help="draw the sweep (default: mem) as PNG, SVG or PDF"
    )
    add("--table", type=Path, metavar="CSV", help="add predicted,low,high to rows (- for stdin)")
    add("--verbose", "-v", action="store_true", help="also explain the platforms not chosen")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    args.ports = args.port and ",".join(args.port)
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
    for key, name in (_SCRIPT_VARIABLES if args.script or args.bundle else _VARIABLES).items():
        job.setdefault(key, os.environ.get(name) or None)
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
    if code == 1 and path.exists() and _core.load_profile(path).get("exit_code") == 0:
        raise TeeschedError(f"{args.command[0]} could not be probed; mend that, or drop --probe")
    if code:
        raise TeeschedError(
            f"{args.command[0]} failed with status {code}, so its run says little; fix it, or "
            "keep that run with `teesched profile` and predict from the file"
        )
    return path


def _next_step(args: argparse.Namespace, job: dict[str, Any], level: str) -> str:
    """Return the commands that submit the job as it was described."""
    given: dict[str, Any] = {"level": level if args.script else "confidential"}
    given |= {"profile": "sample" if args.command else args.profile} | job
    script = args.script or "JOB.sh"
    if args.bundle or (given["level"] == "sealed" and not script.endswith("job.sbatch")):
        given["level"], script = None, str(Path(args.bundle or "BUNDLE", "job.sbatch"))
    options = [f"--{name}={given[key]}" for key, name in _SBATCH.items() if given.get(key)]
    submit = shlex.join(["sbatch", *options, script])
    if not args.command:
        return submit
    save = ["teesched", "profile", "-o", "sample", *["--probe"] * args.probe, "--", *args.command]
    return f"{shlex.join(save)} && {submit}"


def _assumed(
    axis: str, profile: api.File | None, forecast: api.Forecast, config: Path | None
) -> float:
    """Return the CPUs or the memory that a job which gives none is predicted with."""
    platform = load_site(config).platform(forecast.decision.platform or forecast.platforms[0].name)
    signals, _ = _core.signals(_core.load_profile(profile) if profile else {}, platform)
    return float(signals["resident_mib" if axis == "mem" else "threads"] or 1)


def _show(args: argparse.Namespace, profile: api.File | None, job: dict[str, Any]) -> int:
    forecast = api.predict(profile, **job)
    answer = forecast.to_json()
    next_step = _next_step(args, job, forecast.decision.level)
    text = display.forecast_text(forecast, next_step, verbose=args.verbose)
    if args.sweep or args.plot:
        from teesched.output.sweep import Sweep

        axis = args.sweep or "mem"
        own = args.cpus if axis == "cpus" else args.mem and units.parse_memory(args.mem)

        def at(value: Any) -> api.Forecast:
            return api.predict(profile, **job | {axis: value})

        sweep = Sweep.over(axis, own, at)
        key = "mem_mib" if axis == "mem" else axis
        answer["sweep"] = [{key: value, **f.to_json()} for value, f in sweep.forecasts.items()]
        text = f"{text}\n\n{sweep.text()}"
        if args.plot:
            sweep.plot(args.plot, own or _assumed(axis, profile, forecast, args.config), forecast)
    print(json.dumps(answer, indent=2) if args.json else text)
    return 0
