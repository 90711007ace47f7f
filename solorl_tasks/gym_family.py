"""Any Gymnasium environment as a family for pearl.py. docs/tasks.md has an example."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from common import UserError
from solorl_tasks.checked import layers
from solorl_tasks.family import Family, as_array
from solorl_tasks.mujoco_family import Body
from solorl_tasks.vetting import refuse_running_statistics


class GymFamily(Family):
    """Give it `make`, `draw_tasks` and `set_task`. It keeps an environment for each episode that is played at once."""

    defaults: ClassVar = {name: value for name, value in Body.defaults.items() if name != "horizon"}  # see `time_limit`

    def make(self) -> gym.Env:
        """Its observations must not show the task. For videos, it needs the render mode rgb_array."""
        raise NotImplementedError

    def set_task(self, env: Any, task: np.ndarray) -> None:
        """Comes before each reset, and gets the unwrapped environment."""
        raise NotImplementedError

    def __init__(self) -> None:
        self.envs = [self.make()]
        refuse_running_statistics(self.envs[0])
        box = self.envs[0].action_space
        if not (isinstance(box, gym.spaces.Box) and box.dtype.kind == "f" and box.is_bounded()):
            raise UserError(f"{type(self).__name__} has the actions {box}: give it a bounded Box of floats")
        self.box = box
        self.action_size = box.low.size

    def time_limit(self) -> int | None:
        """The environment's own, which is the default of --horizon."""
        wrappers = [layer for layer in layers(self.envs[0]) if isinstance(layer, gym.wrappers.TimeLimit)]
        return min((wrapper._max_episode_steps for wrapper in wrappers), default=None)

    def flat(self, obs: Any) -> np.ndarray:
        return np.asarray(gym.spaces.flatten(self.envs[0].observation_space, obs), float)

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.envs += [self.make() for _ in range(len(self.envs), len(tasks))]
        self.truncated = np.zeros(len(tasks), bool)
        self.succeeded = None
        first = []
        for env, task in zip(self.envs, tasks, strict=False):
            self.set_task(env.unwrapped, task.copy())
            first.append(self.flat(env.reset(seed=int(rng.integers(2**31)))[0]))
        self.obs = np.stack(first)
        return self.obs

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self.obs = self.obs.copy()
        reward = np.zeros(len(live))
        terminal = np.zeros_like(live)
        self.truncated = np.zeros_like(live)
        low, high = self.box.low, self.box.high
        controls = (low + (action.reshape(-1, *low.shape) + 1) / 2 * (high - low)).clip(low, high).astype(low.dtype)
        for index in np.flatnonzero(live):
            obs, paid, ended, cut, info = self.envs[index].step(controls[index])
            terminal[index] = as_array(ended).item()
            self.truncated[index] = as_array(cut).item()
            self.obs[index] = self.flat(obs)
            reward[index] = as_array(paid).item()
            for key in info.keys() & {"success", "is_success"}:
                self.succeeded = np.zeros_like(live) if self.succeeded is None else self.succeeded
                self.succeeded[index] |= bool(as_array(info[key]).any())
        return self.obs, reward, terminal

    def draw(self) -> np.ndarray:
        if self.envs[0].render_mode != "rgb_array":
            raise UserError(f"{type(self).__name__} draws no frames: make it with render_mode='rgb_array'")
        return np.asarray(self.envs[0].render())

    def close(self) -> None:
        for env in self.envs:
            env.close()
