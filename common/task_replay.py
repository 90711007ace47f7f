"""Replay with a buffer for each task, in memory and on disk."""

import io
import math
import os
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from common.episodes import EpisodeFile
from common.replay import chunk_path

GROWTH = 1.25

Chunk = tuple[list[int], list[int]]  # for each task, the number of its first row in a file, and one past its last


class Transitions(NamedTuple):
    """The columns of a row, in order. Each is [..., its width]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    dense_reward: Tensor  # a shaped reward for training; the same as `reward` if the task has none
    terminated: Tensor

    @staticmethod
    def widths(obs_size: int, action_size: int) -> list[int]:
        return [obs_size, action_size, 1, obs_size, 1, 1]


class TaskBuffers:
    """A ring of float32 rows for each task, in one tensor that grows with the fullest ring.

    Each task's rows are numbered from the start of the run. Row `i` lies in slot `(i - cleared) % capacity`.
    """

    folder: str | None = ""  # these two are as in `common.replay.Ring`
    NOT_SAVED = ("folder", "capacity", "rows", "added", "cleared", "sizes", "chunks", "older_chunks")

    def __init__(self, num_tasks: int, width: int, capacity: int, device: torch.device | str = "cpu") -> None:
        self.capacity, self.device = capacity, torch.device(device)
        self.rows = torch.zeros(num_tasks, 0, width, device=device)
        self.added = torch.zeros(num_tasks, dtype=torch.int64)
        self.cleared = self.added.clone()  # what `added` was when each ring was last emptied
        self.sizes = self.added.to(device, copy=True)  # on the device, so that sampling reads nothing from the host
        self.chunks: list[Chunk] = []  # those of the latest save
        self.older_chunks: list[Chunk] = []  # and of the one before

    @property
    def oldest(self) -> Tensor:
        return self.cleared.maximum(self.added - self.capacity)

    def clear(self, tasks: Tensor) -> None:
        self.cleared[tasks] = self.added[tasks]
        self._fit()

    def add(self, tasks: Tensor, rows: Tensor) -> None:
        """Rows are [R, width], and tasks [R], on the CPU, in any order."""
        start = self.added
        self.added = start + tasks.bincount(minlength=len(start))
        self._fit()
        self._put(start, self.added, rows[tasks.argsort(stable=True)])

    def _fit(self) -> None:
        sizes, (count, length, width) = self.added - self.oldest, self.rows.shape
        self.sizes = sizes.to(self.device)
        if (needed := int(sizes.max())) > length:
            grown = self.rows.new_zeros(count, min(self.capacity, max(needed, math.ceil(GROWTH * length))), width)
            grown[:, :length] = self.rows
            self.rows = grown

    def _locate(self, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the rows in these ranges, task by task: the task, the slot, and whether the row is still held."""
        counts = stop - start
        tasks = torch.repeat_interleave(counts)
        numbers = torch.arange(len(tasks)) + (stop - counts.cumsum(0))[tasks]
        return tasks, (numbers - self.cleared[tasks]) % self.capacity, numbers >= self.oldest[tasks]

    def _put(self, start: Tensor, stop: Tensor, rows: Tensor) -> None:
        tasks, slots, held = self._locate(start, stop)
        self.rows[tasks[held], slots[held]] = rows[held].to(self.rows)

    def of_task(self, task: int) -> Tensor:
        """Its rows, oldest first."""
        numbers = torch.arange(int(self.oldest[task]), int(self.added[task]))
        return self.rows[task, (numbers - self.cleared[task]) % self.capacity]

    def choose(self, tasks: Tensor, draws: Tensor, avoid: Tensor | None = None) -> Tensor:
        """Turns random numbers in [0, 1), [N, B], into slots of those tasks, uniform over all but `avoid`, [N, C]."""
        sizes = self.sizes[tasks, None]
        if avoid is None:
            return (draws * sizes).long().minimum(sizes - 1)
        avoid = avoid.sort().values
        is_new = avoid.diff(prepend=avoid[:, :1] - 1) > 0
        free = sizes - is_new.sum(1, keepdim=True)
        picks = (draws * free).long().minimum(free - 1)
        # The k-th free slot is k, plus the number of avoided slots that have at most k free ones before them.
        free_before = (avoid - is_new.cumsum(1) + 1).where(is_new, self.capacity).sort().values
        return picks + torch.searchsorted(free_before, picks, right=True)

    def read(self, tasks: Tensor, slots: Tensor) -> Tensor:
        """[N] and [N, B] to [N, B, width]."""
        places = tasks[:, None] * self.rows.shape[1] + slots
        return self.rows.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, slots.shape)

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the rows added since the last save. Returns what `load` needs, for the checkpoint."""
        folder.mkdir(parents=True, exist_ok=True)
        oldest = self.oldest
        start = oldest.maximum(torch.tensor(self.chunks[-1][1])) if self.chunks else oldest
        chunks = [
            chunk for chunk in self.chunks if (torch.tensor(chunk[1]) > oldest.maximum(torch.tensor(chunk[0]))).any()
        ]
        if (start < self.added).any():
            chunks.append((start.tolist(), self.added.tolist()))
            tasks, slots, _ = self._locate(start, self.added)
            # No checkpoint names this file until it is whole, so it needs no temporary name.
            with path_of(folder, chunks[-1]).open("wb") as file:
                np.savez(file, allow_pickle=False, rows=self.rows[tasks, slots].cpu())
                file.flush()
                os.fsync(file.fileno())
        self.older_chunks, self.chunks = self.chunks, chunks
        return dict(chunks=chunks, added=self.added.tolist(), cleared=self.cleared.tolist())

    def prune(self, folder: Path) -> None:
        """Delete the chunks that neither of the last two saves needs. Call it once the checkpoint is in place."""
        needed = {path_of(folder, chunk) for chunk in self.chunks + self.older_chunks}
        for path in set(folder.glob("rows-*.npz")) - needed:
            path.unlink()

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        self.chunks, self.added, self.cleared = state["chunks"], *map(torch.tensor, (state["added"], state["cleared"]))
        self._fit()
        for chunk in self.chunks:
            path = path_of(folder, chunk)
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                    self._put(torch.tensor(chunk[0]), torch.tensor(chunk[1]), torch.from_numpy(arrays["rows"]))
            except (BadZipFile, EOFError, KeyError, ValueError) as error:
                raise ValueError(f"{path} is damaged ({error})") from error


def path_of(folder: Path, chunk: Chunk) -> Path:
    return chunk_path(folder, *map(sum, chunk))


def task_file(transitions: Transitions, task: np.ndarray, env_id: str) -> bytes:
    """The content of an .npz file for `read_task`."""
    columns = {name: column.cpu() for name, column in transitions._asdict().items()}
    np.savez_compressed(content := io.BytesIO(), allow_pickle=False, task=task, env_id=env_id, **columns)
    return content.getvalue()


def read_task(file: EpisodeFile, env_id: str, widths: list[int], task_size: int) -> tuple[np.ndarray, Tensor]:
    """A task's parameters and its rows, [R, width]. Bad data raises a ValueError that names the file and the cause."""
    if "env_id" in file.headers and (found := str(file.array("env_id"))) != env_id:
        raise ValueError(f"{file.path} is from {found}, not {env_id}: use --env-id {found}")
    columns = {}
    for name, width in zip(Transitions._fields, widths, strict=True):
        columns[name] = file.floats("reward" if name == "dense_reward" and name not in file.headers else name)
        if (found_width := columns[name].shape[1]) != width:
            raise ValueError(f"{file.path} has {found_width} values of {name} a row, but {env_id} has {width}")
    if columns["action"].abs().max() > 1.001:
        raise ValueError(f"{file.path} has an action outside -1 to 1: rescale them")
    columns["terminated"] = (columns["terminated"] != 0).float()
    task = file.array("task").ravel() if "task" in file.headers else np.zeros(0)
    if task.dtype.kind not in "iuf" or len(task) != task_size or not np.isfinite(task).all():
        raise ValueError(f"{file.path} needs an array named task, of {task_size} finite numbers: mend or remove it")
    return task.astype(float), torch.cat(list(columns.values()), 1)
