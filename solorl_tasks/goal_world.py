"""What skewfit.py asks of a task."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from common import UserError

VIDEO_SIZE = 192


class World:
    """A set of functions of N true states, [N, S]. The agent gets only what `observe` makes of them.

    No checkpoint holds a world, so whatever changes during an episode belongs in the state.
    """

    action_size = 2  # actions lie between -1 and 1
    action_repeat = 1
    occluded = False
    side_by_side = True  # whether it can play many episodes at once
    takes_options = False  # whether it reads --env-kwargs and --max-episode-steps
    camera_sides = (1, 1)  # the height and width of its frames before they are made square, in any unit
    extra_size = 0  # the last `features` that only the policy and the critics see, and that goals are not about
    defaults: ClassVar[dict[str, dict[str, Any]]] = {}  # of the script's `Args`, by preset

    def __init__(self, args: Any) -> None:
        """`args` is the script's settings."""
        self.args = args
        if not self.takes_options and (args.env_kwargs != "{}" or args.max_episode_steps):
            raise UserError("--env-kwargs and --max-episode-steps are for Gymnasium's ids: drop them, or see --horizon")

    @property
    def needs_rescaling(self) -> bool:
        """Whether its states may have any units, or its frames any contrast."""
        return self.extra_size > 0

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def begin(self, start: np.ndarray) -> np.ndarray:
        """The states that these episodes really start in, which a simulator with no working seed chooses anew."""
        return start

    def length(self, start: np.ndarray) -> int:
        """The number of actions in these episodes."""
        return self.args.horizon

    def step(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def at(self, coordinates: np.ndarray) -> np.ndarray:
        """The states at rest at these coordinates, [N, 2], which lie between -1 and 1."""
        raise NotImplementedError

    def evaluation(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """First states, and goal states, which are uniform and the same for every seed."""
        return self.start(count, rng), self.at(np.random.default_rng(0).uniform(-1, 1, (count, 2)))

    def goals_for(self, state: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """The goals of evaluation episodes that have begun: those that were planned, unless a reset sets its own."""
        return goals

    def succeeded(self, states: np.ndarray, goals: np.ndarray) -> np.ndarray | None:
        """Whether each evaluation episode, [N, T + 1, S], reached its goal, if the world can tell: [N]."""
        return None

    def coordinates(self, state: np.ndarray) -> np.ndarray:
        """[..., S] to [..., 2]. Coverage and evaluation goals are uniform in these."""
        raise NotImplementedError

    def position(self, state: np.ndarray) -> np.ndarray:
        """The point whose distance from the goal's is scored."""
        return self.coordinates(state)

    def features(self, state: np.ndarray) -> np.ndarray:
        """What the agent observes with --encoder-type state."""
        return self.coordinates(state)

    def draw(self, state: np.ndarray, size: int) -> np.ndarray:
        """uint8 frames, [N, size, size, 3]."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    def observe(self, state: np.ndarray) -> Tensor:
        if self.args.encoder_type == "state":
            return torch.tensor(self.features(state), dtype=torch.float32)
        return torch.from_numpy(self.draw(state, self.args.image_size)).permute(0, 3, 1, 2).contiguous()

    def distance(self, state: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.position(state) - self.position(goal), axis=-1)
