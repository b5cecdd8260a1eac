"""Start-up time and a short benchmark, against their predictions."""

import re

from teesched import api
from teesched._core import TeeschedError
from teesched.doctor.trial.launch import MEM_MIB, Launches
from teesched.doctor.trial.step import EMULATED, Step
from teesched.system import native

NATIVE_S, LONGEST_S = "1", "3"
# Two short timings of one program differ by this much.
NOISE = 1.1


def startup(launches: Launches, took_s: float) -> Step:
    took = f"it took {took_s:.1f} s"
    if launches.platform["emulated"]:
        return Step("ok", "start-up", f"{took} {EMULATED}")
    predicted_s = _prediction(launches, None).startup_s
    if predicted_s is None:
        return Step("ok", "start-up", f"{took}; there is no prediction yet")
    message = f"{took}, and {predicted_s:.1f} s were predicted"
    if took_s <= 2 * predicted_s + 1:
        return Step("ok", "start-up", message)
    return Step("warn", "start-up", message, _calibrate(launches))


def benchmark(launches: Launches) -> Step:
    """The program checks its own result, and times only its rounds."""
    kernel = [str(native.find("teesched-suite")), "mixed", "--threads", str(len(launches.cpus))]
    profile = launches.folder / "profile.json"
    profiler = [str(native.find("teesched-profile")), f"--output={profile}", "--"]
    native_s = _round_s(launches.output([*profiler, *kernel, "--seconds", NATIVE_S]))
    inside = launches.inside(f"--profile={profile}")
    slowdown = _round_s(launches.output([*inside, *kernel, "--seconds", LONGEST_S])) / native_s

    message = f"a benchmark gave the right result in {slowdown:.2f}x its native time"
    predicted = _prediction(launches, profile)
    if predicted.low is None or predicted.high is None:
        return Step("warn", "speed", f"{message}; there is no prediction", _calibrate(launches))
    interval = f"{predicted.low:.2f}x to {predicted.high:.2f}x"
    if launches.platform["emulated"]:
        return Step("ok", "speed", f"{message} {EMULATED}; the prediction is {interval}")
    message += f", and {interval} was predicted"
    if predicted.low / NOISE <= slowdown <= predicted.high * NOISE:
        return Step("ok", "speed", message)
    return Step("warn", "speed", message, f"on an idle node, {_calibrate(launches)}")


def _round_s(output: str) -> float:
    if timing := re.search(r"teesched-suite rounds (\d+) seconds (\S+)", output):
        return float(timing[2]) / int(timing[1])
    raise TeeschedError("the benchmark's output was lost; check that the platform passes it on")


def _prediction(launches: Launches, profile: api.File | None) -> api.Prediction:
    name, cpus = launches.platform["name"], len(launches.cpus)
    mem = None if profile else MEM_MIB
    forecast = api.predict(profile, mem=mem, cpus=cpus, platform=name, config=launches.config)
    return next(platform for platform in forecast.platforms if platform.name == name)


def _calibrate(launches: Launches) -> str:
    return (
        f"run `teesched calibrate --platform {launches.platform['name']}`, then `train --promote`"
    )
