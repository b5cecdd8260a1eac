"""Model versions under state_dir/models, and the live one at state_dir/model.json.

Every file is replaced in one step, in an order that leaves a working model after any of them.
"""

import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from teesched import _core
from teesched._core import TeeschedError
from teesched.site import Site
from teesched.system import state
from teesched.table import Row

FORMAT = 1
SHIPPED = "shipped"
DEFAULT_RECIPE = "causes"


@dataclass(frozen=True)
class Version:
    """A model. One that `teesched train` did not make here has no record and no rows."""

    name: str
    text: str
    record: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None

    @property
    def recipe(self) -> str:
        return str(self.record.get("recipe", DEFAULT_RECIPE))

    def rows(self) -> dict[str, list[Row]]:
        """Return the site's rows that it was fitted to, by where they came from."""
        if self.folder is None or "recipe" not in self.record:
            return {}
        path = self.folder / "rows.json.gz"
        try:
            return dict(json.loads(gzip.decompress(path.read_bytes())))
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise TeeschedError(f"{path} is damaged ({error}); delete {self.folder}") from error


def shipped() -> Version:
    return Version(SHIPPED, (resources.files("teesched") / "data" / "model.json").read_text())


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Registry:
    def __init__(self, site: Site) -> None:
        self.live_path = site.model_path
        self.path = site.state_dir / "models"
        self._history_path = self.path / "history.json"

    def add(self, text: str, record: dict[str, Any], rows: dict[str, list[Row]]) -> Version:
        """Keep a model under a name made from its content. The record comes last, and commits."""
        name = f"site-{_digest(text)[:8]}"
        text = state.to_json(json.loads(text) | {"version": name}).decode()
        last = max((known.get("sequence", 0) for known in self.records()), default=0)
        return self._keep(name, text, record | {"sequence": last + 1}, rows)

    def _keep(
        self, name: str, text: str, record: dict[str, Any], rows: dict[str, list[Row]]
    ) -> Version:
        _core.Model(text)
        folder = self.path / name
        record = {"format": FORMAT, "version": name, "sha256": _digest(text)} | record
        state.replace(folder / "rows.json.gz", gzip.compress(json.dumps(rows).encode(), 1, mtime=0))
        state.replace(folder / "model.json", text.encode())
        state.replace(folder / "record.json", state.to_json(record))
        return Version(name, text, record, folder)

    def annotate(self, version: Version, **facts: object) -> Version:
        record = version.record | facts
        state.replace(self.path / version.name / "record.json", state.to_json(record))
        return replace(version, record=record)

    def records(self) -> list[dict[str, Any]]:
        """Return the record of each version, oldest first. A damaged one is no version."""
        records = []
        for path in self.path.glob("*/record.json"):
            with suppress(TeeschedError):
                records.append(state.read_json(path, FORMAT, ""))
        # A clock may be wrong, so the time orders only the records that have no number.
        return sorted(records, key=lambda record: (record.get("sequence", 0), record["trained_s"]))

    def get(self, name: str) -> Version:
        """Return a version by name or unique start of one, or `live`, `latest` or `shipped`."""
        if name == SHIPPED:
            return shipped()
        if name == "live":
            return self.live()
        names = [record["version"] for record in self.records()]
        if name == "latest":
            if not names:
                raise TeeschedError("no model has been trained here; run `teesched train`")
            return self._load(names[-1])
        matches = [known for known in names if known.startswith((name, f"site-{name}"))]
        if len(matches) != 1:
            fault = "several versions start with" if matches else "there is no version"
            raise TeeschedError(f"{fault} {name!r}; see `teesched model list`")
        return self._load(matches[0])

    def _load(self, name: str) -> Version:
        folder, remedy = self.path / name, "train it again"
        record = state.read_json(folder / "record.json", FORMAT, remedy)
        text = (folder / "model.json").read_text(errors="replace")
        if _digest(text) != record["sha256"]:
            raise TeeschedError(f"{folder / 'model.json'} has changed since it was made; {remedy}")
        _core.Model(text)
        return Version(name, text, record, folder)

    def damage(self) -> str | None:
        """Say what is wrong with the live file, if anything is."""
        try:
            _core.Model(self.live_path.read_text(errors="replace"))
        except FileNotFoundError:
            if not self._history():
                return None
            return f"{self.live_path} is missing; restore it with `teesched model rollback`"
        except TeeschedError as error:
            return (
                f"{self.live_path} is damaged ({error}); restore it with `teesched model rollback`"
            )
        return None

    def live(self) -> Version:
        """Return the live model. If its file is damaged, that is the last one promoted."""
        if self.damage():
            return self._newest_intact(self._history())
        base = shipped()
        text = self.live_path.read_text() if self.live_path.exists() else base.text
        if text == base.text:
            return base
        digest = _digest(text)
        for record in self.records():
            if record["sha256"] == digest:
                return Version(record["version"], text, record, self.path / record["version"])
        return Version(f"other-{digest[:8]}", text)

    def previous(self) -> Version:
        """Return the model that was live before this one."""
        return self._newest_intact(self._history_through(self.live())[:-1])

    def promote(self, version: Version, check: Callable[[Version], None]) -> Version:
        """Make `version` live unless `check` raises when given the live one, which is returned."""
        with self._lock():
            live = self.live()
            history = self._history_through(live)
            if version.name != live.name:
                check(live)
                history.append(version.name)
            if live.name != SHIPPED and not live.record:
                # Put there by hand or by an older release: keep it, so that rollback can reach it.
                self._keep(live.name, live.text, {"trained_s": 0}, {})
            # Once there is a history, a missing file counts as damage.
            state.create(self.live_path, live.text.encode())
            self._write_history(history)
            state.replace(self.live_path, version.text.encode())
        return live

    def rollback(self) -> Version:
        """Go back one promotion, or if the live file is damaged, restore it."""
        with self._lock():
            live = self.live()
            history = self._history_through(live)
            if self.damage():
                target = live
            elif history:
                target = self._newest_intact(history[:-1])
            else:
                raise TeeschedError("the shipped model is live, and none came before it")
            # slurmctld keeps its model if the file goes, so even the shipped one is written out.
            state.replace(self.live_path, target.text.encode())
            self._write_history(_through(history[:-1] if target is not live else history, target))
        return target

    def _lock(self) -> AbstractContextManager[None]:
        return state.locked(self.path / "lock")

    def _history(self) -> list[str]:
        if not self._history_path.exists():
            return []
        remedy = "delete it, which only forgets the order of promotions"
        return list(state.read_json(self._history_path, FORMAT, remedy)["promoted"])

    def _write_history(self, names: Sequence[str]) -> None:
        state.replace(self._history_path, state.to_json({"format": FORMAT, "promoted": names}))

    def _history_through(self, live: Version) -> list[str]:
        return _through(self._history(), live)

    def _newest_intact(self, names: Sequence[str]) -> Version:
        for name in reversed(names):
            with suppress(TeeschedError, OSError):
                return shipped() if name == SHIPPED else self._load(name)
        return shipped()


def _through(history: list[str], live: Version) -> list[str]:
    """Return the history up to `live`. A killed promotion or rollback leaves names beyond it."""
    if live.name in history:
        return history[: len(history) - history[::-1].index(live.name)]
    return [] if live.name == SHIPPED else [*history, live.name]
