"""Replays of transitions and of sequences. They store each observation once, and sample on their device."""

from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common import UserError
from common.ring import SMALLER, Layout, Ring, put, require_memory, send

Obs = dict[str, Tensor]  # the parts of an observation, such as "image" and "vector"


class Batch(NamedTuple):
    obs: Obs  # [B, stack, ...] each, oldest frame first
    action: Tensor  # [B, A]
    reward: Tensor  # [B], the discounted sum over up to n steps
    discount: Tensor  # [B], the weight of next_obs's value: gamma ** steps, or 0 after a terminal
    next_obs: Obs


class Sequences(NamedTuple):
    """Windows of consecutive rows, time first. A window may run on into the next episode."""

    obs: Obs  # [T, B, stack, ...] each
    action: Tensor  # [T, B, A], the one that led to obs; zero at the start of an episode
    reward: Tensor  # [T, B], received with obs
    is_first: Tensor  # [T, B]
    is_terminal: Tensor  # [T, B]
    context: Tensor  # [B, C], what was remembered for the row before each window
    rows: Tensor  # [T, B]


class Steps(Ring):
    """A row holds an observation like `example`, with the action and the reward that led to it.

    Frame stacks are put together when sampling, and never cross a reset. Batches are on `device`, and so are the rows,
    unless `replay_device` is "cpu".
    """

    def __init__(
        self,
        capacity: int,
        example: Obs,
        action_dim: int,
        *,
        stack: int = 1,
        device: torch.device | str = "cpu",
        replay_device: str = "same",
        other_columns: Layout | None = None,
    ) -> None:
        layout: Layout = {key: (part.shape, part.dtype) for key, part in example.items()}
        layout |= dict(action=((action_dim,), torch.float32), reward=((), torch.float32), terminated=((), torch.bool))
        layout |= dict(age=((), torch.int32))  # steps since the reset
        home = torch.device("cpu" if replay_device == "cpu" else device)
        fix = f"{SMALLER}, or use --replay-device cpu" if home.type == "cuda" else SMALLER
        super().__init__(capacity, layout | (other_columns or {}), home, fix)
        self.obs_keys = list(example)
        self.stack = stack
        self.batch_device = torch.device(device)
        self.back = torch.arange(stack - 1, -1, -1, device=self.device)  # how far each frame of a stack lies behind
        self.age = 0

    @property
    def first_usable(self) -> int:
        """Once the ring wraps, its oldest rows only serve as the frame stacks of later ones."""
        return self.oldest + self.stack if self.oldest else 0

    @property
    def newest(self) -> Obs:
        """The latest observation, on the CPU."""
        return {key: self.columns[key][(self.num_rows - 1) % self.capacity].cpu() for key in self.obs_keys}

    def start_episode(self, obs: Obs) -> None:
        self.age = 0
        self.write(**obs, action=0.0, reward=0.0, terminated=False, age=0)

    def add(self, action: Tensor, reward: float, next_obs: Obs, terminated: bool) -> None:
        """Stores one step. After a time limit, pass `terminated=False` and start a new episode."""
        self.age += 1
        self.write(**next_obs, action=action, reward=reward, terminated=terminated, age=self.age)

    def stacked(self, rows: Tensor) -> Obs:
        rows = rows[..., None]
        if self.stack > 1:
            rows = rows - self.back.minimum(self.read("age", rows))
        return {key: self.read(key, rows) for key in self.obs_keys}

    def deliver(self, batch: Any) -> Any:
        """Moves a batch to the networks' device."""
        return batch if self.device == self.batch_device else send(batch, self.batch_device)

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        super().load(folder, saved)
        self.age = int(self.columns["age"][(self.num_rows - 1) % self.capacity]) if self.num_rows else 0


class Replay(Steps):
    """Samples transitions, with n-step returns that never cross a reset."""

    def __init__(
        self, capacity: int, example: Obs, action_dim: int, *, n_step: int = 1, gamma: float = 0.99, **options: Any
    ) -> None:
        super().__init__(capacity, example, action_dim, **options)
        if capacity < self.stack + 2:
            raise UserError(f"the replay cannot hold a transition: raise --buffer-size to {self.stack + 2} or more")
        self.ahead = torch.arange(n_step, device=self.device)
        self.discounts = gamma ** torch.arange(n_step + 1, device=self.device)
        # A second ring lists the rows that end a transition, so that sampling needs no rejection loop.
        self.ends = torch.zeros(capacity, dtype=torch.int64, device=self.device)
        self.num_ends = 0
        self.resets: deque[int] = deque()  # the rows from `first_usable` on that start an episode

    def __len__(self) -> int:
        """The number of transitions that can be sampled."""
        return self.num_rows - self.first_usable - len(self.resets)

    def write(self, **row: Any) -> None:
        if row["age"] == 0:
            self.resets.append(self.num_rows)
        else:
            put(self.ends, self.num_ends % self.capacity, self.num_rows)
            self.num_ends += 1
        super().write(**row)
        while self.resets and self.resets[0] < self.first_usable:
            self.resets.popleft()

    def sample(self, batch_size: int) -> Batch:
        """Draws transitions uniformly, with torch's global generator."""
        picks = torch.randint(self.num_ends - len(self), self.num_ends, (batch_size,), device=self.device)
        first = self.ends[picks % self.capacity]  # [B]
        rows = (first[:, None] + self.ahead).clamp(max=self.num_rows - 1)  # [B, n]
        age = self.read("age", rows)
        follows = age == age[:, :1] + self.ahead  # false past a reset, and past the newest row
        steps = follows.sum(1)
        last = first - 1 + steps
        batch = Batch(
            obs=self.stacked(first - 1),
            action=self.read("action", first),
            reward=(self.read("reward", rows).where(follows, 0.0) * self.discounts[:-1]).sum(1),
            discount=self.discounts[steps] * ~self.read("terminated", last),
            next_obs=self.stacked(last),
        )
        return self.deliver(batch)

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        super().load(folder, saved)
        rows = torch.arange(self.first_usable, self.num_rows, device=self.device)
        age = self.read("age", rows)
        self.resets = deque(rows[age == 0].tolist())
        self.num_ends = len(self)
        self.ends[: self.num_ends] = rows[age > 0]


class SequenceReplay(Steps):
    """Samples windows of rows: first those that are new and do not overlap, then uniformly.

    Each row can also remember a vector, such as a recurrent state. Those change all the time, so the checkpoint holds
    them, and not the chunks.
    """

    def __init__(
        self, capacity: int, example: Obs, action_dim: int, *, length: int, context_dim: int = 0, **options: Any
    ) -> None:
        super().__init__(capacity, example, action_dim, **options)
        if capacity < length + self.stack:
            raise UserError(
                f"windows of --batch-length {length} need {length + self.stack} rows, and there are {capacity}"
            )
        self.length = length
        self.first_unseen = 0
        self.nbytes += 2 * capacity * context_dim
        if self.device.type == "cpu":  # where the empty rows do not count as used yet
            require_memory(self.nbytes, self.device)
        self.contexts = torch.zeros(capacity, context_dim, dtype=torch.float16, device=self.device)

    def extend(self, obs: Obs, action: Tensor, reward: Tensor, is_first: Tensor, is_terminal: Tensor) -> None:
        """Stores old rows, at most `capacity` at once. Unless the first starts an episode, they go on from the last."""
        index = torch.arange(len(action))
        age = index - index.where(is_first, -1 - self.age).cummax(0).values
        slots = (self.num_rows + index).to(self.device) % self.capacity
        for name, values in dict(obs, action=action, reward=reward, terminated=is_terminal, age=age).items():
            self.columns[name].index_copy_(0, slots, values.to(self.columns[name]))
        self.age = int(age[-1])
        self.num_rows += len(action)
        self.first_unseen = self.num_rows

    def windows(self, starts: Tensor) -> Sequences:
        """They stay where the rows are, until they are delivered."""
        rows = starts + torch.arange(self.length, device=self.device)[:, None]
        return Sequences(
            obs=self.stacked(rows),
            action=self.read("action", rows),
            reward=self.read("reward", rows),
            is_first=self.read("age", rows) == 0,
            is_terminal=self.read("terminated", rows),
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
        slots = send(rows, self.device) % self.capacity
        # Window by window: where they overlap, a single write would leave the outcome to the threads.
        for window, values in zip(slots.unbind(1), contexts.half().to(self.device).unbind(1), strict=True):
            self.contexts.index_copy_(0, window, values)

    def memory(self) -> dict[str, Any]:
        """All but the rows. The contexts are copied, or torch.save would write the empty ones too."""
        return dict(first_unseen=self.first_unseen, contexts=self.contexts[: self.num_rows].to("cpu", copy=True))

    def recall(self, saved: dict[str, Any]) -> None:
        self.first_unseen = saved["first_unseen"]
        self.contexts.zero_()[: len(saved["contexts"])] = saved["contexts"]

    def save(self, folder: Path) -> dict[str, Any]:
        return super().save(folder) | self.memory()

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        super().load(folder, saved)
        self.recall(saved)
