"""The order of a trial's steps, and its report."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from teesched import _core
from teesched._core import TeeschedError
from teesched.doctor.trial import attestation, sealed, speed, visit
from teesched.doctor.trial.launch import Launches, choose_cpus
from teesched.doctor.trial.redact import redacted
from teesched.doctor.trial.step import Step, from_fault
from teesched.site import Site
from teesched.system import launcher
from teesched.system.launcher import Hardware

FORMAT = 1
AFTER_LAUNCH = (
    "protection",
    "start-up",
    "files",
    "locks",
    "numa",
    "memory",
    "tuning",
    "speed",
    "attestation",
    "sealed",
)
HARDWARE = ("cpu", "cpus", "sockets", "kernel", "versions", "tees", "c_bit", "key_slots", "numa")


class Trial:
    """`vendor` has the paths of `certs` and `collateral`, as `teesched verify` takes them."""

    def __init__(
        self, site: Site, name: str, detected: Hardware, vendor: Mapping[str, str]
    ) -> None:
        self.site, self.platform, self.detected = site, site.platform(name), detected
        self.vendor = vendor
        self.steps: list[Step] = []
        self.settings: dict[str, Any] = {}
        self.console: list[str] = []

    @property
    def passed(self) -> bool:
        return all(step.status != "fail" for step in self.steps)

    def run(self) -> Iterator[Step]:
        """Yield each step as soon as it is known."""
        for step in self._steps():
            self.steps.append(step)
            yield step

    def to_json(self) -> Any:
        """Return a report that names no user, host or path."""
        report = {
            "format": FORMAT,
            "ok": self.passed,
            "teesched": _core.__version__,
            "platform": self.platform["name"],
            "tee": self.platform["tee"],
            "emulated": self.platform["emulated"],
            "checks": [step._asdict() for step in self.steps],
            "hardware": {key: value for key, value in self.detected.items() if key in HARDWARE},
            "settings": self.settings,
            "console": self.console,
        }
        places = [self.site.path, Path.cwd(), tempfile.gettempdir(), os.environ.get("HOME")]
        return redacted(report, [self.platform, self.settings, *places])

    def _steps(self) -> Iterator[Step]:
        yield from self._before_launch()
        if self.passed:
            with tempfile.TemporaryDirectory(prefix="teesched-trial-") as folder:
                launches = Launches(self.platform, self.site.path, Path(folder), choose_cpus())
                yield from self._launched(launches)
                self.console = launches.console()
        made = {step.check for step in self.steps}
        why = (
            "it is checked only for guests" if "protection" in made else "the platform did not run"
        )
        yield from (Step("skip", check, why) for check in AFTER_LAUNCH if check not in made)

    def _before_launch(self) -> Iterator[Step]:
        name, tee = self.platform["name"], self.platform["tee"]
        if self.platform["emulated"]:
            remedy = "remove `emulated` on a node with the hardware"
            yield Step("warn", "hardware", f"{name} is emulated: it protects nothing", remedy)
        elif why := self.detected["unavailable"].get(tee):
            remedy = "check the BIOS and the host's kernel, or try one of the platform's own nodes"
            yield Step("fail", "hardware", f"{tee} is not available here: {why}", remedy)
        elif tee in self.detected["tees"]:
            yield Step("ok", "hardware", f"this node has {tee}")
        else:
            yield Step("skip", "hardware", "teesched cannot detect a custom TEE")
        faults = launcher.missing(self.site.path)[name]
        yield from (from_fault("fail", "runtime", fault) for fault in faults)
        if not faults:
            yield Step("ok", "runtime", "the launcher finds all that it needs")

    def _launched(self, launches: Launches) -> Iterator[Step]:
        try:
            seen = visit.visit(launches)
        except TeeschedError as error:
            yield from_fault("fail", "launch", str(error))
            return
        said, self.settings = launches.errors(), launches.receipt()["settings"]
        yield Step("ok", "launch", "a command ran in it")
        yield self._protection()
        yield speed.startup(launches, seen.startup_s)
        yield visit.files(seen)
        if self.platform["launcher"] == "qemu":
            yield visit.locks(seen)
            yield visit.numa(seen, self.settings)
            yield visit.memory(seen, emulated=self.platform["emulated"])
            yield visit.tuning(seen, self.settings)
        for advice in launcher.advice(self.site.path)[self.platform["name"]]["advice"]:
            yield from_fault("warn", "tuning", advice)
        try:
            yield speed.benchmark(launches)
        except TeeschedError as error:
            yield from_fault("fail", "speed", str(error))
        options = [f"--{key}={path}" for key, path in self.vendor.items()]
        yield from attestation.check(launches, said, options)
        if self.passed:
            yield sealed.check(launches, self.settings, self.vendor)
        else:
            yield Step("skip", "sealed", "it is tried only once all else passes")

    def _protection(self) -> Step:
        """The launcher starts nothing without what is said here."""
        if self.platform["emulated"]:
            return Step("skip", "protection", "there is none: the platform is emulated")
        if self.platform["launcher"] == "command":
            return Step("skip", "protection", "teesched takes a site's command on trust")
        if self.platform["launcher"] == "gramine":
            return Step("ok", "protection", "gramine-sgx started an enclave with debugging off")
        tee = self.platform["tee"]
        return Step("ok", "protection", f"QEMU says that the guest is {tee}, with debugging off")
