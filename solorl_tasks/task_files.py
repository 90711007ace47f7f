"""A file of transitions for each task: what pearl.py exports, and trains on offline. docs/pearl.md has the layout."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from common import UserError
from solorl_tasks.files import find_archives
from solorl_tasks.transitions import Transitions


def write_tasks(folder: Path, tasks: np.ndarray, transitions: Iterable[Transitions], args: Any) -> None:
    origin: Any = dict(env_id=args.env_id, old_physics=args.old_physics)
    folder.mkdir(exist_ok=True)
    for number, (task, columns) in enumerate(zip(tasks, transitions, strict=True)):
        with (unfinished := folder / f"task-{number:03d}.partial").open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, task=task, **origin, **columns._asdict())
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(unfinished.with_suffix(".npz"))
    print(f"buffers exported: train on them with --data-dir {folder}")


@contextmanager
def opened(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            yield archive
    except (BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}): replace or remove it") from error


def checksum(path: Path) -> int:
    with opened(path) as archive:
        return zlib.crc32(str([member.CRC for member in archive.infolist()]).encode())


def read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    """Those of these arrays that the file has."""
    arrays = {}
    with opened(path) as archive:
        for name in names:
            if f"{name}.npy" in archive.namelist():
                with archive.open(f"{name}.npy") as member:
                    arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
    return arrays


def longest_file(folder: Path) -> int:
    """Its number of rows. A folder that is missing is reported when the run opens it."""
    paths = find_archives(folder) if folder.is_dir() else []
    return max((np.size(read_arrays(path, "reward").get("reward", ())) for path in paths), default=0)


def is_shuffled(columns: dict[str, np.ndarray]) -> bool:
    """Whether few rows start where the row before ended. Even in episodes of two steps, half of them do."""
    goes_on = columns["terminated"][:-1, 0] == 0
    follows = np.isclose(columns["next_obs"][:-1], columns["obs"][1:], atol=1e-6).all(1)
    return bool(follows[goes_on].sum() < goes_on.sum() // 4)


class TaskFiles:
    """The files in a folder, or with no folder, none. A checkpoint holds their checksums, and refuses other data.

    These of a script's settings are read: data_dir, env_id, old_physics, horizon, consecutive_context and run_dir.
    """

    def __init__(self, args: Any, has_old_physics: bool) -> None:
        self.env_id = args.env_id
        self.old_physics = args.old_physics if has_old_physics else None
        is_new_run = not (args.run_dir and Path(args.run_dir, "checkpoint.pt").exists())  # a stored one keeps its data
        self.needs_order = is_new_run and args.consecutive_context and args.horizon > 1
        self.paths = find_archives(Path(args.data_dir).expanduser()) if args.data_dir else []
        self.checksums = [checksum(path) for path in self.paths]

    def tasks(self, size: int) -> np.ndarray:
        """Each file's task, [files, size]."""
        tasks = []
        for path in self.paths:
            arrays = read_arrays(path, "task", "env_id", "old_physics")
            if (found := str(arrays.get("env_id", self.env_id))) != self.env_id:
                raise UserError(f"{path} is from {found}, not {self.env_id}: use --env-id {found}")
            is_old = bool(np.any(arrays.get("old_physics", True)))  # the first releases wrote only the env_id
            if "env_id" in arrays and self.old_physics not in (None, is_old):
                fix = "add --old-physics, or collect it again" if is_old else "drop --old-physics"
                raise UserError(f"{path} is from the {'old' if is_old else 'corrected'} physics of {found}: {fix}")
            task = arrays.get("task", np.zeros(0)).ravel()
            if task.dtype.kind not in "iuf" or len(task) != size or not np.isfinite(task).all():
                raise UserError(f"{path} needs an array named task, of {size} finite numbers: mend or remove it")
            tasks.append(task)
        return np.array(tasks, float)

    def rows(self, path: Path, widths: list[int]) -> np.ndarray:
        """A file's transitions, whose columns must have these widths: float32, [T, their sum]."""
        arrays = read_arrays(path, *Transitions._fields)
        if "reward" in arrays:
            arrays.setdefault("dense_reward", arrays["reward"])
        columns = {}
        for name, width in zip(Transitions._fields, widths, strict=True):
            if name not in arrays:
                raise UserError(f"{path} has no {name}: add it, or remove the file")
            if (array := arrays[name]).dtype.kind not in "biuf" or not (array.ndim and array.size):
                raise UserError(f"{path}: {name} must be an array of numbers with a row for each step")
            columns[name] = column = array.astype(np.float32).reshape(len(array), -1)
            if len(column) != len(columns["obs"]):
                raise UserError(f"{path} has {len(column)} rows of {name}, but {len(columns['obs'])} of obs: mend it")
            if column.shape[1] != width:
                raise UserError(f"{path} has {column.shape[1]} values of {name} a row, but {self.env_id} has {width}")
            if not np.isfinite(column).all():
                raise UserError(f"{path} has a value of {name} that is not finite: mend or remove it")
        if np.abs(columns["action"]).max() > 1.001:
            raise UserError(f"{path} has an action outside -1 to 1: clip them if its environment did, or else rescale")
        columns["terminated"] = (columns["terminated"] != 0).astype(np.float32)
        if self.needs_order and is_shuffled(columns):
            fix = "sort them, or give --no-consecutive-context"
            raise UserError(f"the rows of {path} are not in the order of play, which a context needs: {fix}")
        return np.hstack(list(columns.values()))

    def save(self, folder: Path) -> dict[str, Any]:
        return dict(checksums=self.checksums)

    def prune(self, folder: Path) -> None:
        """It writes no files."""

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        if saved["checksums"] != self.checksums:
            raise UserError("--data-dir, or the files in it, have changed: restore them, or use another --run-dir")
