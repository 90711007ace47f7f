"""Make a list of runs, here or on Slurm. Running it again skips the finished ones and resumes the others.

for seed in 1 2 3; do echo "point-$seed --seed $seed"; done | solorl-sweep pearl.py
"""

import importlib.util
import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import tyro

from solorl_tools.scripts import SCRIPTS
from solorl_tools.sweep_records import Record, environment_files, flags_of, has_results, receipt_of

SLURM_JOB = Path(__file__).with_name("slurm_job.sh")
LONGEST_ARRAY = 1001  # Slurm's default. Where it allows more, the commands could still overfill sbatch's arguments
# Windows has no SIGUSR1.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
OTHER_RUN = re.compile(r"(--[\w-]+=)?@([^/]*)(.*)", re.DOTALL)  # @NAME/path, also after --flag=


def ended_well(run_dir: Path, command: str) -> bool:
    """The interpreter is left out, since solorl-sweep may know it as python3 where a shell says python."""
    return receipt_of(run_dir).partition(" -u ")[2] == command.partition(" -u ")[2]


class Job(NamedTuple):
    run_dir: Path
    command: str
    sources: dict[Path, str]  # the commands of the runs that it waits for, by their directories
    evaluates: Path | None = None  # with --eval-only, a run's directory. Its own then holds only the receipt

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(run_dir.name for run_dir in self.sources)

    def save_record(self) -> None:
        if not self.evaluates:
            Record(self.run_dir, self.command, self.sources).save()

    @property
    def log(self) -> Path:
        return Path(f"{self.run_dir}.log")

    @property
    def receipt(self) -> Path:
        """Holds the command that ended well. Any other goes to the script, which extends the run or refuses."""
        return self.run_dir / "finished"

    @property
    def finished(self) -> bool:
        if not ended_well(self.run_dir, self.command):
            return False
        if not self.evaluates:
            return True
        # An evaluation is quick and changes nothing, so it is made again whenever what it reads has changed.
        inputs = [self.evaluates / "checkpoint.pt", *environment_files(flags_of(self.command))]
        is_current = all(path.is_file() and path.stat().st_mtime <= self.receipt.stat().st_mtime for path in inputs)
        return is_current and all(ended_well(*source) for source in self.sources.items())

    @property
    def state(self) -> str:
        if self.finished:
            return "finished"
        if not self.log.exists():
            return "not started"
        lines = [line for line in self.log.read_text(errors="replace").splitlines() if re.search(r"\w", line)]
        return f"not finished, see {self.log}" + "".join(f"\n    {line}" for line in lines[-1:])


def shell_words(line: str) -> list[str]:
    """As in a shell, # starts a comment and ~ is a home folder only where they begin a word, unquoted."""
    lexer, words = shlex.shlex(stream := io.StringIO(line), posix=True), []
    lexer.whitespace_split, lexer.commenters = True, ""
    while (first := line[stream.tell() :].lstrip(lexer.whitespace)[:1]) not in ("", "#"):
        word = next(lexer)
        words.append(os.path.expanduser(word) if first == "~" else word)  # noqa: PTH111, a Path would respell the word
    return words


def find_script(script: str) -> str:
    """A file at that path, or else the installed script of that name."""
    if Path(script).is_file():
        return script
    name = script.removesuffix(".py").replace("/", ".")
    if name in SCRIPTS and (spec := importlib.util.find_spec(name)) and spec.origin:
        return spec.origin
    installed = ", ".join(f"{name.replace('.', '/')}.py" for name in SCRIPTS)
    raise ValueError(f"there is no script {script} in {Path.cwd()}: give its path, or one of {installed}")


def parse_job(words: list[str], shared: tuple[str, ...], script: str, folder: Path, earlier: dict[str, Job]) -> Job:
    name, *flags = words
    if not re.fullmatch(r"\w[\w.+=-]*", name) or name.endswith(".log"):
        raise ValueError(f"{name!r} cannot name a folder: start the line with a name, as in 'small-1 --seed 1'")
    if name in earlier:
        raise ValueError(f"{name} is listed twice: give each run its own name")
    own_script = flags.pop(0) if flags and flags[0].endswith(".py") else None
    # An evaluation is what its own flags say, and takes the rest from its run.
    flags = [*shared, *flags] if evaluated_run([*flags, *shared]) else [*flags, *shared]
    sources = {}
    for place, word in enumerate(flags):
        if match := OTHER_RUN.fullmatch(word):
            prefix, other, path = match.groups("")
            if other not in earlier or earlier[other].evaluates:
                raise ValueError(f"@{other} names no earlier run: list that one first")
            sources[earlier[other].run_dir] = earlier[other].command
            flags[place] = f"{prefix}{earlier[other].run_dir}{path}"
    evaluates = evaluated_run(flags)
    if evaluates and (folder / name / "args.json").exists():
        raise ValueError(f"{folder / name} holds a run: give the evaluation another name")
    if evaluates in sources:
        script = shlex.split(sources[evaluates])[2]
    own_dir = [] if evaluates else ["--run-dir", str(folder / name)]
    command = shlex.join([sys.executable, "-u", find_script(own_script or script), *own_dir, *flags])
    return Job(folder / name, command, sources, evaluates)


def evaluated_run(flags: list[str]) -> Path | None:
    """The --run-dir of a line that has --eval-only."""
    words = [part for word in flags for part in (word.split("=", 1) if word.startswith("--") else [word])]
    folders = [value for word, value in pairwise([*words, ""]) if re.fullmatch("--run[-_]dir", word)]
    is_evaluation = bool({"--eval-only", "--eval_only"} & set(words))
    if folders and not is_evaluation:
        raise ValueError("the run's name sets its directory: drop --run-dir, and use --folder to move them all")
    if is_evaluation and not folders:
        raise ValueError("--eval-only needs the run to evaluate: add --run-dir @NAME")
    return Path(folders[-1]) if folders else None


def read_jobs(script: str, folder: Path, flags: tuple[str, ...]) -> dict[str, Job]:
    jobs: dict[str, Job] = {}
    for number, line in enumerate([] if sys.stdin.isatty() else sys.stdin.buffer.read().splitlines(), start=1):
        try:
            if words := shell_words(line.decode("utf-8-sig")):
                jobs[words[0]] = parse_job(words, flags, script, folder, jobs)
        except UnicodeError:
            sys.exit(f"error: line {number} of the runs is not UTF-8: save the list in that encoding")
        except ValueError as error:
            sys.exit(f"error: line {number} of the runs: {error}")
    return jobs or sys.exit("error: no runs on standard input: give a line for each, as in 'small-1 --seed 1'")


def select(jobs: dict[str, Job], patterns: tuple[str, ...]) -> dict[str, Job]:
    """The runs whose names match, and those that they need."""
    wanted: set[str] = set()
    for pattern in patterns:
        if not (matches := {name for name in jobs if fnmatchcase(name, pattern)}):
            sys.exit(f"error: --only {pattern} matches no run: choose from {', '.join(jobs)}")
        wanted |= matches
    for name in reversed(jobs):
        if name in wanted:
            wanted |= jobs[name].needs
    return {name: job for name, job in jobs.items() if name in wanted}


def records_of(jobs: dict[str, Job]) -> dict[str, Record]:
    return {name: Record(job.run_dir, job.command, job.sources) for name, job in jobs.items() if not job.evaluates}


def objections_to(jobs: dict[str, Job], records: dict[str, Record]) -> dict[str, str]:
    """For each directory that holds another run than its line asks for, the reason."""
    found: dict[str, str] = {}
    for name, record in records.items():
        if objection := record.objection():
            found[name] = objection
        elif (sources := jobs[name].needs & found.keys()) and has_results(record.run_dir):
            found[name] = f"started from {min(sources)}, which is listed above"
    return {name: f"{name}: {jobs[name].run_dir} {objection}" for name, objection in found.items()}


def require_own_runs(jobs: dict[str, Job], records: dict[str, Record]) -> None:
    if objections := objections_to(jobs, records):
        fix = "undo the change, delete those directories, or give new names or another --folder"
        sys.exit("\n".join([*objections.values(), f"error: {len(objections)} runs do not match their lines: {fix}"]))


def run_here(waiting: dict[str, Job], workers: int) -> int:
    """Empties `waiting`, but for runs that could not start. Returns the signal that stopped the sweep, or 0."""
    running: dict[str, tuple[Job, subprocess.Popen[bytes]]] = {}
    unfinished, stop_signal = set(waiting), 0

    def stop(number: int, _: object) -> None:
        nonlocal stop_signal
        stop_signal = number

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        while not stop_signal:
            ready = [name for name, job in waiting.items() if not job.needs & unfinished]
            for name in ready[: workers - len(running)]:
                job = waiting.pop(name)
                job.save_record()  # again, since the code may have been edited while it waited
                with job.log.open("ab") as log:
                    process = subprocess.Popen(shlex.split(job.command), stdout=log, stderr=log)
                running[name] = job, process
                print(f"{name}: started, output in {job.log}", flush=True)
            if not running:
                break
            time.sleep(0.05)
            for name, (job, process) in list(running.items()):
                if (status := process.poll()) is not None:
                    del running[name]
                    if status == 0:
                        job.run_dir.mkdir(exist_ok=True)
                        job.receipt.write_text(job.command + "\n")
                        job.save_record()
                        unfinished.remove(name)
                    print(f"{name}: {f'ended with status {status}' if status else 'finished'}", flush=True)
    finally:  # every run saves before the sweep ends
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.wait()
    return stop_signal


def ask_slurm(*command: str) -> str:
    if not shutil.which(command[0]):
        sys.exit(f"error: there is no {command[0]} here: run this on a Slurm cluster, or drop --slurm")
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"error: {command[0]} failed: {result.stderr.strip()}")
    return result.stdout.strip()


def longest_array() -> int:
    config = ask_slurm("scontrol", "show", "config") if shutil.which("scontrol") else ""
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*([1-9]\d*)", config)
    return min([LONGEST_ARRAY, *map(int, limits)])


def submit(waiting: dict[str, Job], folder: Path, workers: int | None, options: list[str]) -> None:
    """Job arrays for each set of runs that wait for the same ones, so that a failure holds up only its dependants."""
    job_name = f"--job-name={folder.resolve()}"
    if queued := ask_slurm("squeue", "--me", "--noheader", "--format=%F", f"--name={folder.resolve()}"):
        ids = " ".join(sorted(set(queued.split())))
        sys.exit(f"error: {folder} still has jobs in the queue: wait for them, or stop them with scancel {ids}")
    stages: dict[frozenset[str], list[str]] = defaultdict(list)
    for name, job in waiting.items():
        stages[job.needs.intersection(waiting)].append(name)
    size = longest_array()
    arrays = [(needs, names[at : at + size]) for needs, names in stages.items() for at in range(0, len(names), size)]
    task_ids: dict[str, str] = {}
    for needs, names in arrays:
        words = [f"--array=0-{len(names) - 1}{f'%{workers}' if workers else ''}", f"--output={folder}/slurm-%A_%a.out"]
        if needs:
            words += [f"--dependency=afterok:{':'.join(map(task_ids.__getitem__, sorted(needs)))}"]
            words += ["--kill-on-invalid-dep=yes"]
        pairs = [word for name in names for word in (str(waiting[name].run_dir), waiting[name].command)]
        array_id = ask_slurm("sbatch", "--parsable", *words, *options, job_name, str(SLURM_JOB), *pairs).split(";")[0]
        for index, name in enumerate(names):
            task_ids[name] = f"{array_id}_{index}"
            print(f"{name}: submitted as job {task_ids[name]}")
    print("when the jobs have ended, run this again: it submits what is left, or finishes the sweep")


def with_folder_argument(command: str) -> str:
    """Turns each {} into the shell's first argument, quoted to suit its place: a folder's name is never run as code."""
    opened, parts = [""], []  # the quotes and brackets that are open, innermost last
    for token in re.findall(r"\\[^{]|\$\(|\{\}|.", command, re.DOTALL):
        inside = opened[-1]
        if token == "{}":
            token = {"'": """'"$1"'""", '"': "${1}"}.get(inside, '"$1"')
        elif inside == "'":
            if token.endswith("'"):  # a backslash escapes nothing here
                opened.pop()
        elif (inside, token) in (('"', '"'), ("`", "`"), ("$(", ")"), ("(", ")")):
            opened.pop()
        elif token in ('"', "`", "$(") or (token in ("'", "(") and inside != '"'):
            opened.append(token)
        parts.append(token)
    return "".join(parts)


def state_line(name: str, job: Job, unfinished: list[str]) -> str:
    missing = ", ".join(sorted(job.needs.intersection(unfinished)))
    return f"{name}: {f'needs {missing}' if missing and not job.finished else job.state}"


def conclude(unfinished: int, total: int, folder: Path, stop_signal: int = 0) -> None:
    if unfinished:
        print(f"{unfinished} of {total} runs have not finished: running the sweep again resumes them")
        sys.exit(128 + stop_signal if stop_signal else 1)
    print(f"all {total} runs have finished, in {folder}", flush=True)


def list_states(jobs: dict[str, Job], objections: dict[str, str], folder: Path) -> None:
    unfinished = [name for name, job in jobs.items() if name in objections or not job.finished]
    for name, job in jobs.items():
        print(objections.get(name) or state_line(name, job, unfinished))
    if objections:
        sys.exit(f"error: {len(objections)} of {len(jobs)} runs do not match their lines, so the sweep would not start")
    conclude(len(unfinished), len(jobs), folder)


def sweep(
    script: str,
    flags: tuple[str, ...] = (),
    /,
    folder: Path | None = None,
    workers: int | None = None,
    only: tuple[str, ...] = ("*",),
    status: bool = False,
    accept_edits: bool = False,
    slurm: bool = False,
    sbatch: str = "",
    then: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
) -> None:
    """Make the runs on standard input. A line is NAME [SCRIPT.py] FLAGS, where @NAME is an earlier run's directory.

    A line with --eval-only --run-dir @NAME evaluates that run.

    Args:
        script: the script for lines that name none, such as pearl.py: a file, or else an installed one
        flags: after --, flags for every run, which beat a line's own
        folder: where the runs go; the default is runs/SCRIPT
        workers: runs at a time; the default is 2 here, and no limit on Slurm
        only: make only the runs with these names or patterns, and those that they need
        status: list the state of each run, and start none
        accept_edits: keep the runs that were made before their script was edited, since the edit changes no result
        slurm: submit the runs as Slurm job arrays
        sbatch: with --slurm, options for sbatch, as in --sbatch='--time=4:00:00 --gpus=1'
        then: a shell command for when every run has finished, where {} is the folder; may be repeated
    """
    if workers is not None and workers < 1:
        sys.exit(f"error: --workers must be at least 1, not {workers}")
    if sbatch and not slurm:
        sys.exit("error: --sbatch has no effect here: add --slurm, or drop it")
    folder = folder or Path("runs", Path(script).stem)
    jobs = select(read_jobs(script, folder, flags), only)
    records = records_of(jobs)
    for record in records.values() if accept_edits else ():
        record.accept_edits()
    if status:
        return list_states(jobs, objections_to(jobs, records), folder)
    require_own_runs(jobs, records)
    folder.mkdir(parents=True, exist_ok=True)
    for record in records.values():
        record.save()
    waiting, stop_signal = {name: job for name, job in jobs.items() if not job.finished}, 0
    if waiting:
        print(f"{len(jobs) - len(waiting)} of {len(jobs)} runs had finished", flush=True)
        if slurm:
            return submit(waiting, folder, workers, shell_words(sbatch))
        stop_signal = run_here(waiting, workers or 2)
        if not stop_signal:  # a script may have been edited meanwhile
            require_own_runs(jobs, records_of(jobs))
    unfinished = [name for name, job in jobs.items() if not job.finished]
    for name in unfinished:
        print(state_line(name, jobs[name], unfinished if name in waiting else []))
    conclude(len(unfinished), len(jobs), folder, stop_signal)
    for command in then:
        if subprocess.run(["sh", "-c", with_folder_argument(command), "sh", folder]).returncode:
            sys.exit(f"error: the runs are whole, but this failed after them: {command}")


def main() -> None:
    try:
        tyro.cli(sweep)
    except OSError as error:
        sys.exit(f"error: {error}. Fix that, then run the sweep again")


if __name__ == "__main__":
    main()
