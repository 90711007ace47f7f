"""Lets a trained network play a user's environment through its script's wrappers, with no simulator at hand."""

import copy
import json
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from common import UserError
from common.video import write_picture
from solorl_tasks.checked import Checked, layer_of, layers
from solorl_tasks.observations import Senses, grid_columns
from solorl_tasks.opening import announce, neutral
from solorl_tasks.vetting import refuse_running_statistics


def described(space: Any) -> Any:
    """A space as JSON: its class and its constructor's arguments. None for a kind that no agent observes."""
    match space:
        case gym.spaces.Dict():
            return ["Dict", [[key, described(part)] for key, part in space.spaces.items()]]
        case gym.spaces.Tuple():
            return ["Tuple", [described(part) for part in space.spaces]]
        case gym.spaces.Box():
            return ["Box", bound(space.low), bound(space.high), list(space.shape), space.dtype.name]
        case gym.spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start)]
        case gym.spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist()]
        case gym.spaces.MultiBinary():
            return ["MultiBinary", list(space.shape)]
    return None


def bound(side: np.ndarray) -> Any:
    return side.flat[0].item() if len(np.unique(side)) == 1 else side.tolist()


def rebuilt(description: Any) -> gym.Space:
    match description:
        case ["Dict", parts]:
            return gym.spaces.Dict([(key, rebuilt(part)) for key, part in parts])
        case ["Tuple", parts]:
            return gym.spaces.Tuple(map(rebuilt, parts))
        case ["Box", low, high, shape, dtype]:
            return gym.spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
        case ["Discrete" | "MultiDiscrete" as kind, count, start]:
            return getattr(gym.spaces, kind)(count, start=start)
        case ["MultiBinary", shape]:
            return gym.spaces.MultiBinary(shape)
    return gym.spaces.Text(1)


def spaces_of(env: gym.Env) -> dict[str, Any]:
    own = layer_of(env, Checked)
    return dict(observation=described(own.observation_space), action=described(own.action_space))


def check_spaces(env: gym.Env, folder: str | Path | None) -> None:
    """Says what the agent sees. If a run has recorded its spaces, the environment's must be the same."""
    if folder and (path := Path(folder, "spaces.json")).exists():
        for name, recorded in json.loads(path.read_bytes()).items():
            if spaces_of(env)[name] != recorded:
                raise UserError(f"the environment has another {name} space than {path}: match it, or start a new run")
    refuse_running_statistics(env)
    announce(env)


def record_environment(env: gym.Env, first_image: Any, folder: Path) -> None:
    """Keeps the spaces, for a stand-in, and the agent's first image, uint8 [3, H, W], unless that is None."""
    check_spaces(env, folder)
    if not (path := folder / "spaces.json").exists():
        path.with_suffix(".partial").write_text(json.dumps(spaces_of(env)))
        path.with_suffix(".partial").replace(path)
    if first_image is not None:
        senses = layer_of(env, Senses)
        if len(senses.cameras) > 1:
            columns = len(senses.cameras) if senses.in_a_row else grid_columns(len(senses.cameras))
            print(f"the cameras share a frame of {first_image.shape[-1]} pixels, with {columns} of them across")
        write_picture(folder / "observation.png", np.asarray(first_image).transpose(1, 2, 0))


class StandIn(gym.Env):
    """Has the spaces of a run's environment, and shows whatever a policy was handed: at first, a blank."""

    def __init__(self, source: Path) -> None:
        """`source` is the run directory, or a file of weights in it."""
        folders = [source] if source.is_dir() else source.resolve().parents[:2]  # as far up as from snapshots/
        if not (found := [folder / "spaces.json" for folder in folders if (folder / "spaces.json").exists()]):
            raise UserError(f"{source} has no spaces.json with it: leave the weights in their run directory")
        spaces = json.loads(found[0].read_bytes())
        self.observation_space = rebuilt(spaces["observation"])
        self.action_space = rebuilt(spaces["action"])
        self.shown = neutral(self.observation_space)
        self.frame: Any = np.zeros((8, 8, 3), np.uint8)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self.shown, {}

    def render(self) -> Any:
        if np.ndim(self.frame) < 2:
            raise UserError("this run saw rendered frames: call policy(env.render()), or policy(obs, env.render())")
        return self.frame


class Policy:
    """Plays a user's own environment: call `reset` when an episode starts, and the policy once for each step.

    `env` is a script's wrappers around a `StandIn`. `network` is the torch module that decides, and `inputs` its latest
    arguments: all that exporting needs. A policy with a memory extends `reset` and replaces `decide`.
    """

    def __init__(self, network: Any, env: gym.Env, args: Any) -> None:
        self.network = network.eval().requires_grad_(False)
        self.env = env
        self.args = args
        self.reset()
        self.decide(env.reset()[0])  # so that there are inputs to export with
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """The seed matters only to a policy that draws random numbers."""
        self.steps = 0

    def __call__(self, observation: Any, frame: Any = None) -> Any:
        if self.steps % getattr(self.args, "action_repeat", 1) == 0:
            self.action = self.decide(self.observe(observation, frame))
            for layer in layers(self.env):
                if isinstance(layer, gym.ActionWrapper):
                    self.action = layer.action(self.action)
        self.steps += 1
        return copy.copy(self.action)

    def observe(self, observation: Any, frame: Any) -> Any:
        *wrappers, stand_in = layers(self.env)
        is_no_frame = getattr(observation, "shape", None) == stand_in.observation_space.shape
        stand_in.frame = observation if frame is None and not is_no_frame else frame
        stand_in.shown = observation
        if self.steps == 0:
            return self.env.reset()[0]
        for wrapper in reversed(wrappers):
            if isinstance(wrapper, gym.ObservationWrapper):
                observation = wrapper.observation(observation)
        return observation

    def decide(self, obs: Any) -> Any:
        """From the wrappers' observation, a dict of tensors with a batch of one, to one action."""
        self.inputs = tuple(obs.values())
        return np.asarray(self.network(*self.inputs))[0]
