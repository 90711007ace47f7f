"""All of bsuite (Osband et al., 2020, https://arxiv.org/abs/1908.03568) in one command, by C51 or DQN, with a novelty
bonus or with ensembles and priors (Osband et al., 2018, https://arxiv.org/abs/1806.03335).

    python extras/c51_sweep.py --env-id bsuite --stop-when-solved

The ids of an experiment train at once, as a stack of independent agents. c51_bsuite.py is plain C51 on one id.

Top to bottom: settings, networks, formulas, the replay, the agent, the training loop and the environment. The rest is
checkpoints, logs and the command line. docs/c51_sweep.md has the scores.
"""

import copy
import ctypes
import importlib.util
import inspect
import io
import json
import math
import os
import pickle
import platform
import random
import re
import secrets
import shutil
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common import UserError
from common.replay import Obs, Replay
from common.ring import Layout, send
from common.video import render_on, write_video
from solorl_tasks import calls, games
from solorl_tasks.actions import Choices
from solorl_tasks.bsuite import GIVE_MNIST, BsuiteEnv, check_task_settings
from solorl_tasks.bsuite_scores import describe, score_folder
from solorl_tasks.calls import Callback, flag
from solorl_tasks.env_stack import BsuiteEnvs, Envs, Frames, GymEnvs, named_ids, plan_stacks
from solorl_tasks.naming import name_the_task, video_name
from solorl_tasks.opening import frame_defaults
from solorl_tasks.seeded import EVAL_STREAM, TRAIN_STREAM, summarise
from solorl_tasks.stack_policy import GreedyPolicy, StandInFor
from solorl_tasks.stand_in import Policy, StandIn
from solorl_tasks.suites import evaluation_seed, seed_of, suite  # noqa: F401 (a policy's user needs the first)
from solorl_tasks.vetting import vet

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]


@dataclass(frozen=True)
class Args:
    """Stacks of C51 or DQN agents on bsuite, or one on Gymnasium."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Annotated[int, "[0, 1e19]"] = 1  # the seed of the whole run; -1 draws one
    device: str = "auto"  # auto (CUDA if present), cpu, cuda:N or mps
    replay_device: Literal["same", "cpu"] = "same"  # cpu keeps the replay out of a GPU's memory, and sends it batches
    threads: Annotated[int, "[0, 32767]"] = 1  # torch's CPU threads; 0 leaves the choice to torch
    compile: bool = False  # compile the loss, with CUDA graphs on a GPU
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "solorl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    capture_video: bool = False  # save the first episode of each evaluation as an mp4 file; bsuite draws none
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # environment steps between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints

    # Task
    env_id: str = "catch/0"
    """bsuite for the sweep; experiments or ids, as in catch,deep_sea/0-5; or a Gymnasium id with discrete actions"""
    env_kwargs: str = "{}"  # a Gymnasium environment's constructor arguments, as JSON
    max_episode_steps: Count = 0  # its time limit; 0 takes the environment's own, or else 10,000
    obs_keys: str = ""
    """what to observe, joined by commas: keys of a Dict (a.b if nested), and `render` for the rendered frame. The
    default is all of the observation"""
    encoder_type: Literal["auto", "pixel", "state"] = "auto"
    """auto sees an image in the observation as one; pixel sees the rendering if there is none; state sees numbers"""
    image_size: Annotated[int, "[1, 2048]"] = 48  # the side to which cameras and renderings are scaled; not on Atari
    old_env: bool = False  # see the environment as the first releases did, for their runs: see CHANGELOG.md
    mnist_dir: str | None = None  # where MNIST's files are, or are downloaded to; without it, its ids are skipped
    frame_stack: Annotated[int, "[1, 1e6]"] = 2  # observations seen at once
    random_shift: Count = 0  # shift replayed images by up to this many pixels
    sticky_actions: str = "0"
    """the chance that the last action is repeated, or a schedule of step:chance, as in 0:0.1,2e5:0.5; not on bsuite"""
    clip_rewards: bool = False  # learn from rewards clipped to between -1 and 1

    # Schedule
    total_timesteps: Size = 2_000_000  # the budget in one agent's steps; a bsuite id stops after its own episodes
    learning_starts: Count = 100  # steps before the first update
    train_frequency: Size = 4  # steps between updates
    stop_when_solved: bool = False  # end a deep_sea id once its score is final, which may be before it plays well
    slow_down_every: Count | None = None
    """each time this many steps pass, updates get --train-frequency steps further apart. 0 keeps the pace. bsuite's
    default, None, is 25 times the id's number of episodes"""
    target_network_frequency: Size = 16  # steps between copies to the target network; it slows down with the updates
    eval_every: Count = 0  # steps between evaluations, or 0; the last step always has one
    log_every: Size = 5_000  # steps between logs
    num_eval_episodes: Size = 10  # episodes per evaluation
    probe_size: Annotated[int, "[1, 1e8]"] = 256  # replayed states behind the logged Jacobian norm and feature rank

    # Network
    convs: str = ""  # convolutions for images, as filters x kernel / stride: 32x8/4,64x3. auto gives a camera three
    hidden: str = "64,64"  # the widths of the dense hidden layers
    spectral_norm: str | None = None
    """the layers to normalise, as in -2,-3L or full. -1 is the output layer, and L tracks a norm without applying it"""
    lipschitz_k: Positive = 1.0  # the norm that a normalised layer gets
    leave_smaller: bool = False  # leave a layer alone while its norm is below --lipschitz-k
    divide_by_norm: Literal["nothing", "learning_rate", "gradient"] = "nothing"
    """what the norm of an L layer divides, for that layer's weights"""

    # Learning
    agent: Literal["c51", "dqn"] = "c51"  # learn a distribution of returns, or only their mean
    double_q: bool = False  # let the online network choose the next action
    n_atoms: Annotated[int, "[2, 1e8]"] = 31  # points in the distribution's support
    v_min: float = -1.0  # the lowest atom
    v_max: float = 3.0  # the highest atom; above 1, it leaves room for the novelty bonus
    adaptive_support: bool = True
    """count values in units of the largest running sum of rewards seen; typing --v-min or --v-max turns it off"""
    gamma: Share = 0.99  # the discount per agent step
    n_step: Annotated[int, "[1, 1e6]"] = 3  # agent steps of reward in each target
    learning_rate: Weight = 2e-3  # Adam's learning rate
    decay_updates: Count = 2_000  # after n updates, the rate is divided by the root of 1 + n / this; 0 keeps it
    adam_eps: Positive = 1e-5  # Adam's epsilon
    batch_size: Annotated[int, "[1, 1e8]"] = 32  # transitions per update and agent
    buffer_size: Size = 10_000  # observations in each agent's replay
    priority: Literal["uniform", "loss", "variance", "bald"] = "uniform"
    """what makes a transition likelier to be replayed; variance and bald need an ensemble or dropout"""
    priority_exponent: Annotated[float, "(0, 1]"] = 0.6  # the power to which priorities are raised
    priority_beta_steps: Size = 500_000  # steps over which the correction for priorities rises from 0.4 to 1

    # Exploration
    start_e: Share = 1.0  # the chance of a random action, until --learning-starts
    end_e: Share = 0.01  # its last value
    exploration_steps: Count = 2_000  # the step at which it gets there
    epsilon_decay: Literal["linear", "geometric"] = "geometric"  # how it gets there
    eval_epsilon: Share = 0.0  # the chance of a random action in evaluation
    novelty_bonus: Weight = 10.0
    """what an untried action is worth, on the support's scale: leave it room with --v-max. It falls with the square
    of the number of tries, and until it has faded --n-step counts as 1. An ensemble, priors or dropout default to 0"""
    ensemble_size: Annotated[int, "[1, 1e6]"] = 1  # networks per agent
    ensemble_policy: Literal["sample", "vote"] = "sample"
    """explore by following one member for an episode, or by majority vote; evaluation always votes"""
    mask_probability: Annotated[float, "(0, 1]"] = 1.0  # the chance that a member may learn from a given transition
    prior_scale: Weight = 0.0  # add this much of a fixed random network to each member's output
    dropout: Annotated[float, "[0, 1)"] = 0.0  # on hidden layers. It stays on while exploring: Thompson sampling


# fmt: off
PLAIN_C51 = dict(  # without what only bsuite's fast preset needs
    novelty_bonus=0.0, n_atoms=21, v_max=1.0, slow_down_every=0, decay_updates=0, target_network_frequency=64,
)
PAPER_GAMES = dict(
    n_atoms=51, v_min=-10.0, v_max=10.0, learning_rate=2.5e-4, adam_eps=3.125e-4, epsilon_decay="linear",
    eval_epsilon=0.001, start_e=1.0, end_e=0.01,
)
SUITES: dict[str, dict[str, Any]] = {
    "bsuite": {},
    "gymnasium": PLAIN_C51 | dict(total_timesteps=100_000, eval_every=10_000, frame_stack=1, convs="auto"),
    "minatar": PLAIN_C51 | dict(
        total_timesteps=500_000, eval_every=100_000, convs="16x3", hidden="128", frame_stack=1,
        sticky_actions="0.1", buffer_size=100_000, learning_starts=5_000, exploration_steps=100_000,
        train_frequency=16, target_network_frequency=1_000, learning_rate=1e-3, adam_eps=3.125e-4, eval_epsilon=0.001,
    ),
    "minigrid": PLAIN_C51 | dict(
        total_timesteps=200_000, eval_every=20_000, convs="16x3,16x2,16x2", hidden="64",
        buffer_size=100_000, learning_starts=1_000, exploration_steps=50_000, learning_rate=1e-3, adam_eps=1e-4,
        eval_epsilon=0.01, frame_stack=1,
    ),
    "atari": PLAIN_C51 | PAPER_GAMES | dict(  # an agent step is four environment steps
        total_timesteps=4_000_000, eval_every=1_000_000, convs="32x8/4,64x4/2,64x3", hidden="512",
        frame_stack=4, clip_rewards=True, adaptive_support=False, buffer_size=100_000, learning_starts=80_000,
        exploration_steps=1_000_000, train_frequency=16, target_network_frequency=8_000, log_every=20_000,
    ),
}
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(adaptive_support=False, n_step=1, train_frequency=1, threads=0),
    "debug": dict(
        total_timesteps=1200, learning_starts=200, train_frequency=2, eval_every=600, log_every=200, hidden="16,16",
        num_eval_episodes=1, batch_size=8, buffer_size=1000, probe_size=32,
    ),
}
FAST: dict[str, dict[str, Any]] = {  # bsuite rewards haste, but elsewhere an agent must keep what it has learned
    "gymnasium": dict(
        hidden="128,128", n_atoms=51, double_q=True, learning_rate=5e-4, batch_size=128, buffer_size=100_000,
        learning_starts=1_000, target_network_frequency=500, end_e=0.05, exploration_steps=10_000,
        epsilon_decay="linear",
    ),
}
PAPER: dict[str, dict[str, Any]] = {
    "bsuite": PLAIN_C51 | dict(
        n_atoms=9, learning_rate=1e-3, adam_eps=1e-8, start_e=0.05, end_e=0.05, target_network_frequency=4,
        frame_stack=1,
    ),
    "gymnasium": dict(
        total_timesteps=500_000, hidden="128,128,128", n_atoms=51, v_min=-100.0, v_max=100.0, learning_rate=1e-3,
        adam_eps=1e-8, train_frequency=4, target_network_frequency=2_048,
    ),
    "minatar": PAPER_GAMES | dict(total_timesteps=5_000_000, eval_every=250_000, exploration_steps=250_000),
    "atari": dict(
        total_timesteps=200_000_000, buffer_size=1_000_000, learning_starts=200_000, exploration_steps=4_000_000,
        train_frequency=16, target_network_frequency=40_000,
    ),
}
# fmt: on


def preset_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the preset, the task and the other settings that were given."""
    preset, family = given.get("preset", Args.preset), suite(given.get("env_id", Args.env_id))
    defaults = SUITES[family] | PRESETS[preset] | dict(fast=FAST, paper=PAPER).get(preset, {}).get(family, {})
    if given.keys() & {"v_min", "v_max"} and given.get("agent") != "dqn":
        defaults["adaptive_support"] = False
    if given.get("ensemble_size", 1) > 1 or given.get("prior_scale") or given.get("dropout"):
        defaults["novelty_bonus"] = 0.0  # or they would get the credit for what it finds
    return defaults


# ---- Networks ----
# N agents with M ensemble members each make G = N * M independent networks, which run as one. B is the batch, K the
# frame stack, A the number of actions, and Z the number of atoms, which is 1 for DQN. Activations are [G, B, ...].
# An observation is a dict of an "image", [N, B, K, C, H, W], or a "vector", [N, B, K, D], or both.

AGENT_STREAM = 2


class Generators(list[np.random.Generator]):
    """One for each agent, so that its random numbers do not depend on the others."""

    def __init__(self, ids: list[str], args: Args, stream: int) -> None:
        super().__init__(np.random.default_rng(seed_of(args, env_id, stream)) for env_id in ids)

    def state_dict(self) -> dict[int, Any]:
        return {place: rng.bit_generator.state for place, rng in enumerate(self)}

    def load_state_dict(self, saved: dict[int, Any]) -> None:
        self[:] = [np.random.default_rng() for _ in saved]
        for place, state in saved.items():
            self[place].bit_generator.state = state


def xavier(rngs: Generators, members: int, inputs: list[int], outputs: int, taps: int = 1) -> Tensor:
    """[G, inputs, outputs * taps]. Each agent has its own number of inputs, and the weights of padding are zero."""
    weights = torch.zeros(len(rngs), members, max(inputs), outputs * taps)
    for weight, rng, size in zip(weights, rngs, inputs, strict=True):
        bound = math.sqrt(6 / ((size + outputs) * taps))
        weight[:, :size] = torch.from_numpy(rng.uniform(-bound, bound, (members, size, outputs * taps)))
    return weights.flatten(0, 1)


def per_network(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def matrix_product(x: Tensor, weight: Tensor) -> Tensor:
    """[G, B, inputs] times [G, inputs, outputs]. Integers, [G, B, K], are the places of ones, and pick rows."""
    if x.is_floating_point():
        return x.bmm(weight)
    count, rows, _ = weight.shape
    offsets = torch.arange(0, count * rows, rows, device=x.device)
    return F.embedding(x + per_network(offsets, x), weight.flatten(0, 1)).sum(2)


class Dense(nn.Module):
    """An affine map for each network. It can track its spectral norm, which is the most that it stretches any input."""

    NOT_SAVED = ("args",)
    tracked = normalised = False

    def __init__(self, weight: Tensor, input_shape: tuple[int, ...], output_shape: tuple[int, ...], args: Args) -> None:
        super().__init__()
        self.args = args
        self.input_shape = input_shape
        self.output_shape = output_shape
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(len(weight), 1, output_shape[0], *[1] * len(output_shape[1:])))

    def product(self, x: Tensor) -> Tensor:
        return matrix_product(x, self.weight)

    def transposed_product(self, y: Tensor) -> Tensor:
        return y.bmm(self.weight.mT)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(2)
        if not self.normalised:
            return self.bias.baddbmm(x, self.weight) if x.is_floating_point() else self.product(x) + self.bias
        # The same number as `self.norm`, but with a gradient.
        norm = (self.product(self.top_input) * self.top_output).sum((1, 2)) if torch.is_grad_enabled() else self.norm
        return self.product(x) / per_network(self.excess(norm), x) + self.bias

    def excess(self, norm: Tensor) -> Tensor:
        return (norm / self.args.lipschitz_k).clamp(min=1.0 if self.args.leave_smaller else 1e-12)

    def track(self, normalise: bool) -> None:
        self.tracked = True
        self.normalised = normalise
        self.top_input = nn.Buffer(torch.zeros(len(self.weight), 1, *self.input_shape))
        self.top_output = nn.Buffer(torch.ones(len(self.weight), 1, *self.output_shape))
        self.norm = nn.Buffer(torch.ones(len(self.weight)))
        for _ in range(100):
            self.power_iteration()

    @torch.no_grad()
    def power_iteration(self) -> None:
        self.top_input.copy_(F.normalize(self.transposed_product(self.top_output).flatten(1)).view_as(self.top_input))
        stretched = self.product(self.top_input)
        self.norm.copy_(stretched.flatten(1).norm(dim=1).clamp(min=1e-12))
        self.top_output.copy_(stretched / per_network(self.norm, stretched))


class Conv(Dense):
    """Its norm is that of the whole operator on an image, not of the reshaped kernel, and takes no gradient."""

    stride = 1

    def grouped(self, convolve: Callable[..., Tensor], images: Tensor) -> Tensor:
        """Each network is a group of channels."""
        outputs = convolve(images.transpose(0, 1).flatten(1, 2), self.weight.flatten(0, 1), groups=len(images))
        return outputs.unflatten(1, (len(images), -1)).transpose(0, 1)

    def product(self, x: Tensor) -> Tensor:
        return self.grouped(partial(F.conv2d, stride=self.stride), x)

    def transposed_product(self, y: Tensor) -> Tensor:
        unseen = [(side - self.weight.shape[-1]) % self.stride for side in self.input_shape[1:]]
        return self.grouped(partial(F.conv_transpose2d, stride=self.stride, output_padding=unseen), y)

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x)
        return (y / per_network(self.excess(self.norm), y) if self.normalised else y) + self.bias


def layer_sizes(text: str, pattern: str, usage: str) -> list[list[int]]:
    matches = [re.fullmatch(pattern, part.strip()) for part in text.split(",") if part.strip()]
    sizes = [[int(number) for number in match.groups("1")] if match else [0] for match in matches]
    if not all(0 < number <= 10**9 for numbers in sizes for number in numbers):
        raise UserError(f"cannot take {text!r} as sizes: write it as in {usage}")
    return sizes


def tracked_layers(spec: str | None, count: int) -> dict[int, bool]:
    """Whether each layer that --spectral-norm names is normalised. An empty string tracks them all."""
    if spec in ("full", "fullL", ""):
        return dict.fromkeys(range(count), spec == "full")
    layers: dict[int, bool] = {}
    for part in spec.split(",") if spec else ():
        match = re.fullmatch(r"(-?\d+)(L?)", part.strip())
        if not match or not -count <= int(match[1]) < count or int(match[1]) % count in layers:
            raise UserError(f"--spectral-norm cannot take {part!r}: name each layer once, from -{count} to -1, or full")
        layers[int(match[1]) % count] = not match[2]
    return layers


class Network(nn.Module):
    def __init__(self, envs: list[Any], rngs: Generators, args: Args) -> None:
        super().__init__()
        self.members = args.ensemble_size
        self.num_actions = int(envs[0].action_space.n)
        self.pixel_range = games.pixel_range(envs[0])
        convs = args.convs.replace("auto", "16x4/2,32x3/2,32x3/2" if isinstance(envs[0], Pixels) else "")
        image = envs[0].observation_space.get("image")
        if image is None and (convs or args.random_shift):
            raise UserError(f"{args.env_id} does not give images: drop --convs and --random-shift")
        # The only sizes that differ between agents.
        inputs = [args.frame_stack * sum(math.prod(x.shape) for x in env.observation_space.values()) for env in envs]
        self.num_inputs = max(inputs)
        self.image_shape = shape = () if image is None else (args.frame_stack * image.shape[0], *image.shape[1:])
        self.num_beside = inputs[0] - math.prod(shape) if convs else 0  # numbers that go round the convolutions
        self.layers: Any = nn.ModuleList()
        for filters, kernel, stride in layer_sizes(convs, r"(\d+)x(\d+)(?:/(\d+))?", "--convs 32x8/4,64x3"):
            if kernel > min(shape[1:]):
                raise UserError(f"a kernel of {kernel} does not fit on {shape[1:]} cells: change --convs")
            weight = xavier(rngs, self.members, [filters] * len(rngs), shape[0], taps=kernel**2)
            output_shape = (filters, *((side - kernel) // stride + 1 for side in shape[1:]))
            conv = Conv(weight.unflatten(2, (-1, kernel, kernel)), shape, output_shape, args)
            conv.stride = stride
            self.layers.append(conv)
            shape = output_shape
            inputs = [math.prod(shape) + self.num_beside] * len(rngs)
        self.num_convs = len(self.layers)
        outputs = self.num_actions * (args.n_atoms if args.agent == "c51" else 1)
        for (width,) in [*layer_sizes(args.hidden, r"(\d+)", "--hidden 64,64"), [outputs]]:
            self.layers.append(Dense(xavier(rngs, self.members, inputs, width), (max(inputs),), (width,), args))
            inputs = [width] * len(rngs)

    def prepare(self, obs: Obs) -> Tensor:
        """The network's input, [N, B, ...]. With a vector beside an image, it is flat."""
        if "image" in obs:
            images = obs["image"].flatten(2, 3) / self.pixel_range
            return torch.cat([images.flatten(2), obs["vector"].flatten(2)], 2) if "vector" in obs else images
        vectors = obs["vector"]
        if vectors.is_floating_point():
            return vectors.mT.flatten(2)  # frames vary fastest, which leaves all the padding at the end
        return vectors[..., 0] * vectors.shape[2] + torch.arange(vectors.shape[2], device=vectors.device)

    def forward(self, x: Tensor, masks: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The outputs, [N, M, B, A, Z], and the last hidden layer. Dropout has a mask for each hidden one, or none."""
        *hidden, last = self.layers
        count = x.shape[0]
        x = x.repeat_interleave(self.members, 0) if self.members > 1 else x
        if self.num_beside:
            x, vectors = x[..., : -self.num_beside].unflatten(2, self.image_shape), x[..., -self.num_beside :]
        for number, layer in enumerate(hidden):
            x = layer.forward(x).relu()  # on networks this small, a module's __call__ costs as much as a layer
            x = x * masks[number] if masks else x
            if self.num_beside and number == self.num_convs - 1:
                x = torch.cat([x.flatten(2), vectors], 2)
        return last.forward(x).view(count, self.members, x.shape[1], self.num_actions, -1), x


class Novelty(nn.Module):
    """How little each action has been tried, from 0 to 1: about 1 / (1 + tries) ** 2.

    Tries are counted for each input that is not zero, so it soon vanishes unless the inputs are sparse.
    """

    def __init__(self, count: int, inputs: int, num_actions: int) -> None:
        super().__init__()
        self.squares = nn.Buffer(torch.full((count, inputs, num_actions), 1e-6))  # of each input, summed over the tries
        self.peak = nn.Buffer(torch.zeros(count))  # the highest novelty in the last batch

    def forward(self, x: Tensor) -> Tensor:
        """The network's input, [N, B, ...], to [N, 1, B, A]."""
        x = x.flatten(2)
        active: Any = x.shape[2]
        if x.is_floating_point():
            active = x.count_nonzero(2)[..., None].clamp(min=1)
            x = x.square()
        rarity = matrix_product(x, 1 / self.squares) / active  # the mean of 1 / tries
        return (rarity / (1 + rarity)).square()[:, None]

    def record(self, x: Tensor, actions: Tensor) -> None:
        """One try for each agent: [N, 1, ...] and [N]."""
        x, chosen = x.flatten(1)[..., None], F.one_hot(actions, self.squares.shape[2])[:, None].float()
        if x.is_floating_point():
            self.squares.addcmul_(x.square(), chosen)
        else:
            self.squares.scatter_add_(1, *torch.broadcast_tensors(x, chosen))


# ---- Formulas ----


def project(probabilities: Tensor, values: Tensor, v_min: float, v_max: float) -> Tensor:
    """Splits the mass at each value between the two atoms around it. The tensors are [..., Z]."""
    count = probabilities.shape[-1]
    position = ((values - v_min) * ((count - 1) / (v_max - v_min))).clamp(0, count - 1)
    # With the upper atom always one above the lower, a value exactly on an atom is no special case.
    lower = position.nan_to_num().floor().clamp(max=count - 2)
    upper_mass, index = probabilities * (position - lower), lower.long().expand_as(probabilities)
    projected = torch.zeros_like(probabilities).scatter_add_(-1, index, probabilities - upper_mass)
    projected[..., 1:].scatter_add_(-1, index, upper_mass)
    return projected


def pick(outputs: Tensor, action: Tensor) -> Tensor:
    """[N, M, B, A, Z] and [N, M or 1, B] to [N, M, B, Z]."""
    return outputs.gather(3, action[..., None, None].expand(*outputs.shape[:3], 1, outputs.shape[4])).squeeze(3)


def vote(values: Tensor) -> Tensor:
    """[N, M, A] to [N]. The mean value breaks a tie."""
    votes = (values == values.amax(2, keepdim=True)).sum(1)
    return values.mean(1).where(votes == votes.amax(1, keepdim=True), -math.inf).argmax(1)


def bald(probabilities: Tensor) -> Tensor:
    """How much of the uncertainty comes from disagreement: [N, samples, B, Z] to [N, B]."""
    return torch.special.entr(probabilities.mean(1)).sum(-1) - torch.special.entr(probabilities).sum(-1).mean(1)


def effective_rank(features: Tensor) -> Tensor:
    """The fewest singular values that make 99% of their sum, [G, B, D] to [G]. Dead features give 0."""
    values = torch.linalg.svdvals(features.cpu())  # mps has no SVD
    return (values.cumsum(-1) - values < 0.99 * values.sum(-1, keepdim=True)).sum(-1)


def shift(images: Tensor, draws: Tensor, most: int) -> Tensor:
    """Moves each stack, [N, B, K, C, H, W], and repeats its border. The draws are [N, B, 2], in [0, 1)."""
    offsets = (draws * (2 * most + 1)).long() - most
    for axis, offset in zip((4, 5), offsets.unbind(-1), strict=True):
        side = images.shape[axis]
        source = (offset[..., None] + torch.arange(side, device=images.device)).clamp(0, side - 1)
        images = images.take_along_dim(source[:, :, None, None].unsqueeze(9 - axis), axis)
    return images


def epsilon(args: Args, step: int) -> float:
    progress = min(1, max(0, step - args.learning_starts) / max(1, args.exploration_steps - args.learning_starts))
    if args.epsilon_decay == "geometric":
        return args.start_e ** (1 - progress) * args.end_e**progress
    return args.start_e + progress * (args.end_e - args.start_e)


class ReturnRange:
    """For each id, the largest sum of rewards over any stretch of an episode so far, of either sign.

    Older rewards decay by gamma. That stands in for the largest return, and needs no wait for the episode's end.
    """

    def __init__(self, count: int) -> None:
        self.sums = np.zeros((2, count))
        self.largest = np.full(count, 1e-12)

    def observe(self, reward: np.ndarray, ended: np.ndarray, gamma: float) -> None:
        self.sums = np.maximum(0, gamma * self.sums + (reward, -reward))
        self.largest = np.maximum(self.largest, np.maximum(*self.sums))
        self.sums *= ~ended

    def state_dict(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in vars(self).items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update({name: np.array(values) for name, values in saved.items()})


# ---- Replay ----


class Batch(NamedTuple):
    obs: Obs
    action: Tensor  # [N, B]
    reward: Tensor  # [N, B], the discounted sum over up to n steps
    discount: Tensor  # [N, B], the weight of next_obs's value: gamma ** steps, or 0 after a terminal
    next_obs: Obs  # it means nothing after a terminal
    weight: Tensor  # [N, M, B]: the stored mask, times the correction for prioritised sampling
    rows: Tensor  # [N, B]


class StackReplay(Replay):
    """A row holds one step of every agent, and each agent samples only its own.

    Nothing bootstraps from a terminal observation, so its row holds the next episode's first one instead. That keeps
    agents in step however their episodes end. A time limit needs a row more, from `start_episodes`, for all of them.
    """

    def __init__(self, first: Frames, args: Args, device: torch.device) -> None:
        self.count = len(next(iter(first.values())))
        kinds = dict(action=torch.int64, reward=torch.float32, terminated=torch.bool, history=torch.int32)
        columns: Layout = {name: ((self.count,), dtype) for name, dtype in kinds.items()}
        columns["mask"] = ((self.count, args.ensemble_size), torch.bool)
        example = {key: torch.tensor(part) for key, part in first.items()}
        sampling: Any = dict(stack=args.frame_stack, n_step=args.n_step, gamma=args.gamma, other_columns=columns)
        super().__init__(args.buffer_size, example, 0, device=device, replay_device=args.replay_device, **sampling)
        self.exponent = 0 if args.priority == "uniform" else args.priority_exponent
        self.priorities = torch.ones(self.count, self.capacity if self.exponent else 0, device=self.device)
        self.top_priority = torch.ones(self.count, device=self.device)
        self.start_episodes(first)

    def start_episodes(self, obs: Frames) -> None:
        self.age = 0
        self.write(**obs, action=0, reward=0.0, terminated=False, history=0, mask=False, age=0)

    def add_steps(self, next_obs: Frames, **row: np.ndarray) -> None:
        """Also takes `action`, `reward`, `terminated`, the steps of each episode's `history`, and members' `mask`."""
        if self.exponent:
            self.priorities[:, self.num_rows % self.capacity] = self.top_priority
        self.age += 1
        self.write(**next_obs, **row, age=self.age)

    def slots(self, agents: Tensor, rows: Tensor) -> Tensor:
        """Where `take` finds those agents' entries in their rows, [N, ...]."""
        return per_network(agents, rows).add(rows % self.capacity, alpha=self.count)

    def take(self, name: str, slots: Tensor) -> Tensor:
        column = self.columns[name]
        if column.ndim == 2:
            return column.view(-1)[slots]
        return column.flatten(0, 1).index_select(0, slots.flatten()).view(*slots.shape, *column.shape[2:])

    def frames(self, agents: Tensor, rows: Tensor) -> Obs:
        rows = rows[..., None]
        if self.stack > 1:
            rows = rows - self.back.minimum(self.take("history", self.slots(agents, rows)))
        slots = self.slots(agents, rows)
        return {key: self.take(key, slots) for key in self.obs_keys}

    def choose(self, agents: Tensor, draws: Tensor, beta: float | None) -> tuple[Tensor, Tensor]:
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

    def look_ahead(self, agents: Tensor, first: Tensor, one_step: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The n-step rewards, the discounts and the last rows."""
        rows = (first[..., None] + self.ahead).clamp(max=self.num_rows - 1)  # [N, B, n]
        age, slots = self.read("age", rows), self.slots(agents, rows)
        terminated = self.take("terminated", slots)
        follows = age - self.ahead == age[..., :1]  # false past a time limit, and past the newest row
        follows &= terminated.cumsum(-1) == terminated  # and past a terminal
        if one_step is not None:
            follows[..., 1:] &= ~send(one_step, self.device)[:, None, None]
        steps, reward = follows.sum(-1), self.take("reward", slots).where(follows, 0.0) @ self.discounts[:-1]
        return reward, self.discounts[steps] * ~(terminated & follows).any(-1), first + steps - 1

    def sample_each(
        self, live: list[int], draws: Tensor, beta: float | None = None, one_step: Tensor | None = None
    ) -> Batch:
        """Turns random numbers in [0, 1), [N, B], into transitions of those agents. With no beta, they are uniform.

        The agents that are marked in `one_step`, [N], get returns of one step instead of n.
        """
        agents = send(torch.from_numpy(np.array(live)), self.device)
        first, weight = self.choose(agents, send(draws, self.device), beta)
        slots = self.slots(agents, first)
        if self.ahead.shape == (1,):  # the same as looking ahead, and a tenth off a small update
            reward, last = self.take("reward", slots), first
            discount = self.discounts[1] * ~self.take("terminated", slots)
        else:
            reward, discount, last = self.look_ahead(agents, first, one_step)
        obs, next_obs = self.frames(agents, first - 1), self.frames(agents, last)
        weight = self.take("mask", slots).mT * weight[:, None]
        return self.deliver(Batch(obs, self.take("action", slots), reward, discount, next_obs, weight, first))

    def prioritise(self, live: list[int], rows: Tensor, errors: Tensor) -> None:
        """Rows and errors are [N, B]. A row that was drawn twice keeps the larger priority."""
        agents, rows, errors = (send(x, self.device) for x in (torch.tensor(live), rows, errors))
        priorities = (errors.clamp(min=0) + 1e-7) ** self.exponent
        slots = agents[:, None] * self.capacity + rows % self.capacity
        self.priorities.view(-1).scatter_reduce_(0, slots.flatten(), priorities.flatten(), "amax", include_self=False)
        self.top_priority[agents] = self.top_priority[agents].maximum(priorities.amax(1))

    def save(self, folder: Path) -> dict[str, Any]:
        """Priorities change all the time, so they are not in the chunks."""
        return super().save(folder) | dict(priorities=self.priorities, top_priority=self.top_priority)

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        super().load(folder, saved)
        self.priorities.copy_(saved["priorities"])
        self.top_priority.copy_(saved["top_priority"])


# ---- Agent ----


def by_agent(tensor: Tensor, count: int) -> Tensor:
    return tensor.detach().unflatten(0, (count, -1))


class Agent(nn.Module):
    """A stack of agents. They share no weight, statistic or random number, so each learns as it would alone.

    A checkpoint holds every network, buffer, optimiser and number that is an attribute, and refuses other kinds.
    """

    NOT_SAVED = ("args", "device", "at_last_exit")

    def __init__(self, ids: list[str], envs: list[Any], args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.device = device
        self.count = len(ids)
        self.live = list(range(len(ids)))  # the places of the agents that have not left
        self.at_last_exit: dict[str, Tensor] = {}  # the weights of all the agents, from when one last left
        self.rngs = Generators(ids, args, AGENT_STREAM)
        self.online = Network(envs, self.rngs, args)
        self.prior = Network(envs, self.rngs, args).requires_grad_(False) if args.prior_scale else None
        sizes = (len(ids), self.online.num_inputs, self.online.num_actions)
        self.novelty = Novelty(*sizes) if args.novelty_bonus else None
        tracked = tracked_layers(args.spectral_norm, len(self.online.layers))
        if args.divide_by_norm != "nothing" and all(tracked.values()):
            raise UserError("--divide-by-norm needs layers that are only tracked, as in --spectral-norm -2L")
        for number, normalise in tracked.items():
            self.online.layers[number].track(normalise)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.atoms = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms), persistent=False)
        self.range = ReturnRange(len(ids))
        self.unit = nn.Buffer(torch.ones(len(ids)))  # the return that a value of 1 stands for
        self.leader = nn.Buffer(torch.zeros(len(ids), dtype=torch.int64))  # the member that acts in this episode
        self.choose_leaders(self.live)
        self.to(device)  # a network that is added below this line needs its own .to(device)

        self.optimizer = torch.optim.Adam(self.online.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        target, online = (list(network.state_dict(keep_vars=True).values()) for network in (self.target, self.online))
        self.copy_to_target = partial(torch._foreach_copy_, target, online)
        if args.compile:
            torch.compiler.reset()  # a sweep has more shapes than the compiler will keep
            vars(self)["loss"] = torch.compile(self.loss, mode="reduce-overhead", fullgraph=True)

    def draw(self, *shape: int, device: torch.device | None = None) -> Tensor:
        """Random numbers in [0, 1), [N, *shape]."""
        draws = torch.from_numpy(np.array([rng.random(shape, np.float32) for rng in self.rngs]))
        return send(draws, device or self.device)

    def dropout_masks(self, batch_size: int) -> list[Tensor]:
        """Convolutions drop whole channels."""
        rate, members = self.args.dropout, self.args.ensemble_size
        shapes = [layer.bias.shape[2:] for layer in self.online.layers][:-1] if rate else []
        return [(self.draw(members, batch_size, *shape).flatten(0, 1) >= rate) / (1 - rate) for shape in shapes]

    def choose_leaders(self, agents: list[int]) -> None:
        for place in map(self.live.index, agents if self.args.ensemble_size > 1 else ()):
            self.leader[place].fill_(int(self.rngs[place].integers(self.args.ensemble_size)))

    def outputs(self, network: Network, x: Tensor, masks: list[Tensor]) -> Tensor:
        """Logits, or for DQN values: [N, M, B, A, Z]."""
        outputs = network.forward(x, masks)[0]
        return outputs if self.prior is None else outputs + self.args.prior_scale * self.prior(x, [])[0]

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.atoms if self.args.agent == "c51" else outputs.squeeze(-1)

    def choose(self, x: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """From one input for each agent to its best action, [N], and its members' values, [N, M, A]."""
        values = self.values(self.outputs(self.online, x, self.dropout_masks(1) if explore else []))
        if explore and self.novelty:
            values += self.args.novelty_bonus * self.novelty(x)
        values = values[:, :, 0]
        if self.args.ensemble_size == 1 or (explore and self.args.ensemble_policy == "sample"):
            return values.argmax(2).gather(1, self.leader[:, None])[:, 0], values
        return vote(values), values

    def forward(self, obs: Tensor, vector: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The exported policy: from images or states, [1, K, ...], to the best action and the expected returns."""
        parts = {"image" if obs.ndim == 5 else "vector": obs[None]} | (
            {} if vector is None else {"vector": vector[None]}
        )
        best, values = self.choose(self.online.prepare(parts), explore=False)
        return best, values.mean(1) * self.unit

    @torch.inference_mode()
    def act(self, frames: Frames, explore: bool, chance: float) -> np.ndarray:
        """The frames of every id to its action, which is random with this chance, and 0 if its agent has left."""
        obs = {key: torch.from_numpy(stacks[self.live, None]) for key, stacks in frames.items()}
        x = self.online.prepare(send(obs, self.device))
        chosen = self.choose(x, explore)[0].numpy(force=True)
        for place, rng in enumerate(self.rngs):
            if rng.random() < chance:
                chosen[place] = rng.integers(self.online.num_actions)
        if explore and self.novelty:
            self.novelty.record(x, send(torch.from_numpy(chosen), self.device))
        actions = np.zeros(self.count, np.int64)
        actions[self.live] = chosen
        return actions

    def augmented(self, obs: Obs, draws: Tensor) -> Obs:
        return obs | {"image": shift(obs["image"], draws, self.args.random_shift)}

    def loss(self, batch: Batch, masks: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Also returns each transition's error, [N, M, B], and the outputs for its action, [N, M, B, Z]."""
        args, x, next_x = self.args, self.online.prepare(batch.obs), self.online.prepare(batch.next_obs)
        with torch.no_grad():
            next_outputs = self.outputs(self.target, next_x, [])
            next_values = self.values(self.outputs(self.online, next_x, []) if args.double_q else next_outputs)
            reward, discount = (batch.reward / self.unit[:, None])[:, None, :, None], batch.discount[:, None, :, None]
            if self.novelty:  # the bonus is part of the next action's value, so it draws the agent from afar
                novelty = self.novelty(next_x)
                self.novelty.peak.copy_(novelty.amax((1, 2, 3)))
                bonus = args.novelty_bonus * novelty
                next_values = next_values + bonus
                reward = reward + discount * bonus.take_along_dim(next_values.argmax(-1, keepdim=True), 3)
            next_outputs = pick(next_outputs, next_values.argmax(-1))
        outputs = pick(self.outputs(self.online, x, masks), batch.action[:, None])
        if args.agent == "c51":
            target = project(next_outputs.softmax(-1), reward + discount * self.atoms, args.v_min, args.v_max)
            errors = losses = -(target * outputs.log_softmax(-1)).sum(-1)
        else:
            errors = (outputs - (reward + discount * next_outputs)).abs().squeeze(-1)
            losses = errors.square()
        # A sum over networks, so that no gradient depends on how many there are.
        return (losses * batch.weight).mean(-1).sum(), errors.detach(), outputs.detach()

    def descend(self, loss: Tensor) -> None:
        """One step of `optimizer`. Only its own weights get a gradient, and none is kept."""
        weights = [w for group in self.optimizer.param_groups for w in group["params"] if w.requires_grad]
        loss.backward(inputs=weights)
        tracked, before = [layer for layer in self.online.layers if layer.tracked], {}
        for layer in tracked:
            if not layer.normalised and self.args.divide_by_norm == "gradient":
                layer.weight.grad /= per_network(layer.excess(layer.norm), layer.weight)
            if not layer.normalised and self.args.divide_by_norm == "learning_rate":
                before[layer] = layer.weight.detach().clone()
        self.optimizer.step()
        for weight in weights:
            weight.grad = None
        for layer, start in before.items():  # Adam has one rate for all networks, so part of each step is undone
            layer.weight.data.lerp_(start, per_network(1 - 1 / layer.excess(layer.norm).clamp(min=1), start))
        for layer in tracked:
            layer.power_iteration()

    @torch.no_grad()
    def priorities(self, batch: Batch, errors: Tensor, outputs: Tensor) -> Tensor:
        """[N, B]"""
        if self.args.priority == "loss":
            return errors.mean(1)
        if self.args.dropout:  # ten passes stand in for an ensemble
            x = self.online.prepare(batch.obs)
            passes = [self.outputs(self.online, x, self.dropout_masks(x.shape[1])) for _ in range(10)]
            outputs = pick(torch.cat(passes, dim=1), batch.action[:, None])
        return bald(outputs.softmax(-1)) if self.args.priority == "bald" else self.values(outputs).var(1)

    def update(self, replay: StackReplay, step: int, number: int) -> dict[str, Tensor]:
        """One step for every agent. Whatever is put into `metrics` is logged."""
        args, size = self.args, self.args.batch_size
        if args.adaptive_support:
            self.unit.copy_(send(torch.from_numpy(self.range.largest[self.live]).float(), self.device))
        beta = min(1, 0.4 + 0.6 * step / args.priority_beta_steps)
        # A longer return follows old actions, which passed by what is now worth trying.
        one_step = self.novelty.peak > 1e-3 if self.novelty else None
        batch = replay.sample_each(self.live, self.draw(size, device=replay.device), beta, one_step)
        if args.random_shift:
            obs, next_obs = (self.augmented(x, self.draw(size, 2)) for x in (batch.obs, batch.next_obs))
            batch = batch._replace(obs=obs, next_obs=next_obs)
        if args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        loss, errors, outputs = self.loss(batch, self.dropout_masks(size))
        if args.priority != "uniform":
            replay.prioritise(self.live, batch.rows, self.priorities(batch, errors, outputs))
        self.descend(loss)
        for group in self.optimizer.param_groups if args.decay_updates else ():
            group["lr"] *= math.sqrt(1 - 1 / (args.decay_updates + number + 1))
        metrics = dict(loss=loss.detach() / (len(self.live) * args.ensemble_size))
        if one_step is not None:
            metrics["one_step_share"] = one_step.float().mean()
        if number % max(1, args.target_network_frequency // args.train_frequency) == 0:
            with torch.no_grad():
                self.copy_to_target()
        return {f"losses/{name}": value for name, value in metrics.items()}

    def probe(self, replay: StackReplay) -> dict[str, Tensor]:
        """Diagnostics, as means over the stack. They take evenly spaced states, and so no random numbers."""
        spaced = torch.arange(self.args.probe_size).expand(len(self.live), -1) / self.args.probe_size
        x, layers = self.online.prepare(replay.sample_each(self.live, spaced).obs), self.online.layers
        if not x.is_floating_point():
            x = torch.zeros(*x.shape[:2], self.online.num_inputs, device=x.device).scatter_(2, x, 1.0)
        values = self.values(self.outputs(self.online, x.requires_grad_(), [])).mean(1).amax(-1) * self.unit[:, None]
        slopes = torch.autograd.grad(values.sum(), x)[0].flatten(2).norm(dim=2)  # [N, B]
        with torch.no_grad():
            features = self.online(x, [])[1].flatten(2)
        metrics = {f"probes/norm_{n - len(layers)}": layer.norm for n, layer in enumerate(layers) if layer.tracked}
        metrics |= {"losses/q_values": values, "charts/value_unit": self.unit}
        metrics |= {"probes/jacobian_norm": slopes, "probes/jacobian_norm_max": slopes.amax(1)}
        metrics |= {"probes/feature_rank": effective_rank(features.nan_to_num()).to(slopes)}
        return {tag: value.detach().mean() for tag, value in metrics.items()}

    def keep(self, live: list[int]) -> None:
        """Lets the other agents leave: their rows are cut from every weight, buffer and optimiser."""
        self.at_last_exit = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        for name, tensor in super().state_dict(keep_vars=True).items():
            tensor.grad = None
            tensor.data = by_agent(self.at_last_exit[name], self.count)[live].flatten(0, 1)
        places = [self.live.index(agent) for agent in live]
        attributes = [value for module in self.modules() for value in vars(module).values()]
        for optimizer in (value for value in attributes if isinstance(value, torch.optim.Optimizer)):
            for moment in (value for state in optimizer.state.values() for value in state.values()):
                if isinstance(moment, Tensor) and moment.ndim:
                    moment.data = by_agent(moment, len(self.live))[places].flatten(0, 1)
        self.rngs[:] = [self.rngs[place] for place in places]
        self.live = live
        vars(self).pop("loss", None)  # or every agent that leaves would cost a compilation

    def state_dict(self, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        """The weights of all the agents, with those that have left."""
        weights = super().state_dict(**options)
        for name, whole in self.at_last_exit.items():
            by_agent(whole, self.count)[self.live] = by_agent(weights[name], len(self.live))
            weights[name] = whole
        return weights


# ---- Training ----


@dataclass
class Progress:
    """The loop's variables. A checkpoint holds these, and no local one."""

    step: int = 0  # of one agent in each stack so far
    stack: int = 0  # the number of the experiment
    is_last: bool = True
    stack_step: int = 0
    all_left: bool = False
    updates: int = 0
    updates_owed: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    score: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    best_return: float = -math.inf

    def stack_is_done(self, args: Args) -> bool:
        return self.all_left or self.stack_step >= args.total_timesteps

    def finished(self, args: Args) -> bool:
        return self.is_last and self.stack_is_done(args)


def make_stack(ids: list[str], args: Args, device: torch.device) -> tuple[Envs, Agent, StackReplay]:
    envs = make_envs(ids, args, TRAIN_STREAM, games.sticky_chance(args, 0))
    agent = Agent(ids, envs.each, args, device)
    if len(ids) > 1:  # what belongs to each agent grows with the stack
        whole = agent.state_dict()
        for name, alone in Agent(ids[:1], envs.each[:1], args, device).state_dict().items():
            if not alone.ndim or len(whole[name]) != len(ids) * len(alone):
                raise UserError(f"the agents would share {name}: use Dense or Conv, or give it a row for each agent")
    return envs, agent, StackReplay(envs.newest, args, device)


@calls.one_run_at_a_time
def train(args: Args, callback: Callback | None = None) -> dict[str, float]:
    """Train, or resume, one experiment after another. Returns the last evaluation, with the bsuite scores."""
    device, plan, repeat = set_up_torch(args), plan_stacks(args), games.steps_per_action(args)
    vet(args)
    if skipped := len(named_ids(args.env_id)) - sum(map(len, plan.values())):
        print(f"note: skipping {skipped} MNIST ids, so the score will be partial. To run them, {GIVE_MNIST}")
    print(
        f"{args.agent} explores with --novelty-bonus {args.novelty_bonus:g}"
    )  # easily taken for another idea's effect
    first = read_checkpoint(Path(args.run_dir or ""))["progress"]["stack"] if has_results(args.run_dir) else 0
    for ids in list(plan.values())[first + 1 :]:  # a stack that does not fit should not show hours into a sweep
        make_stack(ids, args, device)
    now = Progress(best_return=-math.inf if len(plan) == 1 else math.inf)  # a sweep keeps no best.pt
    with Run(args, callback) as run:
        for number, (name, ids) in list(enumerate(plan.items()))[first:]:
            envs, agent, replay = make_stack(ids, args, device)
            run.enter_context(envs)
            stores = {"episodes": envs, f"replay/{name}": replay}
            now = Progress(now.step, number, is_last=number == len(plan) - 1, best_return=now.best_return)
            if number > first:
                vars(run).update(agent=agent, now=now, stores=stores)
                for _ in CHECKPOINTS:  # so that neither needs an earlier replay
                    run.checkpoint()
            elif not run.start(agent, now, stores):  # which loads the checkpoint, if there is one
                return now.score
            for earlier in list(plan)[:number]:
                shutil.rmtree(run.dir / "replay" / earlier, ignore_errors=True)
            envs.record(run.dir)
            if not envs.repeated:
                replay.start_episodes(envs.newest)
            if len(agent.live) < len(ids):  # a checkpoint has the weights of all
                agent.keep(agent.live)
            period = 25 * envs.num_episodes if args.slow_down_every is None else args.slow_down_every or math.inf

            while not now.stack_is_done(args):
                with run.timing("collect"):
                    actions = agent.act(envs.frames, explore=True, chance=epsilon(args, now.stack_step))
                    reward, terminal, over = envs.step(agent.live, actions)
                    reward = reward.clip(-1, 1) if args.clip_rewards else reward
                    agent.range.observe(reward, terminal, args.gamma)  # values reach past a time limit, so sums do too
                    now.step += repeat
                    now.stack_step += repeat
                    mask = np.ones((len(ids), args.ensemble_size), bool)
                    if args.mask_probability < 1:
                        mask[agent.live] = [
                            rng.random(args.ensemble_size) < args.mask_probability for rng in agent.rngs
                        ]
                    ended, sticky = np.flatnonzero(over).tolist(), games.sticky_chance(args, now.step)
                    envs.restart([index for index in ended if terminal[index]], sticky)
                    row = dict(action=actions, reward=reward, terminated=terminal, history=envs.lengths, mask=mask)
                    replay.add_steps(envs.newest, **row)
                    if timed_out := [index for index in ended if not terminal[index]]:  # only in a stack of one
                        envs.restart(timed_out, sticky)
                        replay.start_episodes(envs.newest)
                    agent.choose_leaders(ended)

                with run.timing("update"):
                    if now.stack_step >= args.learning_starts:
                        now.updates_owed += repeat / (args.train_frequency * (1 + now.stack_step // period))
                    losses: dict[str, Tensor] = {}
                    while now.updates_owed >= 1:
                        losses |= agent.update(replay, now.stack_step, now.updates)
                        now.updates += 1
                        now.updates_owed -= 1
                    now.losses |= finite_floats(losses)

                if now.stack_step % args.log_every < repeat:
                    charts = {"charts/epsilon": epsilon(args, now.stack_step), "charts/sticky_probability": sticky}
                    charts |= {"charts/updates": now.updates} | envs.summary(repeat)
                    run.log(now.losses | finite_floats(agent.probe(replay)) | charts)
                    run.bar.total = now.step + envs.steps_to_come(now.stack_step)
                if leaving := envs.report(ended, run.dir / "bsuite"):
                    now.all_left = leaving == agent.live
                    if not now.all_left:
                        agent.keep([index for index in agent.live if index not in leaving])
                if now.stack_is_done(args) or (args.eval_every and now.stack_step % args.eval_every < repeat):
                    with run.timing("evaluate"):
                        state = dict(step=now.step, agent=agent.state_dict())
                        score = evaluate(args, ids, state, run.dir / "videos" / f"{now.step}.mp4")
                        if now.stack_is_done(args):
                            score |= score_folder(run.dir / "bsuite", named_ids(args.env_id), list(plan)[: number + 1])
                    if envs.has_pictures:
                        draws = torch.rand(1, 8, 3, generator=torch.Generator().manual_seed(0)).to(device)
                        images = agent.augmented(replay.sample_each([0], draws[..., 0]).obs, draws[..., 1:])["image"]
                        run.show("agent/augmented_observations", images[0, :, -1].expand(-1, 3, -1, -1))
                    run.record(score)
                    if len(plan) > 1 and now.stack_is_done(args):
                        tqdm.write(f"{name} scored {score.get(f'score/{name}', math.nan):.3f}")
                        run.save(f"weights/{name}.pt")
                run.safe_point()
            stores.clear()  # two replays may not fit side by side
            del replay
    return now.score


def evaluate(args: Args, ids: list[str], state: dict[str, Any], video: Path) -> dict[str, float]:
    """Plays greedily at every sticky chance in the schedule. The one at the weights' step gives the main score."""
    current, scores, frames = games.sticky_chance(args, state["step"]), {}, []
    for chance in sorted(set(games.sticky_schedule(args).values())):
        with own_random_numbers(args), make_envs(ids, args, EVAL_STREAM, chance) as envs:
            agent = Agent(ids, envs.each, replace(args, compile=False), chosen_device(args))
            load_weights(agent, state)
            agent.rngs = Generators(ids, args, EVAL_STREAM)
            while playing := np.flatnonzero(envs.episodes < args.num_eval_episodes).tolist():
                _, _, over = envs.step(playing, agent.act(envs.frames, explore=False, chance=args.eval_epsilon))
                if args.capture_video and chance == current and not envs.completed:
                    frames.append(games.video_frame(envs.each[0]))
                envs.restart(np.flatnonzero(over).tolist(), chance)
        returns, _, successes = map(list, zip(*envs.completed, strict=True))
        scores[chance] = summarise(returns, successes)
    if frames:
        write_video(video, frames, fps=envs.each[0].metadata.get("render_fps", 15))
    by_chance = {f"eval/return_sticky_{chance:g}": score["eval/episodic_return"] for chance, score in scores.items()}
    return scores[current] | (by_chance if len(scores) > 1 else {})


# ---- Environment ----


def make_envs(ids: list[str], args: Args, stream: int, sticky: float) -> Envs:
    if suite(args.env_id) == "bsuite":
        return BsuiteEnvs(ids, args, stream)
    return GymEnvs(wrapped(user_env(args), args), args, stream, sticky)


def user_env(args: Args) -> gym.Env:
    """As a trained policy expects it: with its own observations and actions, sticky, and for Atari preprocessed."""
    return games.open_game(args)


def wrapped(env: gym.Env, args: Args) -> gym.Env:
    """A trained policy applies the observation and action wrappers that are listed here."""
    senses = games.observed(Choices(env), args)
    return Pixels(senses, args.image_size) if senses.cameras and not isinstance(senses, games.Grid) else senses


class Pixels(gym.ObservationWrapper):
    """Turns the "cameras" into one uint8 "image", [3, size, size], in which they stand side by side."""

    def __init__(self, env: Any, size: int) -> None:
        super().__init__(env)
        self.size = size
        image = gym.spaces.Box(0, 255, (3, size, size), np.uint8)
        self.observation_space = gym.spaces.Dict(dict(env.observation_space.spaces, image=image))

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        panels = [self.resized(torch.from_numpy(frame).permute(2, 0, 1)) for frame in observation.pop("cameras")]
        return {"image": self.resized(torch.cat(panels, dim=2)).numpy()} | observation

    def resized(self, image: Tensor) -> Tensor:
        if image.shape[1:] == (self.size, self.size):
            return image
        return F.interpolate(image[None], self.size, mode="bilinear", antialias=True)[0]


# ---- A trained run ----


def ids_in(state: dict[str, Any], args: Args) -> list[str]:
    """Those whose agents a file holds. In a sweep, a checkpoint has one experiment's, and so has each of weights/."""
    plan = plan_stacks(args)
    if len(plan) == 1 or "progress" in state:
        return list(plan.values())[state.get("progress", {}).get("stack", 0)]
    if state["path"].stem not in plan:
        raise UserError(f"{state['path']} is a sweep's: name it after its experiment, as in weights/catch.pt")
    return plan[state["path"].stem]


def load_policy(source: str | Path, env_id: str | None = None) -> Policy:
    """The policy of a run directory, or of a file of weights in one. Of a stack, that of this id, or of its first."""
    path = Path(source).expanduser()
    state = read_checkpoint(path)
    stored = Args(**settings_of(state) | FOR_PLAYING)
    ids = ids_in(state, stored)
    args = replace(stored, env_id=env_id or ids[0], device="cpu")
    if args.env_id not in ids:
        raise UserError(f"{state['path']} has no agent for {env_id}, but for {', '.join(ids)}")
    if len(ids) > 1 and not env_id:
        print(f"note: this is the policy of {ids[0]}: for another, call load_policy(source, env_id)")
    is_alone = len(named_ids(stored.env_id)) == 1
    env = wrapped(StandIn(path) if is_alone else StandInFor(BsuiteEnv(args.env_id, args, EVAL_STREAM)), args)
    with own_random_numbers(args):
        agent = Agent([args.env_id], [env], args, torch.device("cpu"))
    for name, own in agent.state_dict().items() if len(ids) > 1 else ():  # its rows, without their padding
        state["agent"][name] = state["agent"][name].chunk(len(ids))[ids.index(args.env_id)][*map(slice, own.shape)]
    load_weights(agent, state)
    return GreedyPolicy(agent, env, args)


def evaluate_weights(args: Args, state: dict[str, Any], video: Path) -> dict[str, float]:
    """For --eval-only. Of a sweep, the experiments before the checkpoint's are evaluated too."""
    ids, earlier = ids_in(state, args), {}
    with make_envs(ids, args, EVAL_STREAM, 0.0) as envs:
        envs.check(args.run_dir)
    for name, their_ids in list(plan_stacks(args).items())[: state.get("progress", {}).get("stack", 0)]:
        weights = read_checkpoint(Path(args.run_dir or "", "weights", f"{name}.pt"))
        score = evaluate(args, their_ids, weights, video)
        print(f"step {weights['step']}: {describe(score)}, from {weights['path']}")
        earlier[f"eval/return_{name}"] = score["eval/episodic_return"]
    return evaluate(args, ids, state, video) | earlier


# ---- This script's flags ----

ALSO_MAY_CHANGE = {"mnist_dir"}  # on resuming, besides MAY_CHANGE
EVALUATION_MAY_CHANGE = {"seed", "num_eval_episodes", "env_id", "env_kwargs", "max_episode_steps"}
Flags = Args


@calls.taking(Flags)
def make_args(**flags: Any) -> Args:
    """Turns flags into settings, as in `make_args(env_id="deep_sea", ensemble_size=10)`."""
    earlier = stored_settings(flags)
    flags = name_the_task(flags, earlier, Args.env_id)
    args = settled(earlier or frame_defaults(settled({}, flags)), flags)
    before, on_bsuite, is_sweep = replace(args, **earlier), suite(args.env_id) == "bsuite", len(plan_stacks(args)) > 1
    if on_bsuite:
        check_task_settings(args)
    problems = {
        "--v-min must be below --v-max": not -math.inf < args.v_min < args.v_max < math.inf,
        "a geometric decay cannot start or end at 0: use --epsilon-decay linear, or set both --start-e and --end-e": (
            args.epsilon_decay == "geometric" and (args.start_e == 0) != (args.end_e == 0)
        ),
        "--priority bald needs distributions: use --agent c51": args.priority == "bald" and args.agent == "dqn",
        f"--priority {args.priority} needs --ensemble-size or --dropout": (
            args.priority in ("variance", "bald") and args.ensemble_size == 1 and not args.dropout
        ),
        "only bsuite's ids count as solved: drop --stop-when-solved": args.stop_when_solved and not on_bsuite,
        "snapshots hold one experiment: drop --keep-every, or run one at a time": is_sweep and args.keep_every,
        f"--env-id was {before.env_id}, and the agents of a stack belong to their ids: match it": (
            args.env_id != before.env_id and len(named_ids(args.env_id) + named_ids(before.env_id)) > 2
        ),
        f"--total-timesteps was {before.total_timesteps}, and a run of several experiments cannot be extended": (
            is_sweep and args.total_timesteps != before.total_timesteps
        ),
        f"--mnist-dir was {before.mnist_dir}: it may only move": bool(args.mnist_dir) != bool(before.mnist_dir),
    }
    if found := [message for message, applies in problems.items() if applies]:
        raise UserError(found[0])
    return args


# ---- Shared text: flags, checkpoints and logs. They name no setting of the algorithm ----

FORMAT = 3
CHECKPOINTS = ("checkpoint.pt", "checkpoint.previous.pt")
SOURCE = Path(__file__).read_bytes()  # read now, since it may be edited while a run sets itself up
MAY_CHANGE = {"run_dir", "work_dir", "eval_only", "snapshot", "device", "threads", "compile", "capture_video"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity", "checkpoint_seconds", "keep_every", "replay_device"}
FOR_PLAYING: dict[str, Any] = dict(device="auto", compile=False, track=False, capture_video=False)


def parse_count(words: list[str]) -> int:
    """An int that may be typed as 1e6."""
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(words[0] if words[0].isdigit() else float(words[0]))


def parse_flags(argv: list[str]) -> dict[str, Any]:
    """The flags that were typed, and only those. The help shows the defaults that follow from them."""
    words = [word for word in argv if word not in ("-h", "--help")]
    count = tyro.constructors.PrimitiveConstructorSpec(1, "INT", parse_count, lambda _: True, lambda n: [str(n)])
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda field: count if field.type is int else None)
    values = vars(tyro.cli(Flags, args=words, registry=registry))
    typed = {word.split("=")[0].replace("_", "-") for word in words}
    flags = {name: value for name, value in values.items() if {flag(name), flag(f"no_{name}")} & typed}
    if words != argv:
        tyro.cli(Flags, args=["--help"], default=Flags(**vars(make_args(**flags))), description=Args.__doc__)
    return flags


def settled(earlier: dict[str, Any], flags: dict[str, Any]) -> Args:
    """A flag beats an earlier run's settings, which beat the defaults. Each value must lie in its type's interval."""
    given = earlier | flags
    if given.get("seed") == -1:
        given["seed"] = earlier.get("seed", secrets.randbelow(1_000_000))
    others = vars(Flags()).keys() - vars(Args()).keys()  # which make_args has dealt with
    args = Args(**preset_defaults(given) | {name: given[name] for name in given.keys() - others})
    calls.check_intervals(args)
    return args


def settings_of(state: dict[str, Any]) -> dict[str, Any]:
    """Those in a file of weights. A field that was added since takes its default, or its metadata's `before`."""
    if not state["args"]:
        raise UserError(f"{state['path']} has no settings, and serves only --init-from: migrate it inside its run")
    defaults = vars(Args())
    if unknown := state["args"].keys() - defaults.keys():
        raise UserError(f"this run is from another script, which has {flag(min(unknown))}: open it with that one")
    before = {each.name: each.metadata["before"] for each in fields(Args) if "before" in each.metadata}
    return defaults | before | state["args"]


def has_results(run_dir: str | Path | None) -> bool:
    return bool(run_dir) and any(Path(run_dir or "", name).exists() for name in (*CHECKPOINTS, "metrics.jsonl"))


def stored_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Those of the run that is to be resumed or evaluated, if any."""
    if flags.get("snapshot") and not flags.get("eval_only"):
        raise UserError("--snapshot goes with --eval-only")
    if not has_results(flags.get("run_dir")):
        if flags.get("eval_only"):
            raise UserError("--eval-only needs a --run-dir that holds a run")
        return {}
    settings = settings_of(read_checkpoint(Path(flags["run_dir"], flags.get("snapshot") or "")))
    return settings | FOR_PLAYING if flags.get("eval_only") else settings


def check_settings(args: Args, state: dict[str, Any], free: set[str]) -> None:
    for name, old in settings_of(state).items():
        if name not in MAY_CHANGE | ALSO_MAY_CHANGE | free and (new := getattr(args, name)) != old:
            raise UserError(f"{flag(name)} was {old}, not {new}, in {args.run_dir}: match it, or use another --run-dir")
    record = Path(args.run_dir or "", "script.py")
    if record.exists() and record.read_bytes().splitlines() != SOURCE.splitlines():
        print(f"note: {Path(__file__).name} differs from the script that started this run, which is kept as {record}")


def chosen_device(args: Args) -> torch.device:
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if args.device == "auto" else args.device)


def set_up_torch(args: Args) -> torch.device:
    """Also seeds the run."""
    try:
        device = chosen_device(args)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"device {args.device} does not work here: use --device cpu") from error
    if platform.libc_ver()[0] == "glibc":  # keeping freed batches in the heap takes up to a sixth off an update
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    render_on(args.device)
    torch.set_float32_matmul_precision("high" if args.compile and device.type == "cuda" else "highest")  # TF32
    torch.set_num_threads(args.threads or torch.get_num_threads())
    seed_generators(args.seed, device)
    return device


def seed_generators(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()
    states = dict(python=random.getstate(), numpy=(kind, np.array(key).tolist(), *rest), cpu=torch.get_rng_state())
    return states | ({} if device.type == "cpu" else {device.type: getattr(torch, device.type).get_rng_state(device)})


def set_generators(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        getattr(torch, device.type).set_rng_state(states[device.type], device)


@contextmanager
def own_random_numbers(args: Args) -> Iterator[None]:
    """Whatever is drawn inside is the same each time, and training does not notice it."""
    device = chosen_device(args)
    paused = generator_states(device)
    seed_generators(args.seed + 1, device)
    try:
        yield
    finally:
        set_generators(paused, device)


def require_finite(**values: Tensor | float) -> None:
    for name, value in values.items():
        if not math.isfinite(value.sum() if isinstance(value, Tensor) else value):
            raise UserError(f"{name} is not finite: check the environment's output, or lower the learning rates")


def finite_floats(metrics: dict[str, Tensor]) -> dict[str, float]:
    """Reads them from the device in one transfer."""
    values = dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True)) if metrics else {}
    require_finite(**values)
    return values


def other_attributes(agent: nn.Module) -> dict[str, Any]:
    """What `agent.state_dict()` misses, in the agent and its networks: optimisers, schedulers, counters and modes."""
    state = {}
    internals = vars(nn.Module()).keys() - {"training"}
    for owner, module in agent.named_modules():
        names = vars(module).keys() - internals - set(getattr(module, "NOT_SAVED", ()))
        if re.fullmatch(r"torch\..*(?<!container)", type(module).__module__):  # one of torch's layers
            names &= {"training", "p"}
        for name in names:
            value, path = getattr(module, name), f"{owner}.{name}".lstrip(".")
            items = value if isinstance(value, list | tuple) else [value]
            if hasattr(value, "state_dict"):
                state[path] = value.state_dict()
            elif all(isinstance(item, int | float | str | None) for item in items):
                state[path] = value
            elif not (inspect.isroutine(value) or isinstance(value, partial)):
                fix = "make it an nn.Buffer or nn.Module, give it a state_dict, or, if constant, add it to NOT_SAVED"
                raise UserError(f"a checkpoint cannot hold agent.{path}: {fix}")
    return state


def load_weights(agent: nn.Module, state: dict[str, Any], resuming: bool = False) -> None:
    """To resume, it also takes the other attributes, and which weights are frozen."""
    try:
        agent.load_state_dict(state["agent"])
        for path, value in state["attributes"].items() if resuming else ():
            owner, _, name = path.rpartition(".")
            if isinstance(value, dict):
                getattr(agent.get_submodule(owner), name).load_state_dict(value)
            else:
                setattr(agent.get_submodule(owner), name, value)
        for name, learns in state["learns"].items() if resuming else ():
            agent.get_parameter(name).requires_grad_(learns)
    except (RuntimeError, AttributeError, ValueError) as error:
        cause = " ".join(str(error).split())[:250]
        raise UserError(f"the checkpoint does not fit this agent ({cause}): use the run's script.py") from None


def write_atomically(path: Path, content: bytes, backup: Path | None = None) -> None:
    path.parent.mkdir(exist_ok=True)
    with (unfinished := path.with_suffix(".partial")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if backup and path.exists():
        path.replace(backup)
    unfinished.replace(path)


def whole_checkpoints(source: Path) -> Iterator[dict[str, Any]]:
    """A file of weights, or a run directory's checkpoints from the newest on. Asking for one too many is an error."""
    for path in filter(Path.exists, [source / name for name in CHECKPOINTS] if source.is_dir() else [source]):
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load verifies no checksums
                if archive.testzip():
                    raise zipfile.BadZipFile("wrong checksum")
            state = torch.load(path, map_location="cpu", weights_only=True)
            version = state["format"]
        except Exception as error:  # damage can show as nearly any exception
            print(f"cannot load {path}: {' '.join(str(error).split())[:200]}")
            continue
        if version != FORMAT:
            fix = f"upgrade it with `solorl-migrate {source}`" if version < FORMAT else "update this script"
            raise UserError(f"{path} has format {version}, and this script reads format {FORMAT}: {fix}")
        yield state | dict(path=path)
    raise UserError(f"no usable checkpoint at {source}: restore its files, or name another")


def read_checkpoint(source: Path) -> dict[str, Any]:
    return next(whole_checkpoints(source))


@calls.between_runs
def evaluate_saved(args: Args) -> dict[str, float]:
    """Reports an --eval-only, with the settings in which it differs from the run."""
    run_dir = Path(args.run_dir or "")
    state = read_checkpoint(run_dir / (args.snapshot or ""))
    check_settings(args, state, free=EVALUATION_MAY_CHANGE | {"total_timesteps"})
    set_up_torch(args)
    stored = settings_of(state)
    changes = {name: value for name, value in vars(args).items() if name not in MAY_CHANGE and value != stored[name]}
    score = evaluate_weights(args, state, run_dir / "videos" / video_name(state["step"], changes))
    print(f"step {state['step']}: {describe(score)}, from {state['path']}")
    line = dict(step=state["step"], weights=os.path.relpath(state["path"], run_dir), env_id=args.env_id, seed=args.seed)
    try:
        with (run_dir / "evaluations.jsonl").open("a") as file:
            print(json.dumps(line | changes | score), file=file)
    except OSError as error:  # another person's run can still be evaluated
        print(f"note: the result is not recorded: {error}")
    return score


class Run(ExitStack):
    """The run directory: its lock, logs and checkpoints."""

    def __init__(self, args: Args, callback: Callback | None = None) -> None:
        super().__init__()
        if args.track and not importlib.util.find_spec("wandb"):
            raise UserError("--track needs Weights & Biases: pip install wandb")
        name = re.sub("[/:]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}")
        self.dir = Path(args.run_dir or Path(args.work_dir, name))
        self.args = args
        self.on_evaluation = callback
        self.is_told_to_stop = False
        self.stop_signal = 0
        self.log_lines = 0
        self.timings: dict[str, float] = {}
        self.known_optimizers: set[torch.optim.Optimizer] = set()

    def start(self, agent: nn.Module, now: Progress, stores: dict[str, Any]) -> bool:
        """Claims the directory, and loads its checkpoint, if any. Returns whether there is work left.

        `stores` has the replay, and whatever else has its save, load and prune, by their folders in the run directory.
        """
        self.agent = agent
        self.now = now
        self.stores = stores
        self.started = time.monotonic()
        other_attributes(agent)  # what cannot be saved is refused before there is a directory
        self.dir.mkdir(parents=True, exist_ok=True)
        self.enter_context(FileLock(self.dir / "lock", blocking=False))
        if has_results(self.dir):
            self.resume()
            print(f"{'already finished' if now.finished(self.args) else 'resuming'} at step {now.step}")
            if now.finished(self.args):
                return False
        else:
            write_atomically(self.dir / "script.py", SOURCE)
            write_atomically(self.dir / "chosen.json", json.dumps(calls.chosen_flags(self.args)).encode())
        heeded = ("SIGINT", "SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
        for number in (each for each in signal.Signals if each.name in heeded):
            previous = signal.signal(number, lambda number, _: setattr(self, "stop_signal", number))
            self.callback(signal.signal, number, previous)
        self.enter_context(register_optimizer_step_pre_hook(self.refuse_stray))
        self.last_step = now.step
        self.checkpoint()
        self.open_logs()
        self.enter_context(suppress(calls.Stopped))
        return True

    def resume(self) -> None:
        for state in whole_checkpoints(self.dir):
            extended = self.args.total_timesteps > state["args"]["total_timesteps"]
            check_settings(self.args, state, free={"total_timesteps"} if extended else set())
            load_weights(self.agent, state, resuming=True)
            vars(self.now).update(state["progress"])
            try:
                for name, store in () if self.now.finished(self.args) else self.stores.items():
                    store.load(self.dir / name, state["stores"][name])
                break
            except FileNotFoundError:  # no crash does that, so an older checkpoint is no remedy
                raise
            except OSError as error:
                print(f"cannot load {state['path']}: {error}")
        if state["path"] != (newest := self.dir / CHECKPOINTS[0]) and newest.exists():
            newest.replace(self.dir / "checkpoint.damaged.pt")  # or it would become the fallback
        for path, value in other_attributes(self.agent).items():
            if isinstance(value, dict) and path not in state["attributes"]:
                print(f"note: the checkpoint is older than agent.{path}, which starts afresh")
        set_generators(state["generators"], chosen_device(self.args))
        self.log_lines = state["log_lines"]
        self.timings = state["timings"]
        self.started -= state["seconds"]

    def open_logs(self) -> None:
        args, step = self.args, self.now.step
        write_atomically(self.dir / "args.json", json.dumps(vars(args), indent=2).encode())
        log = self.dir / "metrics.jsonl"
        kept = log.read_bytes().split(b"\n")[:-1][: self.log_lines] if log.exists() else []  # up to the checkpoint
        write_atomically(log, b"".join(line + b"\n" for line in kept))
        self.log_lines = len(kept)
        self.log_file = self.enter_context(log.open("ab"))
        self.writer = self.enter_context(SummaryWriter(self.dir, purge_step=step and step + 1, flush_secs=10))
        rows = "".join(f"\n|{name}|{value}|" for name, value in vars(args).items())
        self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|{rows}", step)
        if args.track:
            import wandb

            if not (id_file := self.dir / "wandb_id").exists():
                write_atomically(id_file, secrets.token_hex(8).encode())
            where: Any = dict(project=args.wandb_project_name, entity=args.wandb_entity, name=self.dir.name)
            self.wandb = wandb.init(id=id_file.read_text(), resume="allow", config=vars(args), dir=self.dir, **where)
            self.wandb.define_metric("*", step_metric="global_step")
            self.push(lambda kind, *_: self.wandb.finish(exit_code=int(kind not in (None, SystemExit))))
        size = sum(weight.numel() for weight in self.agent.parameters() if weight.requires_grad)
        print(f"{args.env_id}, preset {args.preset}, seed {args.seed}: {size:,} parameters on {chosen_device(args)}")
        print(f"run directory: {self.dir}", flush=True)
        self.bar = self.enter_context(tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None))

    def refuse_stray(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer in self.known_optimizers or getattr(optimizer, "temporary", False):
            return
        is_held = any(value is optimizer for module in self.agent.modules() for value in vars(module).values())
        trained = {weight for group in optimizer.param_groups for weight in group["params"]}
        if not (is_held and trained <= set(self.agent.parameters())):
            fix = "make it, and all that it trains, attributes of the agent, or else set its `temporary` to True"
            raise UserError(f"no checkpoint would hold this {type(optimizer).__name__}: {fix}")
        self.known_optimizers.add(optimizer)

    def passed(self, interval: int) -> bool:
        """Whether the step has passed a multiple of the interval since the last safe point. Never, for 0."""
        return interval > 0 and self.now.step // interval > self.last_step // interval

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.timings[f"time/{phase}"] = self.timings.get(f"time/{phase}", 0) + time.monotonic() - start

    def log(self, values: dict[str, float]) -> None:
        step, seconds = self.now.step, time.monotonic() - self.started
        if "charts/episodic_return" in values:
            self.bar.set_postfix_str(f"return {values['charts/episodic_return']:.4g}", refresh=False)
        values = values | {"charts/SPS": step / seconds} | self.timings
        self.log_file.write(json.dumps({"step": step, "seconds": round(seconds, 2)} | values).encode() + b"\n")
        self.log_file.flush()
        self.log_lines += 1
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)
        if self.args.track:
            self.wandb.log(values | {"global_step": step})

    def show(self, tag: str, frames: Tensor) -> None:
        """Pictures for TensorBoard: [N, 3, H, W], from 0 to 255."""
        self.writer.add_images(tag, frames.clamp(0, 255).byte().cpu(), self.now.step)

    def record(self, score: dict[str, float]) -> None:
        """Logs an evaluation, and keeps the weights if it is the best so far."""
        require_finite(**{"the evaluation's return": score["eval/episodic_return"]})
        self.now.score = score
        self.log(score)
        tqdm.write(f"step {self.now.step}: {describe(score)}")
        if score["eval/episodic_return"] > self.now.best_return:
            self.now.best_return = score["eval/episodic_return"]
            self.save("best.pt")
        self.tell_callback(score)

    def tell_callback(self, score: dict[str, float]) -> None:
        with own_random_numbers(self.args):
            self.is_told_to_stop |= bool(self.on_evaluation and self.on_evaluation(self.now.step, dict(score)))

    def save(self, name: str, backup: Path | None = None, **more: Any) -> None:
        """Writes the weights and the settings."""
        weights = self.agent.state_dict()
        require_finite(**weights)
        buffer = io.BytesIO()  # in memory first, because torch.save obscures a full disk
        torch.save(dict(format=FORMAT, step=self.now.step, args=vars(self.args), agent=weights, **more), buffer)
        try:
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            kind = re.findall(r"GLOBAL (\S+)", str(error)) or ["a value"]
            raise UserError(f"a checkpoint cannot hold {kind[0]}: keep Python's numbers, or tensors") from None
        write_atomically(self.dir / name, buffer.getvalue(), backup)

    def checkpoint(self) -> None:
        self.save(
            CHECKPOINTS[0],
            backup=self.dir / CHECKPOINTS[1],
            attributes=other_attributes(self.agent),
            learns={name: weight.requires_grad for name, weight in self.agent.named_parameters()},
            progress=vars(self.now),
            stores={name: store.save(self.dir / name) for name, store in self.stores.items()},
            generators=generator_states(chosen_device(self.args)),
            log_lines=self.log_lines,
            timings=self.timings,
            seconds=time.monotonic() - self.started,
        )
        for name, store in self.stores.items():
            store.prune(self.dir / name)
        self.saved_at = time.monotonic()

    def safe_point(self) -> None:
        """Call it where the state is whole, at the end of a step. It saves if that is due, and exits after a signal."""
        if self.passed(self.args.keep_every):
            self.save(f"snapshots/{self.now.step}.pt")
        self.bar.update(self.now.step - self.last_step)
        self.last_step = self.now.step
        stop_signal, is_due = self.stop_signal, time.monotonic() - self.saved_at >= self.args.checkpoint_seconds
        if stop_signal or is_due or self.is_told_to_stop or self.now.finished(self.args):
            os.fsync(self.log_file.fileno())
            self.writer.flush()
            self.checkpoint()
        if stop_signal:
            tqdm.write(f"saved at step {self.now.step}: resume with --run-dir {self.dir}")
            sys.exit(128 + stop_signal)
        if self.is_told_to_stop and not self.now.finished(self.args):
            raise calls.Stopped


def main(argv: list[str] | None = None) -> None:
    try:
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        (evaluate_saved if args.eval_only else train)(args)
    except Timeout as error:
        sys.exit(f"error: another process holds {error.lock_file}: stop it, or use another --run-dir")
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
