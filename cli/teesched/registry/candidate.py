"""Making a candidate from the site's rows, and promoting it if it is no worse."""

import hashlib
import os
import pwd
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from teesched import _core, spreadsheet, training, userfiles
from teesched._core import TeeschedError, __version__
from teesched.registry.compare import CALIBRATION, TIMINGS, compare, flatten, label
from teesched.registry.drift import stamps
from teesched.registry.store import site_rows
from teesched.registry.versions import Registry, Version
from teesched.site import Site
from teesched.system import state
from teesched.table import Row, parse_measurements


def train(site: Site, files: Sequence[Path], recipe: str) -> Version:
    """Fit the published rows, the store, state_dir/timings and `files`, and keep the result."""
    kept = sorted((site.state_dir / "timings").glob("[!.]*.[cC][sS][vV]"))
    timings: list[Row] = []
    sources = []
    for path in dict.fromkeys(p.resolve() if p.is_file() else p for p in [*kept, *files]):
        data = userfiles.read_bytes(path, spreadsheet.MAX_BYTES)
        read = parse_measurements(_core.table_text(data, path), str(path), site.platforms)
        if not read and path not in map(Path.resolve, kept):
            raise TeeschedError(f"{path} has a heading but no rows; add timings, or leave it out")
        digest = hashlib.sha256(data).hexdigest()
        sources.append({"path": str(path), "sha256": digest, "rows": len(read)})
        timings += read
    rows = {CALIBRATION: site_rows(site), TIMINGS: timings}
    text = training.fit(flatten(rows), recipe=recipe, version="site")
    record = {
        "trained_at": state.timestamp(),
        "trained_s": time.time(),
        "trained_by": _user(),
        "teesched": __version__,
        "recipe": recipe,
        "rows": dict(Counter(map(label, flatten(rows)))),
        "files": sources,
        "stamps": stamps(rows[CALIBRATION]),
    }
    return Registry(site).add(text, record, rows)


def _user() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())


def judge(site: Site, candidate: Version, live: Version) -> list[dict[str, Any]]:
    """Return both models' held-out scores, for each platform and source of rows."""
    return [group.summary() for group in compare(candidate, live, site_rows(site))]


def refuse_if_worse(candidate: Version, live: Version, scores: Sequence[dict[str, Any]]) -> None:
    faults = []
    for score in scores:
        if score["worse"]:
            ours, theirs = score["candidate"], score["live"]
            error = f"mean error {ours['mean_error']:.2f}" if ours else "no prediction"
            where = f"{score['platform']}, {score['source']}"
            faults.append(f"{where}: {error} against {theirs['mean_error']:.2f}")
    if faults:
        raise TeeschedError(
            f"{candidate.name} is worse than the live model {live.name} ({'; '.join(faults)}), so "
            f"nothing changed; to insist, run `teesched model promote --force {candidate.name}`"
        )
