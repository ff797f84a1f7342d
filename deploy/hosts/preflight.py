"""Asks all hosts at once what they have, installs pscluster where that is wanted, and words the problems."""

import dataclasses
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pscluster import __version__
from pscluster.common.errors import InputError
from pscluster.deploy.hosts import installer, routes, slurm, uv_setup, wheel
from pscluster.deploy.hosts.errands import Errand, run_errands
from pscluster.deploy.hosts.hostsfile import port_or_count, read_hosts
from pscluster.deploy.hosts.packages import Packages
from pscluster.deploy.hosts.probe import Facts, Findings, Question
from pscluster.deploy.hosts.routes import HostRoute, quote
from pscluster.deploy.placement.multi_host import HostEntry
from pscluster.worker.tools.terminal import Tell

DATA_SECONDS = 3600.0
"""The time that a host gets to download and read its data."""
LOOK_SECONDS = 60.0
INSTALL_SECONDS = 1800.0
OLDEST_PYTHON = (3, 11)
_SEARCHED = ("python3", "python", "python3.14", "python3.13", "python3.12", "python3.11")
_OWN_LINK = 'host-"$(uname -n)"'
_SHELL_RUNS = "pscluster-shell"
_FOUND = re.compile(r"pscluster-python (\d+) (\d+) (\S+) (.+)")
# Any Python can run this. The folder that ssh starts in is kept off the path, as -P does.
_CHECK = """import sys
sys.path[:] = filter(None, sys.path)
try: from pscluster import __version__ as version
except Exception: version = "-"
print("pscluster-python %d %d %s %s" % (sys.version_info[0], sys.version_info[1], version, sys.executable))
sys.exit(version != sys.argv[1])"""


@dataclass
class Survey:
    """One host, and what is known of it. `ask` fills it in, and the fleet adds the problems that it finds."""

    entry: HostEntry
    route: HostRoute
    question: Question
    facts: Facts | None = None
    findings: Findings | None = None
    base_python: str | None = None
    """A Python on the host from which a venv could be made."""
    problems: list[str] = field(default_factory=list)
    project: str = ""
    """For a script, a digest of its path. It names the link to the venv that has the script's packages."""
    packages: Packages | None = None
    """What `--install` should give this host besides pscluster."""
    logged_in: bool = False

    def add_problem(self, problem: str | None) -> None:
        if problem:
            self.problems.append(problem)

    def make_thorough(self) -> None:
        """Makes the next question one for which the host reads all of its data."""
        self.question = msgspec.structs.replace(self.question, thorough=True)

    def note_failed_install(self, why: str) -> None:
        self.facts, self.problems = None, [f"--install failed: {why}"]

    def read(self, errand: Errand) -> None:
        """Takes in what the probe has answered, or words why it has not."""
        self.facts = next((answer for answer in errand.answers if isinstance(answer, Facts)), None)
        self.findings = next((answer for answer in errand.answers if isinstance(answer, Findings)), None)
        pythons: dict[str, tuple[tuple[int, int], str]] = {}
        other: list[str] = []
        for line in errand.lines:
            if found := _FOUND.fullmatch(line):
                pythons[found[4]] = (int(found[1]), int(found[2])), found[3]
            elif line == _SHELL_RUNS:
                other.clear()  # What came before is the login's own output.
            else:
                other.append(line)
        self.logged_in = _SHELL_RUNS in errand.lines and errand.status is not None
        self.base_python = next((path for path, (v, _) in pythons.items() if v >= OLDEST_PYTHON), None)
        self.problems = list(self.facts.problems) if self.facts else []
        if (number := self.entry.doubtful) and self.facts:
            has = self.facts.devices
            if number > max(has.cores, len(has.gpus)):
                self.problems.append(f"it has only {has.cores} cores, so {port_or_count(number)}")
        if errand.status is None and self.facts:
            self.problems.append(f"it has not finished reading its data after {errand.seconds:g} s")
        elif errand.status is None:
            self.problems.append(f"no answer within {errand.seconds:g} s; {_try(self)}")
        elif _SHELL_RUNS not in errand.lines:
            self.problems.append(f"unreachable: {_last(other)}; {_try(self)}")
        elif errand.status and not (self.findings or (self.facts and not self.question.job)):
            self.problems.append(f"pscluster fails there: {_last(other)}; repair it, or add --install")
        elif self.facts is None:
            self.problems.append(_python_problem(self, pythons))


def find_hosts(file: Path | None, ssh: str | None) -> list[HostEntry]:
    """Returns the hosts of the file, or else of the Slurm allocation. A job on this machine has none."""
    slurm.refuse_copies()
    if file:
        return read_hosts(file)
    if ssh is not None:
        raise InputError("--ssh needs --hosts FILE; add it, or drop --ssh")
    return slurm.allocation()


def look_at(entries: Sequence[HostEntry], file: Path | None, ssh: str | None, tell: Tell) -> list[Survey]:
    """Asks the hosts about their Python and their devices, with no job in mind."""
    found = [routes.route_to(e, ssh, {}, LOOK_SECONDS) if file else slurm.route_to(e, {}) for e in entries]
    surveys = [
        Survey(entry, route, Question(via=route.via, name=entry.name, addr=entry.addr))
        for entry, route in zip(entries, found, strict=True)
    ]
    ask(surveys, LOOK_SECONDS, tell)
    return surveys


def _cached(word: str) -> str:
    """Returns, in a shell's words, a path on the host that belongs to this very code."""
    return f'"${{XDG_CACHE_HOME:-$HOME/.cache}}"/pscluster/{word}-{__version__}-{wheel.code_digest()}'


def _link(project: str = "") -> str:
    return _cached(f"{_OWN_LINK}-{project}" if project else _OWN_LINK)


def _search(survey: Survey) -> str:
    """Returns a script that runs the probe with the first Python that has this version of pscluster."""
    links = dict.fromkeys([_link(survey.project), _link()])
    venvs = [*links, *(f"{_cached('venv')}-{kind}" for kind in installer.KINDS)]
    given, installed = survey.entry.python, " ".join(f"{venv}/bin/python" for venv in venvs)
    if given:
        pythons = [f'"$HOME"/{quote(given[2:])}' if given.startswith("~/") else quote(given), installed]
    elif survey.route.via == "local":
        pythons = [quote(sys.executable)]
    else:
        beside = """"$(sed -n '1s/^#! *//p' "$(command -v ps-launch)" 2>/dev/null)\""""
        pythons = [installed, quote(sys.executable), beside, *_SEARCHED]
    return (
        f"echo {_SHELL_RUNS}; for _ps_python in {' '.join(pythons)}; do "
        '[ -x "$_ps_python/bin/python" ] && _ps_python=$_ps_python/bin/python; '
        f'"$_ps_python" -c {quote(_CHECK)} {__version__} </dev/null 2>/dev/null && '
        'exec "$_ps_python" -P -m pscluster.deploy.hosts.probe; done; exit 0'
    )


def ask(surveys: Sequence[Survey], seconds: float, tell: Tell, *, install: bool = False) -> None:
    """Fills in each survey. A host that has no `facts` afterwards has `problems`."""
    errands = [
        Errand(
            survey.entry.label,
            survey.route,
            _search(survey),
            survey.question,
            seconds,
            answer_type=Facts | Findings,
            more_seconds=DATA_SECONDS,
        )
        for survey in surveys
    ]
    run_errands(errands, "connecting, and looking at its Python, devices and data", tell)
    for survey, errand in zip(surveys, errands, strict=True):
        survey.read(errand)
    if install:
        ask(_install([s for s in surveys if s.logged_in and _needs_install(s)], tell), seconds, tell)


def is_ours(facts: Facts) -> bool:
    """Returns whether `--install` has made the venv in which the host answers."""
    return facts.venv.startswith(f"venv-{__version__}-")


def _needs_install(survey: Survey) -> bool:
    """Returns whether `--install` should act.

    A Python that the hosts file names is kept if it has this version.
    """
    facts = survey.facts
    if facts is None and survey.entry.python and not survey.base_python:
        return False  # The line names a Python that will not do, which may be a slip.
    if facts is None or survey.route.via == "local" or (survey.entry.python and not is_ours(facts)):
        return facts is None
    if survey.packages:  # A venv that was made from another list may well meet this one's needs.
        has_list = is_ours(facts) and facts.venv.count("-") > 3
        is_stale = survey.packages.digest not in facts.venv if has_list else bool(facts.lacking)
        return is_stale or facts.digest != wheel.code_digest()
    return facts.digest != wheel.code_digest() or bool(facts.devices.gpu_problem)


def _install(surveys: Sequence[Survey], tell: Tell) -> list[Survey]:
    """Returns those on which it worked."""
    if not surveys:
        return []
    data, source = wheel.build(), Path(installer.__file__).read_text()
    more = next((f" and the script's packages ({s.packages.source})" for s in surveys if s.packages), "")
    tell(f"installing pscluster {__version__}{more} on {', '.join(s.entry.label for s in surveys)}")
    surveys = _give_tools(surveys, tell)
    errands = []
    for survey in surveys:
        python, devices = quote(survey.base_python or ""), "gpus" if survey.question.gpus else "cpu"
        words, wanted = f"{_cached('venv')} {_link()} {wheel.NAME} {len(data)} {devices}", b""
        if packages := survey.packages:  # A script's packages include its GPU library.
            wanted = json.dumps(dataclasses.asdict(packages)).encode()
            paths = f"{_cached('venv')}-{packages.digest} {_link(survey.project)}"
            words = f"{paths} {wheel.NAME} {len(data)} cpu {uv_setup.UV} {len(wanted)}"
        script = f"exec {python} -P -c {quote(source)} {words}"
        errands.append(Errand(survey.entry.label, survey.route, script, data + wanted, INSTALL_SECONDS))
    run_errands(errands, "packages are being installed", tell)
    for survey, errand in zip(surveys, errands, strict=True):
        if errand.status != 0:
            why = f"no end after {INSTALL_SECONDS:g} s" if errand.status is None else _last(errand.lines, 8)
            survey.note_failed_install(why)
    return [survey for survey, errand in zip(surveys, errands, strict=True) if errand.status == 0]


def _give_tools(surveys: Sequence[Survey], tell: Tell) -> list[Survey]:
    """Gives uv to the hosts that need it, and a Python to those without. Returns the hosts that are ready."""
    problems = uv_setup.give_uv(
        {s.entry.label: s.route for s in surveys if s.packages or not s.base_python}, tell
    )
    bare = {s.entry.label: s.route for s in surveys if not s.base_python and s.entry.label not in problems}
    pythons, further = uv_setup.give_python(bare, tell)
    for survey in surveys:
        survey.base_python = pythons.get(survey.entry.label, survey.base_python)
        if problem := (problems | further).get(survey.entry.label):
            survey.note_failed_install(problem)
    return [survey for survey in surveys if survey.entry.label not in problems | further]


def _last(lines: Sequence[str], most: int = 3) -> str:
    return " / ".join([line.strip()[:300] for line in lines if line.strip()][-most:]) or "it printed nothing"


def _try(survey: Survey) -> str:
    """Returns what the user should try when a host cannot be reached."""
    if survey.route.via == "srun":
        return f"check that `srun {' '.join(slurm.step_on(survey.entry))} true` works"
    if number := survey.entry.doubtful:
        return f"if {number} is ssh's port and not a count of workers, write `port={number}`"
    return f"check that `ssh {survey.route.command[-2]} true` works without a prompt"


def _python_problem(survey: Survey, pythons: dict[str, tuple[tuple[int, int], str]]) -> str:
    cure = "add --install to ps-launch, or name the right Python with `python=PATH` in the hosts file"
    for path, (_, version) in pythons.items():
        if version != "-":
            return f"{path} has pscluster {version}, and this is {__version__}; {cure}"
    if survey.base_python:
        return f"{survey.base_python} has no pscluster; {cure}"
    found = ", ".join(f"{path} is {major}.{minor}" for path, ((major, minor), _) in pythons.items())
    absent = f"python={survey.entry.python} does not run" if survey.entry.python else "ssh's PATH has none"
    return f"no Python {OLDEST_PYTHON[0]}.{OLDEST_PYTHON[1]} or newer: {found or absent}; " + (
        "correct the line"
        if survey.entry.python
        else "add --install, or name one with `python=PATH` in the hosts file"
    )


def report(surveys: Sequence[Survey]) -> None:
    """Raises one InputError for every host's problems. Hosts with the same problem share a line."""
    shared: dict[str, list[HostEntry]] = {}
    for survey in surveys:
        for problem in survey.problems:
            shared.setdefault(problem, []).append(survey.entry)
    if shared:
        failed = sum(bool(survey.problems) for survey in surveys)
        lines = [
            f"  {', '.join(f'{entry.label} ({entry.place})' for entry in entries)}: {problem}"
            for problem, entries in shared.items()
        ]
        raise InputError("\n".join([f"{failed} of {len(surveys)} hosts cannot be used:", *lines]))
