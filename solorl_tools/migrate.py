"""Upgrades runs and files of weights from formats 1 and 2, in place.

All of a run's new files are written to a folder of their own first, and only then moved in. So after a kill, the same
command either starts again from the untouched run, or finishes the moves.
"""

import importlib
import io
import json
import os
import pkgutil
import shutil
import sys
import zipfile
from pathlib import Path

import torch
import tyro
from filelock import FileLock, Timeout
from torch.utils.tensorboard import SummaryWriter

from common import UserError
from solorl_tools import migrations
from solorl_tools.migrations.base import FORMAT, Files, Migration, State, old_settings, unpacked
from solorl_tools.run_files import find_runs

CHECKPOINTS = ("checkpoint.pt", "checkpoint.previous.pt")
WRITING = ".migration.partial"  # where the new files are made
WRITTEN = ".migration"  # its name once they are all there


def read_weights(path: Path) -> State | None:
    """None for a file that is damaged, or that no script wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile("wrong checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damage can show as nearly any exception
        print(f"{path} cannot be read, and is left as it is: {' '.join(str(error).split())[:200]}")
        return None
    return state if isinstance(state, dict) and {"format", "step", "agent"} <= state.keys() else None


def migration_for(run_dir: Path | None, state: State) -> Migration:
    for module in pkgutil.iter_modules(migrations.__path__):
        importlib.import_module(f"{migrations.__name__}.{module.name}")
    settings = old_settings(run_dir) if run_dir else {}
    for kind in Migration.__subclasses__():
        if kind.fits(settings, state["agent"]):
            return kind(run_dir)
    raise UserError("it is not from one of the scripts, or from a copy that kept their settings")


def serialised(state: State) -> bytes:
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_whole(path: Path, content: bytes) -> None:
    write(unfinished := path.with_name(f"{path.name}.partial"), content)
    unfinished.replace(path)


def old_name(path: Path) -> Path:
    return path.with_name(f"{path.name}.old")


def make_due_evaluation(migration: Migration, new: State, folder: Path) -> Files:
    """Makes the evaluation that the run was stopped before, and enters it into the checkpoint and the logs."""
    args, progress = migration.args, new["progress"]
    migration.module.set_up_torch(args)
    score = migration.module.evaluate_weights(args, new, folder / "unused.mp4")
    log = migration.run_dir / "metrics.jsonl"
    lines = log.read_bytes().split(b"\n")[:-1][: new["log_lines"]] if log.exists() else []
    lines.append(json.dumps(dict(step=new["step"], seconds=round(new["seconds"], 2)) | score).encode())
    new["log_lines"] = len(lines)
    yield Path("metrics.jsonl"), b"".join(line + b"\n" for line in lines)
    with SummaryWriter(folder, purge_step=new["step"] + 1) as writer:
        for tag, value in score.items():
            writer.add_scalar(tag, value, new["step"])
    progress["score"] = score
    if score["eval/episodic_return"] > progress["best_return"]:
        progress["best_return"] = score["eval/episodic_return"]
        yield Path("best.pt"), serialised({name: new[name] for name in ("format", "step", "args", "agent")})


def new_files(migration: Migration, folder: Path, without_data: bool) -> Files:
    """If a path comes twice, the later content holds."""
    run_dir = migration.run_dir
    yield Path("args.json"), json.dumps(migration.settings, indent=2).encode()
    yield from migration.other_files()
    paths = {path for pattern in migration.weight_files for path in run_dir.glob(pattern)}
    is_newest = True
    for path in [*sorted(path for path in paths if path.name not in CHECKPOINTS), *map(run_dir.joinpath, CHECKPOINTS)]:
        if path.exists() and (old := read_weights(path)) and old["format"] < FORMAT:
            new = migration.converted(old := unpacked(old))
            if path.name in CHECKPOINTS:
                if is_newest and not without_data and (lost := migration.missing(new, folder)):
                    fix = "bring it back, or add --without-data, after which the run can be evaluated but not resumed"
                    raise UserError(f"it lacks {lost}: {fix}")
                if is_newest and migration.evaluation_is_due(old):
                    yield from make_due_evaluation(migration, new, folder)
                is_newest = False
            yield path.relative_to(run_dir), serialised(new)


def move_in(run_dir: Path) -> None:
    """The checkpoints go last: until then a script refuses the run, and names this command."""
    staged = [path for path in (run_dir / WRITTEN).rglob("*") if path.is_file()]
    for path in sorted(staged, key=lambda path: (path.name in CHECKPOINTS, path.name == CHECKPOINTS[0])):
        target = run_dir / path.relative_to(run_dir / WRITTEN)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not old_name(target).exists():
            if path.suffix == ".npz":  # too large to copy, and nothing reads it meanwhile
                target.replace(old_name(target))
            else:
                replace_whole(old_name(target), target.read_bytes())
        path.replace(target)
    shutil.rmtree(run_dir / WRITTEN)


def migrate_run(run_dir: Path, was_named: bool, without_data: bool) -> str:
    with FileLock(run_dir / "lock", blocking=False):
        if (run_dir / WRITTEN).exists():
            move_in(run_dir)
            return "upgraded"
        others = [path for pattern in ("*.pt", "snapshots/*.pt", "weights/*.pt") for path in run_dir.glob(pattern)]
        paths = filter(Path.exists, [*map(run_dir.joinpath, CHECKPOINTS), *sorted(others)])
        newest = next(filter(None, map(read_weights, paths)), None)
        if newest is None or newest["format"] >= FORMAT:
            return "nothing to upgrade"
        migration, folder = migration_for(run_dir, newest), run_dir / WRITING
        if migration.is_edited and not was_named:
            return (
                "left alone, since an edited script made it, which could not open it afterwards: name it to upgrade it"
            )
        shutil.rmtree(folder, ignore_errors=True)
        try:
            for name, content in new_files(migration, folder, without_data):
                write(folder / name, content)
            folder.rename(run_dir / WRITTEN)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        move_in(run_dir)
    outcome = f"upgraded from format {newest['format']}, for {migration.script.replace('.', '/')}.py"
    if migration.is_edited:
        kept = "weights, and the optimisers, schedulers and numbers that are the agent's own attributes"
        outcome += f". Of what an edited script added, it has the {kept}"
    return outcome


def run_around(file: Path) -> Path | None:
    """The run directory that a file of weights lies in, or one folder below."""
    return next((folder for folder in file.resolve().parents[:2] if (folder / "args.json").exists()), None)


def migrate_file(path: Path) -> str:
    if (old := read_weights(path)) is None:
        raise UserError("it holds no script's weights")
    if old["format"] >= FORMAT:
        return "nothing to upgrade"
    content = serialised(migration_for(run_around(path), old).converted(unpacked(old)))
    replace_whole(old_name(path), path.read_bytes())
    replace_whole(path, content)
    return f"upgraded from format {old['format']}"


def sources(path: Path) -> list[Path]:
    """The runs and files that a path stands for. A file of weights in a run directory takes its run with it."""
    if path.is_dir():
        return [run_dir for run_dir in find_runs([path]) if run_dir.name not in (WRITING, WRITTEN)] or [path]
    return [run_dir, path] if path.exists() and (run_dir := run_around(path)) else [path]


def migrate_all(paths: tyro.conf.Positional[tuple[Path, ...]], without_data: bool = False) -> None:
    """Upgrade runs and files of weights from formats 1 and 2, in place. The old files get the ending .old.

    Args:
        paths: run directories, folders that hold some, or files of weights
        without_data: also upgrade unfinished runs whose replay or data is gone. They can then only be evaluated
    """
    failures = [] if paths else ["give run directories, or files of weights"]
    for path in paths:
        for source in sources(path):
            try:
                if source.is_file():
                    print(f"{source}: {migrate_file(source)}")
                elif (source / "args.json").exists():
                    print(f"{source}: {migrate_run(source, source == path or path.is_file(), without_data)}")
                else:
                    raise UserError("it is neither a file of weights nor a folder with an args.json in or below it")
            except Exception as error:  # which may come from the run's environment, and must not hold up other runs
                cause = error if isinstance(error, UserError) else repr(error)
                failures.append(
                    f"{source}: {'it is in use: stop its process' if isinstance(error, Timeout) else cause}"
                )
                if path.is_file():
                    break  # it must not be upgraded apart from its run
    if failures:
        sys.exit("\n".join(f"error: {failure}" for failure in failures))


def main(argv: list[str] | None = None) -> None:
    tyro.cli(migrate_all, args=argv)


if __name__ == "__main__":
    main()
