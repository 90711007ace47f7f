"""Turn finished runs into results/<script>.csv and a plot of their learning curves.

python benchmarks/collect.py rad_sac runs/rad_sac
"""

import csv
import importlib
import importlib.util
import io
import json
import math
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Container
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import tyro

from common import UserError
from seed_plot import Line, draw
from solorl_tasks.bsuite import requested_ids
from solorl_tools.conditions import AS_TRAINED, read_conditions
from solorl_tools.run_files import code_version, find_runs, has_finished, read_records
from solorl_tools.scripts import CURVES, EXTRAS, MAY_CHANGE, NOT_A_VARIANT, SCORE, STEPS_ARE_UPDATES

LAST_VALUE_ONLY = (  # patterns for the start of a tag
    "probes/",
    "eval/imagined_return",
    "coverage/|eval/random_(final_distance|success_rate)",
    "eval/(episodic_return_sem|return_episode_01|return_task_|train_return_)",
    "(eval|expert|random)(_(new|seen)_[a-z]+)?/(normalized_distance|success_rate)",
    r"eval_pairs/.*-v\d+/(episodic_return$|return_share)",  # Minari's datasets
    r"eval_pairs/worm\d+/reach/normalized_distance",
)
EXPLORING = "charts/episodic_return"
PUBLISHED_WHILE_EXPLORING = {
    "dreamer",
    "c51_bsuite",
    "extras.c51_sweep",
}  # so their training return is kept too, over the last tenth


class Row(NamedTuple):
    env_id: str
    variant: str
    seed: int
    step: int
    seconds: float
    metric: str
    value: float


def variant(script: ModuleType, settings: dict[str, Any], ignored: set[str] = NOT_A_VARIANT) -> str:
    """The fewest flags that give these settings: those that follow from other flags are left out."""
    wanted = {name: value for name, value in settings.items() if name not in ignored | MAY_CHANGE}

    def missed_by(names: Container[str]) -> set[str]:
        flags = {name: value for name, value in wanted.items() if name in names}
        try:
            with redirect_stdout(io.StringIO()):
                made = vars(script.make_args(env_id=settings["env_id"], **flags))
        except UserError:
            return set(wanted)  # those flags are not valid without others
        return {name for name in wanted if made[name] != wanted[name]}

    # A trial may open the environment, so the many settings that have their defaults are left out in one.
    names = {"env_kwargs"}
    while missed := missed_by(names) - names:
        names |= missed
    for name in wanted:
        if name in names and not missed_by(names - {name}):
            names.remove(name)
    return typed({name: value for name, value in wanted.items() if name in names})


def typed(flags: dict[str, Any]) -> str:
    words: list[Any] = []
    for name, value in flags.items():
        words += [f"--{'no_' * (value is False)}{name}".replace("_", "-")]
        words += [] if type(value) is bool else value if isinstance(value, tuple) else [value]
    return shlex.join(f"{word:.12g}" if type(word) is float else str(word) for word in words)


def bsuite_rows(script: ModuleType, settings: dict[str, Any], records: list[dict[str, Any]]) -> list[Row]:
    """A row for each experiment that has ended, with the steps and seconds that it took."""
    # A step budget cuts ids short, and a score on some of an experiment's ids is not the experiment's.
    flags = variant(script, settings, NOT_A_VARIANT - {"total_timesteps"} | {"mnist_dir"})
    if "/" in settings["env_id"]:
        flags = f"--env-id {settings['env_id']} {flags}".strip()
    if len({env_id.split("/")[0] for env_id in requested_ids(settings["env_id"])}) == 1:
        # Such a run may have been extended, which outdates the scores at its earlier budgets.
        budget = settings["total_timesteps"]
        records = [last for last in records[-1:] if last["step"] >= budget or not last.get("bsuite/partial")]
    rows, before = [], dict(step=0, seconds=0)
    for record in (record for record in records if "bsuite/score" in record):
        step, seconds = record["step"] - before["step"], round(record["seconds"] - before["seconds"], 2)
        for tag in (tag for tag in record if tag.startswith("score/") and tag not in before):
            name = tag.removeprefix("score/")
            rows.append(Row(name, flags, settings["seed"], step, seconds, "score", round(record[tag], 3)))
        before = record
    return rows


def stored_settings(run_dir: Path) -> dict[str, Any]:
    """JSON has turned tuples into lists."""
    try:
        settings = json.loads((run_dir / "args.json").read_bytes())
    except ValueError:
        raise UserError(f"{run_dir / 'args.json'} is damaged: mend it or leave that run out") from None
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}


def read_run(script: ModuleType, run_dir: Path) -> list[Row]:
    """The run's evaluations and last diagnostics, or its bsuite scores. A run that has not finished gives none."""
    settings = script.settings_of(dict(args=stored_settings(run_dir)))
    try:
        records = read_records(run_dir)
    except ValueError as error:
        sys.exit(f"error: {error}: mend it or leave that run out")
    if scores := bsuite_rows(script, settings, records) if (run_dir / "bsuite").is_dir() else []:
        return scores
    evaluations = [record for record in records if SCORE in record]
    if not has_finished(settings, records):
        print(f"left out, not finished: {run_dir}")
        return []
    run = (settings["env_id"], variant(script, settings), settings["seed"])
    curves, diagnostic = CURVES.get(script.__name__, (SCORE,)), re.compile("|".join(LAST_VALUE_ONLY))
    last = {tag: record for record in records for tag in record if diagnostic.match(tag) and tag not in curves}
    values = [*((tag, record) for record in evaluations for tag in curves if tag in record), *last.items()]
    late = [
        record[EXPLORING] for record in records if EXPLORING in record and record["step"] > 0.9 * records[-1]["step"]
    ]
    if late and script.__name__ in PUBLISHED_WHILE_EXPLORING:
        values.append((EXPLORING, records[-1] | {EXPLORING: sum(late) / len(late)}))
    conditions = read_conditions(run_dir, settings, SCORE, records[-1]["step"], trained=math.nan, notes=[])
    del conditions[AS_TRAINED]  # which ends the curve
    values += [(tag := f"{SCORE} {name}", records[-1] | {tag: score}) for name, score in conditions.items()]
    return [Row(*run, record["step"], record["seconds"], tag, rounded(tag, record[tag])) for tag, record in values]


def rounded(tag: str, value: float) -> float:
    return round(value, 1 if tag.partition(" ")[0] in (SCORE, EXPLORING) and abs(value) > 1 else 3)


def read_extra(script: ModuleType, run_dir: Path) -> list[Row]:
    """The curves of a run of one of the extras, and all else that it logged, at its last value."""
    settings, records, name = json.loads((run_dir / "args.json").read_bytes()), read_records(run_dir), script.__name__
    if not has_finished(settings, records):
        print(f"left out, not finished: {run_dir}")
        return []
    defaults = {key: value for key, value in vars(script.Args()).items() if key not in NOT_A_VARIANT | MAY_CHANGE}
    flags = typed({key: settings[key] for key, value in defaults.items() if settings[key] != value})
    run, curves = (settings["env_id"], flags, settings["seed"]), CURVES.get(name.removeprefix("extras."), (SCORE,))
    last = {tag: record for record in records for tag in record if "/" in tag and tag not in curves}
    values = [*((tag, record) for record in records for tag in curves), *last.items()]
    return [Row(*run, record["step"], record["seconds"], tag, rounded(tag, record[tag])) for tag, record in values]


def read_csv(path: Path) -> list[Row]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = [line for line in csv.reader(file) if any(line)][1:]
        kinds = Row.__annotations__.values()
        return [Row(*(kind(cell) for kind, cell in zip(kinds, line, strict=True))) for line in lines]
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot add to {path} ({error}): mend it, or drop --add")


def plot(rows: list[Row], path: Path, steps: str) -> None:
    """A panel per task and metric, a colour per variant and a line per seed."""
    curves: dict[tuple[str, str, str, int], list[Row]] = defaultdict(list)
    for row in rows:
        curves[row.env_id, row.metric, row.variant or "defaults", row.seed].append(row)
    lines = [Line(*key[:3], [row.step for row in curve], [row.value for row in curve]) for key, curve in curves.items()]
    draw(lines, steps, path)


def main(script: str, folders: list[Path], /, out: Path = Path(__file__).parent / "results", add: bool = False) -> None:
    """Turn finished runs into <script>.csv and <script>.png.

    Args:
        script: the script that made the runs, such as rad_sac
        folders: run directories, or folders that hold them
        out: the folder for the two files, which are replaced
        add: keep the CSV file's other runs
    """
    name = Path(script).stem
    source = f"extras.{name}" if name in (*EXTRAS, "c51_sweep") else name
    read = read_extra if name in EXTRAS else read_run
    for needed, fix in {
        source: "name an installed script, such as rad_sac",
        "matplotlib": "pip install matplotlib",
    }.items():
        if not importlib.util.find_spec(needed):
            sys.exit(f"error: cannot import {needed}: {fix}")
    run_dirs = find_runs(folders)
    module = importlib.import_module(source)
    rows: list[Row] = []
    sources: dict[tuple[Any, ...], Path] = {}
    for run_dir in run_dirs:
        try:
            rows += (found := read(module, run_dir))
        except (UserError, ValueError) as error:
            sys.exit(f"error: {error}")
        for row in found:
            if (first := sources.setdefault(row[:3], run_dir)) != run_dir:
                sys.exit(f"error: {first} and {run_dir} have the same task, variant and seed: leave one out")
    if not rows:
        sys.exit("error: no finished run in those folders, so nothing was written")
    if len(versions := {code_version(run_dir) for run_dir in sources.values()} - {None}) > 1:
        print(f"note: {len(versions)} versions of the code made these runs: compare their script.py files")
    rows += [row for row in read_csv(out / f"{name}.csv") if row[:3] not in sources] if add else []
    rows.sort()
    out.mkdir(parents=True, exist_ok=True)
    with (out / f"{name}.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Row._fields, *rows])
    if curves := [row for row in rows if row.metric in CURVES.get(name, (SCORE,))]:
        plot(curves, out / f"{name}.png", "updates" if name in STEPS_ARE_UPDATES else "environment steps")
    print(f"{len(sources)} results in {out / name}.csv{' and .png' if curves else ''}")


if __name__ == "__main__":
    tyro.cli(main)
