"""Lets a trained network of skewfit.py play a world or a Gymnasium goal environment, with no simulator at hand."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import UserError
from common.video import write_picture
from solorl_tasks.checked import without_tensors
from solorl_tasks.goal_camera import as_goal, resized, sides
from solorl_tasks.goal_gym import GoalEnvs, is_gymnasium, scaled
from solorl_tasks.goal_world import World


def record_world(world: World, first_obs: Tensor, folder: Path) -> None:
    """Says what the agent sees. Keeps its first frame, and what a policy must know of a goal environment's actions."""
    pixels = world.args.encoder_type == "pixel"
    print(f"sees {'frames' if pixels else 'features'} of shape {tuple(first_obs.shape)}, and a goal of the same kind")
    print(f"an episode has {world.args.horizon} actions, with an action repeat of {world.action_repeat}")
    if pixels:
        write_picture(folder / "observation.png", first_obs.permute(1, 2, 0).numpy())
    if isinstance(world, GoalEnvs):
        print(f"the task's time limit is {world.time_limit:,} steps")
        bounds = [world.box.low.tolist(), world.box.high.tolist()]
        unfinished = folder / "actions.partial"
        unfinished.write_text(json.dumps(dict(repeat=world.action_repeat, bounds=bounds, dtype=world.box.dtype.name)))
        unfinished.replace(folder / "actions.json")


class Policy:
    """Plays one episode at a time: call `reset` when one starts, and the policy once for each step of the world.

    `network` is the torch module that decides, and `inputs` its latest arguments: all that exporting needs.
    """

    def __init__(self, network: Any, obs_shape: tuple[int, ...], blank_memory: list[Tensor]) -> None:
        self.network = network.eval().requires_grad_(False)
        self.args = network.args
        self.pixels = self.args.encoder_type == "pixel"
        self.obs_shape = obs_shape
        self.blank_memory = blank_memory
        self.reset()
        blank = torch.zeros(1, *obs_shape, dtype=torch.uint8 if self.pixels else torch.float32)
        self.inputs = blank, blank.clone(), *self.memory  # torch.export would take one tensor twice for one input

    def reset(self) -> None:
        self.memory = self.blank_memory

    def __call__(self, obs: Any, goal: Any) -> np.ndarray:
        """The goal is the observation to reach, and may change at any step. A batch of one gives a batch of one."""
        self.inputs = self.as_batch("observation", obs), self.as_batch("goal", goal), *self.memory
        action, *self.memory = self.network(*self.inputs)
        return action.numpy() if np.ndim(obs) > len(self.obs_shape) else action[0].numpy()

    def as_batch(self, name: str, values: Any) -> Tensor:
        shape = self.obs_shape
        given = np.asarray(values)
        array = np.moveaxis(given, -1, -3) if self.pixels and given.ndim > 2 and given.shape[-1] == 3 else given
        if array.shape not in (shape, (1, *shape)) or (self.pixels and array.dtype != np.uint8):
            wanted = f"uint8 of shape {shape}, or with its channels last" if self.pixels else f"of shape {shape}"
            raise UserError(f"the {name} is {given.dtype} of shape {given.shape}: make it {wanted}")
        if not np.isfinite(array).all():
            raise UserError(f"the {name} is not finite: mend the world")
        return torch.from_numpy(np.array(array, np.uint8 if self.pixels else np.float32, order="C")).view(1, *shape)


class GoalEnvPolicy(Policy):
    """Plays a Gymnasium goal environment as it is: once a step, on its observation or frame, with a goal alike."""

    def __init__(self, network: Any, obs_shape: tuple[int, ...], blank_memory: list[Tensor], record: Path) -> None:
        super().__init__(network, obs_shape, blank_memory)
        actions = json.loads(record.read_bytes())
        self.repeat = actions["repeat"]
        self.bounds = np.array(actions["bounds"], actions["dtype"])

    def reset(self) -> None:
        super().reset()
        self.steps = 0

    def __call__(self, obs: Any, goal: Any) -> np.ndarray:
        if self.steps % self.repeat == 0:
            obs, goal = without_tensors((obs, goal))
            if self.pixels:
                seen, wanted = resized(obs, self.args.image_size), as_goal(goal, sides(obs), self.args.image_size)
            else:
                seen, wanted = (np.append(part, obs["observation"]) for part in (obs["achieved_goal"], goal))
            self.action = scaled(super().__call__(seen, wanted), *self.bounds)
        self.steps += 1
        return self.action.copy()


def policy_for(
    network: Any, obs_shape: tuple[int, ...], blank_memory: list[Tensor], weights: Path, worlds: Container[str]
) -> Policy:
    """`weights` is the file that the network came from, and `worlds` has the names of the script's own."""
    folders = weights.resolve().parents[:2]  # as far up as from snapshots/
    if not (found := [folder for folder in folders if (folder / "args.json").exists()]):
        raise UserError(f"{weights} has no args.json with it: leave the weights in their run directory")
    if network.args.env_id in worlds or not is_gymnasium(network.args.env_id):
        return Policy(network, obs_shape, blank_memory)
    return GoalEnvPolicy(network, obs_shape, blank_memory, found[0] / "actions.json")
