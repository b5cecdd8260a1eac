"""Whether Slurm would load both plugins at its next start."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from teesched import slurm
from teesched._core import TeeschedError, slurm_conf
from teesched.doctor import Finding
from teesched.slurm.conf import conf_lines, is_controller

SPANK, JOB_SUBMIT = "spank_tee.so", "job_submit_tee.so"


def built_for(plugin: Path) -> tuple[int, ...]:
    """Return the Slurm release in a plugin's `plugin_version`, without loading it."""
    try:
        with plugin.open("rb") as file:
            elf = ELFFile(file)
            (table,) = elf.iter_sections("SHT_DYNSYM")
            (symbol,) = table.get_symbol_by_name("plugin_version")  # type: ignore[attr-defined]
            (offset,) = elf.address_offsets(symbol["st_value"])
            file.seek(offset)
            micro, minor, major = file.read(3)
    except (OSError, ELFError, ValueError, TypeError) as error:
        raise TeeschedError(f"{plugin} is not a Slurm plugin ({error}); reinstall it") from error
    return major, minor, micro


def _release(numbers: tuple[int, ...]) -> str:
    return "{}.{:02}.{}".format(*numbers)


def _search(conf: Mapping[str, str], name: str) -> Path | None:
    folders = conf["plugindir"].split(":") if "plugindir" in conf else [slurm.plugin_dir()]
    return next(filter(Path.exists, (Path(folder, name) for folder in folders)), None)


def _stack(conf: Mapping[str, str]) -> Path:
    return Path(conf.get("plugstackconfig", slurm_conf().with_name("plugstack.conf")))


def _stack_lines(conf: Mapping[str, str]) -> list[list[str]]:
    lines = conf_lines(_stack(conf)) if _stack(conf).exists() else ()
    return [words for words in map(str.split, lines) if words[1:]]


def _stack_line(conf: Mapping[str, str]) -> list[str]:
    return next((words for words in _stack_lines(conf) if words[1].endswith(SPANK)), [])


def installed(conf: Mapping[str, str]) -> list[Path]:
    """Return the plugin files that this host's Slurm would load."""
    spank = [_search(conf, name) for name in _stack_line(conf)[1:2]]
    return [path for path in (*spank, _search(conf, JOB_SUBMIT)) if path]


def _implying_alloc() -> set[str]:
    """Return the PrologFlags for which this release turns Alloc on."""
    since = {"forcerequeueonfail": (23, 2), "deferbatch": (26, 5)}
    newer = {flag for flag, release in since.items() if slurm.release() >= release}
    return {"alloc", "contain", "x11", "nohold"} | newer


def check(conf: Mapping[str, str]) -> Iterator[Finding]:
    """Check slurm.conf, plugstack.conf and the plugins' releases."""
    flags = set(conf.get("prologflags", "").lower().split(","))
    if "runinjob" in flags:
        skipped = "RunInJob skips the plugin's prolog, so tagged jobs are refused"
        yield Finding("fail", "slurm.conf", f"{skipped}; remove it from PrologFlags")
    elif not flags & _implying_alloc():
        yield Finding("fail", "slurm.conf", "tagged jobs are refused; add PrologFlags=Alloc")
    submit = conf.get("jobsubmitplugins", "").replace("job_submit/", "").split(",")
    if "tee" not in submit:
        yield Finding("fail", "slurm.conf", "nothing routes jobs; add tee to JobSubmitPlugins")
    elif submit[-1] != "tee":
        later = f"{submit[-1]} could undo a route; put tee last in JobSubmitPlugins"
        yield Finding("warn", "slurm.conf", later)

    line, plugins = _stack_line(conf), {path.name: path for path in installed(conf)}
    if not line:
        add = f"add `required /usr/lib/teesched/{SPANK}` (with your prefix) to {_stack(conf)}"
        yield Finding("fail", "plugstack", f"{SPANK} is not loaded; {add}")
    elif SPANK not in plugins:
        yield Finding("fail", "plugstack", f"{line[1]} does not exist; install teesched-node")
    elif line[0] != "required":
        skip = f"Slurm would skip {SPANK} if it failed to load; change `{line[0]}` to `required`"
        yield Finding("fail", "plugstack", skip)
    elif (last := _stack_lines(conf)[-1]) != line:
        skip = f"{last[1]} would be skipped, or act on the launcher instead of the job"
        yield Finding("fail", "plugstack", f"{skip}; put {SPANK} last in {_stack(conf)}")
    if JOB_SUBMIT not in plugins and is_controller(conf):
        remedy = "install teesched-controller, or add its directory to PluginDir"
        yield Finding("fail", "plugins", f"slurmctld would not find {JOB_SUBMIT}; {remedy}")
    for plugin in plugins.values():
        yield _check_release(plugin)


def _check_release(plugin: Path) -> Finding:
    built, running = built_for(plugin), slurm.release()
    # SPANK compares the major release; other plugins must match to the last digit.
    digits, daemon = (2, "slurmd") if plugin.name == SPANK else (3, "slurmctld")
    said = f"{plugin} is built for Slurm {_release(built)}"
    if built[:digits] == running[:digits]:
        return Finding("ok", "plugins", said)
    remedy = f"rebuild it before {daemon} restarts, or that will not come up"
    return Finding("fail", "plugins", f"{said}, but {_release(running)} is installed; {remedy}")
