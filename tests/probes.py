"""Tiny environments whose right answers are known."""

import gymnasium as gym
import numpy as np


class Dot(gym.Env):
    """A dot lies left or right. Pushing toward it earns up to 1, but only a step later, when the dot is gone."""

    observation_space = gym.spaces.Box(0, 255, (26, 26, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.earned = self.np_random.choice([-1, 1]), None
        self.image = np.zeros((26, 26, 3), np.uint8)
        self.image[4:9, 11 + 7 * self.side : 15 + 7 * self.side] = 255
        return self.image, {}

    def step(self, action):
        if self.earned is not None:
            return self.image, self.earned, True, False, {}
        self.earned, self.image = float(action[0] * self.side), np.zeros_like(self.image)
        self.image[16:21, 11 + round(7 * self.earned) : 15 + round(7 * self.earned)] = 255
        return self.image, 0.0, False, False, {}


class Stone(gym.Env):
    """A light stone on a grey floor pays the action, and a dark one its negative. The floor may be noise."""

    observation_space, action_space = Dot.observation_space, Dot.action_space

    def __init__(self, noise=0, at_edge=False):
        self.noise, self.at_edge = noise, at_edge

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, (row, column) = self.np_random.choice([-1, 1]), self.np_random.integers(2, 16, 2)
        self.image = np.uint8(128 + self.np_random.integers(-self.noise, self.noise + 1, (26, 26, 1))).repeat(3, 2)
        rows = slice(-1, None) if self.at_edge else slice(row, row + 8)
        self.image[rows, column : column + 8] = 128 + 100 * self.sign
        return self.image, {}

    def step(self, action):
        return self.image, float(action[0] * self.sign), True, False, {}


class Counter(gym.Env):
    """Observes the step number and pays 1 a step. Its third step is a terminal or a time limit."""

    observation_space = gym.spaces.Box(0, 3, (1,), np.float32)
    action_space = gym.spaces.Box(np.float32([0, -5, -np.inf]), np.float32([10, -3, np.inf]))

    def __init__(self, terminal, discrete=False):
        self.terminal = terminal
        if discrete:
            self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count, self.last_action = self.count + 1, action
        over = self.count == 3
        return np.float32([self.count]), 1.0, over and self.terminal, over and not self.terminal, {}


class Cue(gym.Env):
    """A side is shown, and then hidden until the third action is taken. Choosing it earns 1, and the other side -1."""

    observation_space = gym.spaces.Box(-1, 1, (4,), np.float32)

    def __init__(self, discrete=False):
        self.action_space = gym.spaces.Discrete(3, start=-1) if discrete else gym.spaces.Box(-1, 1, (), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.count = self.np_random.choice([-1, 1]), 0
        return np.float32([self.side, 0, 0, 0]), {}

    def step(self, action):
        self.count += 1
        over = self.count == 3
        obs = np.float32([over * self.side, self.count == 1, self.count == 2, over])
        return obs, float(over * self.side * action), over, False, {}


class Echo(gym.Env):
    """Observes the action that it was given, and pays it."""

    observation_space = action_space = gym.spaces.Discrete(2, start=3)

    def reset(self, *, seed=None, options=None):
        return 3, {}

    def step(self, action):
        return action, action, False, False, {}


gym.register("Dot-v0", Dot)
gym.register("Stone-v0", Stone)
gym.register("Terminal-v0", Counter, kwargs=dict(terminal=True))
gym.register("TimeLimit-v0", Counter, kwargs=dict(terminal=False))
gym.register("Cue-v0", Cue)
gym.register("DiscreteCue-v0", Cue, kwargs=dict(discrete=True))
gym.register("Echo-v0", Echo, max_episode_steps=500)
gym.register("DiscreteTerminal-v0", Counter, kwargs=dict(terminal=True, discrete=True))
gym.register("DiscreteTimeLimit-v0", Counter, kwargs=dict(terminal=False, discrete=True))
