"""One task, written in the many ways that users write environments: steer a puck to a flag.

`user_envs:Puck-v0` takes the way as keyword arguments, through --env-kwargs.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

SIDE = 24
# From uint8 RGB, [H, W, 3]. The scene is grey, so that every form holds the same picture.
FORMS = {
    "plain": lambda rgb: rgb,
    "floats": lambda rgb: rgb.astype(np.float32) / 255,
    "integers": lambda rgb: rgb.astype(np.int64),
    "channels first": lambda rgb: rgb.transpose(2, 0, 1),
    "no channels": lambda rgb: rgb[..., 0] / 255,
    "one channel first": lambda rgb: rgb[None, ..., 0],
    "rgba": lambda rgb: np.dstack([rgb, np.full_like(rgb[..., 0], 255)]),
}
ODD_FORMS = {
    "stacked": lambda rgb: np.stack([rgb[..., 0]] * 4),
    "unscaled": lambda rgb: rgb.astype(np.float32),
    "narrow depth": lambda rgb: np.float32(0.98 + rgb[..., :1] / 25500),
    "five channels": lambda rgb: np.dstack([rgb, rgb])[..., :5],
}
ACTIONS = {
    "box": (Box(-2, 2, (2,)), lambda action: action / 2),
    "discrete": (Discrete(4, start=1), lambda action: np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[action - 1]),
    "axes": (MultiDiscrete([3, 3], start=[-1, -1]), lambda action: action),
    "buttons": (MultiBinary(2), lambda action: 2 * action - 1),
}


class Puck(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, sees="state", form="plain", actions="box", quirk="", shade=40, render_mode=None):
        self.sees, self.form, self.quirk, self.shade = sees, (FORMS | ODD_FORMS)[form], quirk, shade
        self.render_mode, (self.action_space, self.move), self.steps = render_mode, ACTIONS[actions], 0
        example, joints = self.form(np.zeros((SIDE, SIDE, 3), np.uint8)), Box(-1, 1, (2,))
        camera = Box(0, 1 if example.dtype.kind == "f" and form != "unscaled" else 255, example.shape, example.dtype)
        self.observation_space = {
            "state": Box(-1, 1, (4,)),
            "camera": camera,
            "board": Box(-1, 1, (8, 8, 1), np.int8),
            "robot": Dict(arm=Dict(joints=joints, gear=Discrete(2, start=5)), head=camera, wrist=camera),
        }[sees]
        if quirk == "own bug":
            raise ValueError("a slip in the constructor")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.quirk == "unseeded" else seed)
        self.puck, self.flag = self.np_random.uniform(-0.7, 0.7, (2, 2)).astype(np.float32)
        self.age = 0
        return self.observe() if self.quirk == "old reset" else (self.observe(), {})

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.age < 1200 or self.quirk == "endless"
        self.puck = (self.puck + 0.2 * self.move(action)).clip(-0.7, 0.7).astype(np.float32)
        self.steps, self.age, distance = self.steps + 1, self.age + 1, float(np.linalg.norm(self.puck - self.flag))
        is_late, info = self.steps > 50, dict(is_success=self.age == 2 and self.flag[0] > 0)
        if self.quirk == "missing file" and is_late:
            raise FileNotFoundError("level-2.txt")
        if self.quirk == "old step":
            return self.observe(), -distance, False, info
        rewards = {"array reward": np.array([-distance]), "nan reward": np.nan if is_late else 0, "two rewards": [1, 2]}
        lives = dict(lives=9 - self.age // 3) if self.quirk == "lives" else {}
        return (
            self.observe(),
            rewards.get(self.quirk, -distance),
            self.age == 1200 and self.quirk != "endless",
            False,
            info | lives,
        )

    def observe(self):
        state, board = np.concatenate([self.puck, self.flag]), np.zeros((8, 8, 1), np.int8)
        if self.steps > 50:
            state = {"nan": state * np.nan, "grows": np.tile(state, 2)}.get(self.quirk, state)
        board[tuple((4 + 4 * self.flag).astype(int))], board[tuple((4 + 4 * self.puck).astype(int))] = -1, 1
        if self.sees == "robot":
            return dict(arm=dict(joints=state[:2], gear=5), head=self.draw(self.flag), wrist=self.draw(self.puck))
        return self.draw(self.puck, self.flag) if self.sees == "camera" else dict(state=state, board=board)[self.sees]

    def draw(self, *places):
        rgb = np.full((SIDE, SIDE, 3), self.shade, np.uint8)
        for place, brightness in zip(places, (250, 150), strict=False):
            row, column = np.rint(SIDE / 2 * (1 + place)).astype(int)
            rgb[row - 2 : row + 2, column - 2 : column + 2] = brightness
        return self.form(rgb)

    def render(self):
        """Beside a camera it is a view for people, which shows nothing."""
        return np.zeros((SIDE, SIDE, 3), np.uint8) if self.sees == "camera" else self.draw(self.puck, self.flag)


class SharedPuck(Puck):
    """All copies move one puck, as with PyBullet's default client."""

    world = {}  # noqa: RUF012
    puck = property(lambda self: self.world["puck"], lambda self, place: self.world.update(puck=place))
    flag = property(lambda self: self.world["flag"], lambda self, place: self.world.update(flag=place))


class Centred(gym.Wrapper):
    """Running statistics, written by hand."""

    mean = 0

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.mean = 0.99 * self.mean + 0.01 * obs
        return obs - self.mean, *rest


class Noisy(gym.ObservationWrapper):
    def __init__(self, env, seed=None):
        super().__init__(env)
        self.rng = np.random.default_rng(seed)

    def observation(self, observation):
        return observation + np.float32(self.rng.normal(0, 0.01, 4))


def with_a_drawn_bias(env):
    bias = np.random.default_rng().random()
    return gym.wrappers.TransformReward(env, lambda reward: reward + bias)


class Holed(gym.ObservationWrapper):
    """A depth camera's invalid pixel."""

    def observation(self, observation):
        observation[0, 0] = 0
        return observation


class Vectorised(gym.Wrapper):
    """As ManiSkill with one environment: all is a tensor, with a first axis of one."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.vector.utils.batch_space(env.observation_space, 1)

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return torch.tensor(obs)[None], info

    def step(self, action):
        *results, info = self.env.step(action)
        obs, reward, *ends = (torch.tensor(np.array([result])) for result in results)
        return obs, reward.requires_grad_(), *ends, dict(is_success=torch.tensor([info["is_success"]]))


class Scribbler(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        action *= 0
        return result


class Cameras(gym.ObservationWrapper):
    """Four cameras, the second of which shows the scene."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = Dict(dict.fromkeys("abcd", env.observation_space))

    def observation(self, observation):
        return dict.fromkeys("acd", np.full_like(observation, 99)) | dict(b=observation)


def frozen_normalisation(env):
    env = gym.wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


WRAPPERS = dict(normalised=gym.wrappers.NormalizeObservation, rewards=gym.wrappers.NormalizeReward, centred=Centred)
WRAPPERS |= dict(frozen=frozen_normalisation, noisy=Noisy, vectorised=Vectorised, scribbler=Scribbler, four=Cameras)
WRAPPERS |= dict(seeded_noise=lambda env: Noisy(env, 0), drawn=with_a_drawn_bias, holed=Holed)


def wrapped_puck(wrapper, **options):
    return WRAPPERS[wrapper](Puck(**options))


class Tinted(gym.Wrapper):
    def render(self):
        return self.env.render() * np.uint8([1, 0, 0])


class PaintedSky(gym.Wrapper):
    def __init__(self, colour=(0, 200, 0), render_mode=None):
        super().__init__(gym.make("shimmy:dm_control/cartpole-swingup-v0", render_mode=render_mode))
        model = self.unwrapped.physics.model
        if colour:
            model.tex_data[: model.tex_adr[1]].reshape(-1, 3)[:] = colour


def own_cartpole(tinted=False, **options):
    from dm_control import suite
    from shimmy import DmControlCompatibilityV0

    env = DmControlCompatibilityV0(suite.load("cartpole", "swingup"), **options)
    return Tinted(env) if tinted else env


gym.register("Puck-v0", Puck, max_episode_steps=12)
gym.register("Sideways-v0", Puck, max_episode_steps=12, kwargs=dict(sees="camera", form="channels first"))
gym.register("EndlessPuck-v0", Puck)
NORMALISING = gym.wrappers.NormalizeObservation.wrapper_spec(epsilon=1e-8)
gym.register("Normalised-v0", gym.spec("Pendulum-v1").entry_point, additional_wrappers=(NORMALISING,))
gym.register("SharedPuck-v0", SharedPuck, max_episode_steps=12)
gym.register("WrappedPuck-v0", wrapped_puck, max_episode_steps=12)
gym.register("PaintedSky-v0", lambda **options: PaintedSky(**options))
gym.register("OwnCartpole-v0", own_cartpole, max_episode_steps=24)
