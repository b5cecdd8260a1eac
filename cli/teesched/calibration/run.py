"""One calibration, from the survey to the last stored row. It can be killed and begun again."""

import hashlib
import json
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from teesched._core import TeeschedError, __version__, plain_level
from teesched.calibration import link, plan, results
from teesched.calibration.arrays import Arrays
from teesched.calibration.case import Case, Effort
from teesched.calibration.programs import Program
from teesched.calibration.progress import Progress
from teesched.calibration.workdir import WorkDir
from teesched.registry.store import Store
from teesched.site import Platform, Site
from teesched.system import state

FORMAT = 1
SURVEY = 0
POLL_S = 0.2
MAX_QUEUE_POLL_S = 30
# How long slurmctld may be away, as in a restart, before we give up.
OUTAGE_S = 300
# How long a job may be pending before that is worth a line.
PATIENCE_S = 5


@dataclass(frozen=True)
class Request:
    platform: str
    effort: Effort
    programs: Sequence[Program] = ()
    only: Sequence[str] = ()
    budget_s: float | None = None
    work_dir: Path | None = None
    max_nodes: int = 1
    sbatch: Sequence[str] = ()
    restart: bool = False


@dataclass
class Run:
    """What calibration/PLATFORM.json holds. A case's place in `cases` is its array index."""

    id: str
    directory: str
    fingerprint: str
    platform: Platform
    cases: list[Case]
    finished: bool = False


@dataclass
class Tally:
    planned: int = 0
    stored: int = 0
    left: int = 0
    failed: list[dict[str, str]] = field(default_factory=list)
    interrupted: bool = False
    skipped: list[dict[str, str]] = field(default_factory=list)


def calibrate(site: Site, request: Request) -> Tally:
    """Run or resume the platform's calibration, and wait until it ends or the budget does."""
    site.platform(request.platform)
    plan.check_names(request.only, request.programs)
    path = site.state_dir / "calibration" / f"{request.platform}.json"
    busy = f"{request.platform} is being calibrated already; wait for that run, or interrupt it"
    with state.locked(path.with_suffix(".lock"), busy):
        return _Calibration(site, request, path).complete()


def load_run(path: Path) -> Run:
    saved = state.read_json(path, FORMAT, "delete it; the stored rows are not affected")
    del saved["format"]
    cases = [Case(**case) for case in saved.pop("cases")]
    return Run(cases=cases, **saved)


class _Calibration:
    def __init__(self, site: Site, request: Request, path: Path) -> None:
        self.site, self.request, self.path = site, request, path
        self.platform = site.platform(request.platform)
        self.store = Store(site.state_dir)
        self.deadline = time.time() + request.budget_s if request.budget_s else None
        self.progress = Progress(self.deadline)
        self.settled: set[int] = set()
        self.skipped: list[dict[str, str]] = []
        wants_link = not request.only or link.NAME in request.only
        if wants_link and (why := link.obstacle(site, self.platform)):
            if set(request.only) == {link.NAME}:
                remedy = "give --only other names"
                raise TeeschedError(f"cannot time the link of {request.platform}: {why}; {remedy}")
            self.skipped.append({"case": link.NAME, "reason": why})
        if not (path.exists() and self._resume()):
            self._begin()

    @property
    def work(self) -> WorkDir:
        return WorkDir(Path(self.run.directory))

    @property
    def arrays(self) -> Arrays:
        name = f"teesched-calibrate-{self.run.id}"
        return Arrays(name, self.platform, self.request.max_nodes, self.request.sbatch)

    def _fingerprint(self) -> str:
        """Sum up everything that decides what the cases are."""
        request = self.request
        programs = [asdict(program) for program in request.programs]
        parts = [__version__, self.platform, asdict(request.effort), programs, sorted(request.only)]
        return hashlib.sha256(json.dumps([*parts, str(request.work_dir)]).encode()).hexdigest()

    def _resume(self) -> bool:
        """Take up the last run if it is this one, unfinished. Else save its rows and end it."""
        self.run = load_run(self.path)
        if self.run.finished or not (self.work.path / "done").is_dir():
            self.work.remove()
            return False
        self._collect()
        same = self.run.fingerprint == self._fingerprint()
        if same and self._tasks() and not self.request.restart:
            self.progress.say(f"resuming: {len(self.settled)} of {len(self._tasks())} cases done")
            return True
        self.arrays.cancel()
        self._collect()
        self.work.remove()
        return False

    def _begin(self) -> None:
        needs = sorted({name for program in self.request.programs for name in program.needs})
        survey = Case("survey", "survey", "survey", needs, max(300, self.request.effort.timeout_s))
        name = f"{self.request.platform}-{time.strftime('%Y%m%d')}-{secrets.token_hex(4)}"
        directory = (self.request.work_dir or self.path.parent).absolute() / name
        self.run = Run(name, str(directory), self._fingerprint(), self.platform, [survey])
        self.settled = set()
        self._save()
        self.work.create()

    def _save(self) -> None:
        state.replace(self.path, state.to_json({"format": FORMAT} | asdict(self.run)))

    def _tasks(self) -> list[int]:
        return list(range(SURVEY + 1, len(self.run.cases)))

    def _unsettled(self) -> list[int]:
        return [task for task in self._tasks() if task not in self.settled]

    def _out_of_time(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    def complete(self) -> Tally:
        self.work.configure(self.site.path, self.platform, self.request.effort, self.deadline)
        interrupted = False
        try:
            if not self._tasks():
                self._survey()
            self.progress.begin(len(self.settled), len(self._tasks()))
            self._execute(self._unsettled)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            self.progress.clear()
        self.arrays.cancel()
        self._collect(announce=True)
        return self._conclude(interrupted)

    def _survey(self) -> None:
        """Look at a node and try the launcher once, before planning on what was found."""
        self.progress.say(f"surveying a node of partition {self.platform['partition']}")
        self._execute(lambda: [] if SURVEY in self.work.done() else [SURVEY])
        if SURVEY not in self.work.done():
            if self._out_of_time():
                return
            raise TeeschedError(
                f"the first job left nothing in {self.work.path}; unless it was cancelled, the "
                "nodes cannot write there: name a shared directory with --work-dir"
            )
        if fault := self.work.fault(SURVEY):
            log = self.work.log(SURVEY)
            last = log.read_text(errors="replace").strip().splitlines()[-3:] if log.exists() else []
            problem = f"cannot calibrate {self.request.platform}: {fault}; see {log}"
            raise TeeschedError("\n  ".join([problem, *last]))
        request, machine = self.request, self.work.machine(SURVEY)
        cases = plan.plan(
            self.platform, machine, request.effort, request.programs, request.only, not self.skipped
        )
        self.run.cases += cases
        self._save()
        self.progress.say(f"{len(cases)} cases, for {machine.cpus} CPUs and {machine.mem_mib} MiB")

    def _execute(self, unfinished: Callable[[], list[int]]) -> None:
        """Wait for what a killed command left in the queue, then submit the rest and wait again."""
        self._watch(unfinished)
        tasks = unfinished()
        if not tasks or self._out_of_time():
            return
        for task in tasks:
            self.work.describe(task, self.run.cases[task])
        self._submit(tasks)
        self._watch(unfinished)
        if not self._out_of_time():
            for task in filter(self.work.started, unfinished()):
                self.work.fail(task, "its job was killed")

    def _submit(self, tasks: Sequence[int]) -> None:
        cases = self.run.cases
        links = [task for task in tasks if cases[task].kind == "link"]
        if others := [task for task in tasks if task not in links]:
            # A case has its timeout for the timings, and as long again for the profile.
            limit_s = 2 * max(cases[task].timeout_s for task in others) + 30
            self.arrays.submit(self.work.path, others, limit_s)
        for task in links:
            level = plain_level(self.platform["name"], self.site.path) or ""
            try:
                self.arrays.submit_link(self.work.path, task, cases[task].timeout_s, level)
            except TeeschedError as error:
                self.work.fail(task, str(error))

    def _watch(self, unfinished: Callable[[], list[int]]) -> None:
        """Store results as they come, asking Slurm ever less often whether any job is left."""
        began = answered = active = next_look = time.monotonic()
        while unfinished() and not self._out_of_time():
            if (now := time.monotonic()) >= next_look:
                next_look = now + min(1 + (now - began) / 60, MAX_QUEUE_POLL_S)
                try:
                    queued = self.arrays.queued()
                except TeeschedError:
                    if answered == began or now - answered > OUTAGE_S:
                        raise
                    continue
                answered = time.monotonic()
                if not queued:
                    break
                if any(job.running for job in queued):
                    active = now
                self.progress.waiting(queued[0].reason if now - active > PATIENCE_S else None)
            time.sleep(POLL_S)
            self._collect(announce=True)
        self._collect(announce=True)

    def _collect(self, announce: bool = False) -> None:
        for task in sorted(self.work.done().intersection(self._unsettled())):
            result = self._settle(task)
            self.settled.add(task)
            if announce:
                self.progress.finished(f"{self.run.cases[task]}: {result}")

    def _settle(self, task: int) -> str:
        """Store a finished task's row, and describe it."""
        if not self.work.fault(task):
            try:
                case = self.run.cases[task]
                row = results.row(self.site.path, self.run.platform, case, self.work, task)
            except (OSError, ValueError, TypeError) as error:
                self.work.fail(task, f"unusable result: {error}")
            else:
                self.store.add(f"{self.run.id}-{task}", row)
                return results.summary(row)
        return f"FAILED, {self.work.fault(task)}"

    def _conclude(self, interrupted: bool) -> Tally:
        failed = [
            {"case": str(self.run.cases[task]), "fault": fault, "log": str(self.work.log(task))}
            for task in sorted(self.settled)
            if (fault := self.work.fault(task))
        ]
        left = len(self._unsettled())
        if not left:
            self.run.finished = True
            self._save()
            if not failed:
                self.work.remove()
        stored = len(self.settled) - len(failed)
        return Tally(len(self._tasks()), stored, left, failed, interrupted, self.skipped)
