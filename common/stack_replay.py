"""Replay for a stack of independent agents that step together."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.replay import Layout, Replay, send


class StackBatch(NamedTuple):
    """B transitions for each of N agents."""

    obs: Tensor  # [N, B, stack, *obs_shape], oldest frame first
    action: Tensor  # [N, B]
    reward: Tensor  # [N, B], the discounted sum over up to n steps
    discount: Tensor  # [N, B], the weight of next_obs's value: gamma ** steps, or 0 after a terminal
    next_obs: Tensor  # [N, B, stack, *obs_shape]; it means nothing after a terminal
    weight: Tensor  # [N, members, B]: the stored mask, times the correction for prioritised sampling
    rows: Tensor  # [N, B]


class StackReplay(Replay):
    """A row holds one step of every agent, and each agent samples only its own.

    Nothing bootstraps from a terminal observation, so its row may hold the next episode's first one instead. That keeps
    agents in step however their episodes end. A time limit needs a row more, from `start_episodes`, for all of them.
    """

    NOT_SAVED = ("count", "exponent", "priorities", "top_priority")

    def __init__(
        self, capacity: int, obs: Tensor, members: int = 1, priority_exponent: float = 0.0, **options: Any
    ) -> None:
        """`obs` is an example, [N, *obs_shape]. An exponent of 0 samples uniformly. The options are `Replay`'s."""
        self.count = count = len(obs)
        columns: Layout = {
            "action": ((count,), torch.int64),
            "reward": ((count,), torch.float32),
            "terminated": ((count,), torch.bool),
            "history": ((count,), torch.int32),  # the earlier frames of the same episode
            "mask": ((count, members), torch.bool),
        }
        super().__init__(capacity, obs.shape, obs.dtype, 0, other_columns=columns, **options)
        self.exponent = priority_exponent
        self.priorities = torch.ones(count, capacity if priority_exponent else 0, device=self.device)
        self.top_priority = torch.ones(count, device=self.device)

    def start_episodes(self, obs: np.ndarray) -> None:
        self.age = 0
        self._write(obs=obs, action=0, reward=0.0, terminated=False, history=0, mask=False)

    def add_steps(self, **row: np.ndarray) -> None:
        """Takes `action`, `reward`, `terminated`, the next `obs`, its `history`, and a `mask` of ensemble members."""
        if self.exponent:
            self.priorities[:, self.num_rows % self.capacity] = self.top_priority
        self.age += 1
        self._write(**row)

    def _slots(self, agents: Tensor, rows: Tensor) -> Tensor:
        """Rows are [N, ...]. The result indexes a column whose first two dimensions are flattened."""
        return agents.view(-1, *[1] * (rows.ndim - 1)).add(rows % self.capacity, alpha=self.count)

    def _take(self, name: str, slots: Tensor) -> Tensor:
        column = self.columns[name]
        if column.ndim == 2:
            return column.view(-1)[slots]
        return column.flatten(0, 1).index_select(0, slots.flatten()).view(*slots.shape, *column.shape[2:])

    def _frames(self, agents: Tensor, rows: Tensor) -> Tensor:
        rows = rows[..., None]
        if self.stack > 1:
            rows = rows - self.back.minimum(self._take("history", self._slots(agents, rows)))
        return self._take("obs", self._slots(agents, rows))

    def _choose(self, agents: Tensor, draws: Tensor, beta: float | None) -> tuple[Tensor, Tensor]:
        """The rows that end the chosen transitions, and their weights: [N, B] each."""
        size, first, batch_size = len(self), self.num_ends - len(self), draws.shape[1]
        if not self.exponent or beta is None:
            picks = (draws * size).long().clamp(max=size - 1)
            return self.ends[(first + picks) % self.capacity], torch.ones_like(draws)
        # Summed afresh each time: a sum tree would be quicker on a large replay, but drifts.
        rows = self.ends[torch.arange(first, self.num_ends, device=self.device) % self.capacity]
        priorities = self.priorities[agents].index_select(1, rows % self.capacity)
        totals = priorities.cumsum(1)
        slices = (torch.arange(batch_size, device=self.device) + draws) / batch_size  # one draw in each equal part
        picks = torch.searchsorted(totals, slices * totals[:, -1:], right=True).clamp(max=size - 1)
        weight = priorities.gather(1, picks) ** -beta
        return rows[picks], weight / weight.amax(1, keepdim=True)

    def _look_ahead(self, agents: Tensor, first: Tensor, one_step: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The n-step rewards, the discounts and the last rows."""
        rows = (first[..., None] + self.ahead).clamp(max=self.num_rows - 1)  # [N, B, n]
        age, slots = self._read("age", rows), self._slots(agents, rows)
        terminated = self._take("terminated", slots)
        follows = age - self.ahead == age[..., :1]  # false past a time limit, and past the newest row
        follows &= terminated.cumsum(-1) == terminated  # and past a terminal
        if one_step is not None:
            follows[..., 1:] &= ~send(one_step, self.device)[:, None, None]
        steps, reward = follows.sum(-1), self._take("reward", slots).where(follows, 0.0) @ self.discounts[:-1]
        return reward, self.discounts[steps] * ~(terminated & follows).any(-1), first + steps - 1

    def sample_each(
        self, agents: Tensor, draws: Tensor, beta: float | None = None, one_step: Tensor | None = None
    ) -> StackBatch:
        """Turns random numbers in [0, 1), [N, B], into transitions of those agents. With no beta, they are uniform.

        The agents that are marked in `one_step`, [N], get returns of one step instead of n.
        """
        agents, draws = send(agents, self.device), send(draws, self.device)
        first, weight = self._choose(agents, draws, beta)
        slots = self._slots(agents, first)
        if self.n_step == 1:
            reward, discount = self._take("reward", slots), self.discounts[1] * ~self._take("terminated", slots)
            last = first
        else:
            reward, discount, last = self._look_ahead(agents, first, one_step)
        batch = StackBatch(
            obs=self._frames(agents, first - 1),
            action=self._take("action", slots),
            reward=reward,
            discount=discount,
            next_obs=self._frames(agents, last),
            weight=self._take("mask", slots).mT * weight[:, None],
            rows=first,
        )
        return self.deliver(batch)

    def prioritise(self, agents: Tensor, rows: Tensor, errors: Tensor) -> None:
        """Rows and errors are [N, B]. A row that was drawn twice keeps the larger priority."""
        agents, rows, errors = (send(x, self.device) for x in (agents, rows, errors))
        priorities = (errors.clamp(min=0) + 1e-7) ** self.exponent
        slots = agents[:, None] * self.capacity + rows % self.capacity
        self.priorities.view(-1).scatter_reduce_(0, slots.flatten(), priorities.flatten(), "amax", include_self=False)
        self.top_priority[agents] = self.top_priority[agents].maximum(priorities.amax(1))

    def state_dict(self) -> dict[str, Tensor]:
        """Priorities change all the time, so they are not in the chunks."""
        return dict(priorities=self.priorities, top_priority=self.top_priority)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
