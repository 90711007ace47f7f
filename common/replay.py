"""Replay buffers that store each observation once, sample on their device and save only what is new."""

import math
import os
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from zipfile import BadZipFile

import numpy as np
import psutil
import torch
from torch import Tensor

CHUNK_BYTES = 64 * 2**20  # bounds the extra memory that saving and loading take
HOST_HINT = " (--replay-device cpu uses main memory instead)"

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # the shape and type of a row's entry in each column
Cell = Tensor | np.ndarray | float
Names = tuple[str, ...]
Tensors = TypeVar("Tensors", bound=NamedTuple)


class Batch(NamedTuple):
    obs: Tensor  # [B, stack, *obs_shape], oldest frame first
    action: Tensor  # [B, A]
    reward: Tensor  # [B], the discounted sum over up to n steps
    discount: Tensor  # [B], the weight of next_obs's value: gamma ** steps, or 0 after a terminal
    next_obs: Tensor  # [B, stack, *obs_shape]


class Sequences(NamedTuple):
    """Windows of consecutive rows, time first. A window may run on into the next episode."""

    obs: Tensor  # [T, B, stack, *obs_shape]
    action: Tensor  # [T, B, A], the one that led to obs; zero at the start of an episode
    reward: Tensor  # [T, B], received with obs
    is_first: Tensor  # [T, B]
    is_terminal: Tensor  # [T, B]
    context: Tensor  # [B, C], what was remembered for the row before each window
    rows: Tensor  # [T, B]


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min(psutil.virtual_memory().available, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))


def cgroup_limits(membership: Path, root: Path) -> list[int]:
    """Containers and Slurm jobs are killed at their cgroup's limit, or a parent's, which psutil does not see."""
    limits = [sys.maxsize]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            top, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")  # v1, v2
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(int((top / folder.relative_to("/") / name).read_text()))
    return limits


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`, but a copy from the host to a GPU joins the GPU's queue, instead of waiting for it."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def put(column: Tensor, slot: int, value: Cell) -> None:
    if column.is_cpu and not isinstance(value, Tensor):
        column.numpy()[slot] = value  # a fraction of the cost of torch's indexing
    elif isinstance(value, Tensor | np.ndarray):
        column[slot] = send(torch.as_tensor(value).to(column.dtype), column.device)
    else:
        column[slot].fill_(value)  # assigning one number would copy it from the host, and wait


class Ring:
    """One row per observation, each with the action and reward that led to it.

    Rows are numbered from the start of the run, and row `i` lies in slot `i % capacity`.
    Frame stacks are put together when sampling, and never cross a reset. Batches are on `device`, and so are the rows,
    unless `replay_device` is "cpu". It is None for a script that has no such flag.
    """

    # Where in the run directory the rows are saved: by default under the attribute's own name, and if None, nowhere.
    folder: str | None = ""
    # A checkpoint takes every other attribute, such as a subclass's. These are fixed, or come back through `load`.
    NOT_SAVED: Names = ("capacity", "stack", "nbytes", "columns", "back", "num_rows", "age", "chunks", "older_chunks")
    NOT_SAVED += ("folder",)

    def __init__(
        self,
        capacity: int,
        obs_shape: tuple[int, ...],
        obs_dtype: torch.dtype,
        action_dim: int,
        stack: int,
        device: torch.device | str,
        extra_row_bytes: int,
        other_columns: Layout | None = None,
        replay_device: str | None = None,
    ) -> None:
        self.capacity, self.stack, self.batch_device = capacity, stack, torch.device(device)
        self.device = device = torch.device("cpu" if replay_device == "cpu" else device)
        layout: Layout = {
            "obs": (obs_shape, obs_dtype),
            "action": ((action_dim,), torch.float32),
            "reward": ((), torch.float32),
            "terminated": ((), torch.bool),
            "age": ((), torch.int32),  # steps since the reset
            **(other_columns or {}),
        }
        row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
        self.nbytes = capacity * (row_bytes + extra_row_bytes)
        if self.nbytes > (free := free_bytes(self.device)):
            shortage = f"the replay needs {self.nbytes / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB free"
            raise ValueError(shortage + (HOST_HINT if replay_device and device.type == "cuda" else ""))
        self.columns = {
            name: torch.empty(capacity, *shape, dtype=dtype, device=device) for name, (shape, dtype) in layout.items()
        }
        self.back = torch.arange(stack - 1, -1, -1, device=device)  # how far each frame of a stack lies behind
        self.num_rows = self.age = 0
        self.chunks: list[tuple[int, int]] = []  # the row ranges of the latest save
        self.older_chunks: list[tuple[int, int]] = []  # and of the one before

    @property
    def oldest(self) -> int:
        return max(0, self.num_rows - self.capacity)

    @property
    def first_usable(self) -> int:
        """Once the ring wraps, its oldest rows only serve as the frame stacks of later ones."""
        return self.oldest + self.stack if self.oldest else 0

    @property
    def newest(self) -> Tensor:
        """The latest observation, on the CPU."""
        return self.columns["obs"][(self.num_rows - 1) % self.capacity].cpu()

    def start_episode(self, obs: Tensor) -> None:
        self.age = 0
        self._write(obs=obs, action=0.0, reward=0.0, terminated=False)

    def add(self, action: Tensor, reward: float, next_obs: Tensor, terminated: bool) -> None:
        """Store one step. After a time limit, pass `terminated=False` and start a new episode."""
        self.age += 1
        self._write(obs=next_obs, action=action, reward=reward, terminated=terminated)

    def _write(self, **row: Cell) -> None:
        for name, value in {**row, "age": self.age}.items():
            put(self.columns[name], self.num_rows % self.capacity, value)
        self.num_rows += 1

    def _read(self, name: str, rows: Tensor) -> Tensor:
        # index_select copies whole rows; indexing with [] goes byte by byte.
        column, slots = self.columns[name], rows % self.capacity
        if column.ndim == 1:
            return column[slots]
        return column.index_select(0, slots.flatten()).view(*rows.shape, *column.shape[1:])

    def _stacked(self, rows: Tensor) -> Tensor:
        rows = rows[..., None]
        return self._read("obs", rows if self.stack == 1 else rows - self.back.minimum(self._read("age", rows)))

    def deliver(self, batch: Tensors) -> Tensors:
        """Moves a batch to the networks' device."""
        return batch if self.device == self.batch_device else batch._make(send(x, self.batch_device) for x in batch)

    def save(self, folder: Path) -> list[tuple[int, int]]:
        """Write the rows added since the last save. Returns the chunks that `load` needs, for the checkpoint."""
        folder.mkdir(parents=True, exist_ok=True)
        chunks = [(start, stop) for start, stop in self.chunks if stop > self.oldest]
        rows_per_chunk = max(1, CHUNK_BYTES * self.capacity // self.nbytes)
        for start in range(chunks[-1][1] if chunks else self.oldest, self.num_rows, rows_per_chunk):
            stop = min(start + rows_per_chunk, self.num_rows)
            rows = torch.arange(start, stop, device=self.device)
            # No checkpoint names this file until it is whole, so it needs no temporary name.
            with chunk_path(folder, start, stop).open("wb") as file:
                np.savez(file, allow_pickle=False, **{name: self._read(name, rows).cpu() for name in self.columns})
                file.flush()
                os.fsync(file.fileno())
            chunks.append((start, stop))
        self.older_chunks, self.chunks = self.chunks, chunks
        return chunks

    def prune(self, folder: Path) -> None:
        """Delete the chunks that neither of the last two saves needs. Call it once the checkpoint is in place."""
        needed = {chunk_path(folder, *chunk) for chunk in self.chunks + self.older_chunks}
        for path in set(folder.glob("rows-*.npz")) - needed:
            path.unlink()

    def load(self, folder: Path, chunks: list[tuple[int, int]]) -> None:
        self.chunks = list(chunks)
        self.num_rows = chunks[-1][1] if chunks else 0
        for start, stop in chunks:  # in order, so that newer rows overwrite those that had left the ring
            slots = torch.arange(start, stop, device=self.device) % self.capacity
            path = chunk_path(folder, start, stop)
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                    for name, column in self.columns.items():
                        column[slots] = torch.from_numpy(arrays[name]).to(column)
            except (BadZipFile, EOFError, KeyError, ValueError) as error:
                raise ValueError(f"{path} is damaged ({error})") from error
        self.age = int(self.columns["age"][(self.num_rows - 1) % self.capacity]) if chunks else 0


class Replay(Ring):
    """Samples transitions, with n-step returns that never cross a reset."""

    NOT_SAVED: Names = ("n_step", "ahead", "discounts", "ends", "num_ends", "resets")

    def __init__(
        self,
        capacity: int,
        obs_shape: tuple[int, ...],
        obs_dtype: torch.dtype,
        action_dim: int,
        *,
        stack: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        device: torch.device | str = "cpu",
        other_columns: Layout | None = None,
        replay_device: str | None = None,
    ) -> None:
        if capacity < stack + 2:
            raise ValueError(f"a replay of {capacity} is too small for this frame stack: use at least {stack + 2}")
        super().__init__(capacity, obs_shape, obs_dtype, action_dim, stack, device, 8, other_columns, replay_device)
        self.n_step, self.ahead = n_step, torch.arange(n_step, device=self.device)
        self.discounts = gamma ** torch.arange(n_step + 1, device=self.device)
        # A second ring lists the rows that end a transition, so that sampling needs no rejection loop.
        self.ends, self.num_ends = torch.zeros(capacity, dtype=torch.int64, device=self.device), 0
        self.resets: deque[int] = deque()  # the rows from `first_usable` on that start an episode

    def __len__(self) -> int:
        """The number of transitions that can be sampled."""
        return self.num_rows - self.first_usable - len(self.resets)

    def _write(self, **row: Cell) -> None:
        if self.age == 0:
            self.resets.append(self.num_rows)
        else:
            put(self.ends, self.num_ends % self.capacity, self.num_rows)
            self.num_ends += 1
        super()._write(**row)
        while self.resets and self.resets[0] < self.first_usable:
            self.resets.popleft()

    def sample(self, batch_size: int) -> Batch:
        """Draw transitions uniformly, with torch's global generator."""
        picks = torch.randint(self.num_ends - len(self), self.num_ends, (batch_size,), device=self.device)
        first = self.ends[picks % self.capacity]  # [B]
        rows = (first[:, None] + self.ahead).clamp(max=self.num_rows - 1)  # [B, n]
        age = self._read("age", rows)
        follows = age == age[:, :1] + self.ahead  # false past a reset, and past the newest row
        steps, before = follows.sum(1), first - 1
        last = before + steps
        batch = Batch(
            obs=self._stacked(before),
            action=self._read("action", first),
            reward=(self._read("reward", rows).where(follows, 0.0) * self.discounts[:-1]).sum(1),
            discount=self.discounts[steps] * ~self._read("terminated", last),
            next_obs=self._stacked(last),
        )
        return self.deliver(batch)

    def load(self, folder: Path, chunks: list[tuple[int, int]]) -> None:
        super().load(folder, chunks)
        rows = torch.arange(self.first_usable, self.num_rows, device=self.device)
        age = self._read("age", rows)
        self.resets = deque(rows[age == 0].tolist())
        self.num_ends = len(self)
        self.ends[: self.num_ends] = rows[age > 0]


class SequenceReplay(Ring):
    """Samples windows of rows: first those that are new and do not overlap, then uniformly.

    Each row can also remember a vector, such as a recurrent state. Those change all the time, so they are not in the
    chunks: a checkpoint holds `state_dict()`.
    """

    NOT_SAVED = ("length", "first_unseen", "contexts")

    def __init__(
        self,
        capacity: int,
        obs_shape: tuple[int, ...],
        obs_dtype: torch.dtype,
        action_dim: int,
        *,
        length: int,
        stack: int = 1,
        context_dim: int = 0,
        device: torch.device | str = "cpu",
        replay_device: str | None = None,
    ) -> None:
        if capacity < length + stack:
            raise ValueError(f"{capacity} rows are too few for windows of {length}: {length + stack} are needed")
        super().__init__(
            capacity, obs_shape, obs_dtype, action_dim, stack, device, 2 * context_dim, None, replay_device
        )
        self.length, self.first_unseen = length, 0
        self.contexts = torch.zeros(capacity, context_dim, dtype=torch.float16, device=self.device)

    def extend(self, obs: Tensor, action: Tensor, reward: Tensor, is_first: Tensor, is_terminal: Tensor) -> None:
        """Store old rows, at most `capacity` at once. Unless the first starts an episode, they go on from the last."""
        index = torch.arange(len(obs))
        age = index - index.where(is_first, -1 - self.age).cummax(0).values
        slots = (self.num_rows + index).to(self.device) % self.capacity
        for name, values in dict(obs=obs, action=action, reward=reward, terminated=is_terminal, age=age).items():
            self.columns[name].index_copy_(0, slots, values.to(self.columns[name]))
        self.num_rows, self.age = self.num_rows + len(obs), int(age[-1])
        self.first_unseen = self.num_rows

    def windows(self, starts: Tensor) -> Sequences:
        """They stay where the rows are, until they are delivered."""
        rows = starts + torch.arange(self.length, device=self.device)[:, None]
        return Sequences(
            obs=self._stacked(rows),
            action=self._read("action", rows),
            reward=self._read("reward", rows),
            is_first=self._read("age", rows) == 0,
            is_terminal=self._read("terminated", rows),
            context=self.contexts[(starts - 1) % self.capacity].float(),
            rows=rows,
        )

    def sample(self, batch_size: int) -> Sequences:
        """Draws with torch's global generator."""
        starts = torch.randint(self.first_usable, self.num_rows - self.length + 1, (batch_size,), device=self.device)
        unseen = max(self.first_unseen, self.first_usable)
        count = min(batch_size, (self.num_rows - unseen) // self.length)
        starts[:count] = unseen + self.length * torch.arange(count, device=self.device)
        self.first_unseen = unseen + self.length * count
        return self.deliver(self.windows(starts))

    def remember(self, rows: Tensor, contexts: Tensor) -> None:
        """Rows are [T, B] and contexts [T, B, C]."""
        rows, contexts = send(rows, self.device), contexts.half().to(self.device)
        # Window by window: where they overlap, a single write would leave the outcome to the threads.
        for slots, values in zip((rows % self.capacity).unbind(1), contexts.unbind(1), strict=True):
            self.contexts.index_copy_(0, slots, values)

    def state_dict(self) -> dict[str, Any]:
        # Cloned, or torch.save would write the empty rows too.
        return dict(first_unseen=self.first_unseen, contexts=self.contexts[: self.num_rows].to("cpu", copy=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_unseen = state["first_unseen"]
        self.contexts.zero_()[: len(state["contexts"])] = state["contexts"]


def chunk_path(folder: Path, start: int, stop: int) -> Path:
    return folder / f"rows-{start:09d}-{stop:09d}.npz"
