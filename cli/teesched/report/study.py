"""The page on which jobs ran protected, for a reader who does not know Slurm."""

from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape

from teesched.jobs import protection
from teesched.jobs.protection import EXPOSED, STANDINGS, Finding
from teesched.jobs.scope import Gap
from teesched.output import findings as shown
from teesched.report import html

TITLE = "Protection of computing jobs"
# A longer list is folded away.
MAX_OPEN = 50
STYLE = """
th, td { text-align: left; vertical-align: top } td { max-width: 24rem }
p, li { max-width: 48rem } summary { cursor: pointer }
.verdict { font-size: 1.15rem; padding: .8rem 1rem; border-left: .4rem solid; max-width: none }
.unprotected, .emulated, .partial, .incomplete { background: #fce8e6; border-color: #c5221f }
.unverified, .refused { background: #fef7e0; border-color: #b06000 }
.verified { background: #e6f4ea; border-color: #137333 }
"""
MEANINGS = {
    "unprotected": "Such a job was submitted without a level, so whoever controls the computer "
    "can read its memory.",
    "emulated": "Such a job asked for protection, but went to a stand-in that is meant for "
    "testing. Count it as unprotected.",
    "partial": "Such a job is an interactive allocation. What it started with srun went to a TEE, "
    "but its own shell or command ran on the computer that submitted it, with no protection.",
    "unknown": "Such a job has not ended, and until it does, whoever made this page cannot see "
    "whether it is protected.",
    "unverified": "The scheduler's record says that such a job was sent to a TEE, and "
    "teesched starts it nowhere else. Nothing from the hardware confirms it here.",
    "verified": "Each left a report that the processor signed, which was checked against its "
    "maker's certificates and names that very job.",
    "refused": "The computer that was to run such a job found that it broke the site's rules, and "
    "started none of it.",
}
TERMS = (
    "A <i>trusted execution environment</i> (TEE) is hardware that keeps a running job's memory "
    "encrypted. A <i>level</i> is the protection that was asked for, a <i>platform</i> is one of "
    "the site's TEEs, and a <i>receipt</i> is the record that a job leaves of its TEE."
)
PROVES = (
    "A verified receipt shows that a genuine TEE, with debugging off, made a report for that job.",
    "For every other job, this page repeats the scheduler's record, which users cannot change.",
)
DOES_NOT_PROVE = (
    "That files were secret. Except at level <i>sealed</i>, a job's script, data and results "
    "are stored unencrypted, and the cluster's administrators can read them.",
    "That the administrators are honest. They can change the scheduler's record, and could make "
    "a report of their own.",
    "That these are all of a study's jobs. Work under another user, account or period, on another "
    "cluster or outside the scheduler is not here.",
    "What a job did with the data.",
    "That this page is unaltered: it is not signed. Make it again to check it.",
)


def page(findings: Sequence[Finding], gaps: Sequence[Gap], facts: Mapping[str, str]) -> str:
    counts = protection.count(findings)
    worst = "incomplete" if gaps else findings[0].standing
    unseen = [html.sentence(gap.text) for gap in gaps]
    parts = [
        f'<p class="verdict {worst}">{escape(_verdict(counts, gaps))}</p>',
        *([html.section("What this audit could not see", unseen)] if gaps else []),
        html.facts(facts),
        f"<p>{TERMS}</p>",
        html.table(
            ["Jobs", "Standing"],
            ([f"{n:,}", STANDINGS[standing]] for standing, n in counts.items()),
        ),
        *(
            _section(standing, [each for each in findings if each.standing == standing])
            for standing, n in counts.items()
            if n
        ),
        html.section("What this shows", PROVES),
        html.section("What this does not prove", DOES_NOT_PROVE),
    ]
    return html.document(TITLE, STYLE, parts)


def _verdict(counts: Mapping[str, int], gaps: Sequence[Gap]) -> str:
    total, exposed = sum(counts.values()), sum(counts[standing] for standing in EXPOSED)
    if total == 0:
        return "No job was found, so this page shows nothing about protection."
    if exposed:
        lack = "left work unprotected" if counts["partial"] else "had no protection"
        more = " There may be more: this audit is incomplete." * bool(gaps)
        return f"Not all protected: {exposed:,} of {shown.jobs(total)} {lack}.{more}"
    if gaps:
        return "Incomplete: this audit could not see everything, so it shows no overall result."
    ran = total - counts["refused"]
    subject = "Every job that was not refused" if counts["refused"] else "Every job"
    if ran == 0:
        return f"Nothing ran: {shown.jobs(total)} in all, each refused before it started."
    if counts["unverified"]:
        return (
            f"{subject} was sent to a TEE, but for {counts['unverified']:,} of "
            f"{shown.jobs(ran)} no receipt from the hardware confirms it."
        )
    return f"{subject} ran in a TEE and has a verified receipt: {shown.jobs(ran)} in all."


def _section(standing: str, findings: Sequence[Finding]) -> str:
    title = f"{shown.jobs(len(findings))} {STANDINGS[standing]}"
    cells = [[*map(escape, shown.cells(finding))] for finding in findings]
    listing = html.table(shown.HEADS, cells)
    if len(cells) > MAX_OPEN:
        alike = Counter((row[0].partition("_")[0], *row[1:]) for row in cells).most_common(MAX_OPEN)
        groups = html.table(["Tasks", *shown.HEADS], ([f"{n:,}", *row] for row, n in alike))
        listing = (
            f"<p>The largest groups:</p>{groups}\n"
            f"<details><summary>List all {len(cells):,}</summary>{listing}</details>"
        )
    return f"<h2>{title}</h2>\n<p>{MEANINGS[standing]}</p>\n{listing}"
