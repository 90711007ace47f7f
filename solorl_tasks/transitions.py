"""How a family's transitions are laid out: each is one row of float32."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Transitions(NamedTuple):
    """The columns of a row, in order. Each is [..., its width]."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    dense_reward: Tensor  # a shaped reward for the critics; the same as `reward` if the family has none
    terminated: Tensor

    @staticmethod
    def widths(obs_size: int, action_size: int) -> list[int]:
        return [obs_size, action_size, 1, obs_size, 1, 1]


class Episodes(NamedTuple):
    """N episodes that were played at once."""

    rows: Tensor  # [N, T, width], on the CPU
    valid: Tensor  # [N, T]; false after an episode's end
    returns: np.ndarray  # [N]
    successes: np.ndarray | None  # [N], if the family reports them

    @property
    def lengths(self) -> Tensor:
        return self.valid.sum(1)

    def flat(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """With a label for each episode, [N]: the label of each row that was played, [R], and those rows."""
        return labels.repeat_interleave(self.lengths), self.rows[self.valid]
