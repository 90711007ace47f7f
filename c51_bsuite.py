"""C51: distributional DQN (Bellemare et al., 2017, https://arxiv.org/abs/1707.06887), with spectral normalisation
(Gogianu et al., 2021, https://arxiv.org/abs/2105.05246), on one id of bsuite (Osband et al., 2020) or Gymnasium.

    python c51_bsuite.py --env-id catch/0

Top to bottom: settings, networks, C51's formulas, the agent, the training loop and the environment. The rest is
checkpoints, logs and the command line. docs/c51_bsuite.md has the scores, and where the presets depart from the papers.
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
import signal
import sys
import threading
import time
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.nn.grad import conv2d_input
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common import UserError
from common.replay import Batch, Obs, Replay
from common.ring import send
from common.video import render_on, write_video
from solorl_tasks import calls
from solorl_tasks.actions import Choices
from solorl_tasks.bsuite import BsuiteEnv, requested_ids  # noqa: F401 (programs that play a policy use BsuiteEnv)
from solorl_tasks.bsuite_scores import describe
from solorl_tasks.calls import Callback, flag
from solorl_tasks.checked import layer_of
from solorl_tasks.games import Grid, make_sticky, observed, pixel_range, sticky_chance, sticky_schedule, video_frame
from solorl_tasks.naming import name_the_task, video_name
from solorl_tasks.one_task import Episodes, GreedyPolicy, open_task
from solorl_tasks.opening import frame_defaults
from solorl_tasks.seeded import EVAL_STREAM, TRAIN_STREAM, summarise
from solorl_tasks.stand_in import Policy, StandIn, check_spaces, record_environment
from solorl_tasks.suites import evaluation_seed, seed_of, suite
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
    """C51 on one bsuite or Gymnasium id."""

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
    capture_video: bool = False  # film the first episode of each evaluation; bsuite draws no frames
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # environment steps between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints

    # Task
    env_id: str = "catch/0"  # one bsuite id, any Gymnasium id with discrete actions, or my_module:MyEnv-v0
    env_kwargs: str = "{}"  # a Gymnasium environment's constructor arguments, as JSON
    max_episode_steps: Count = 0  # its time limit; 0 takes the environment's own, or else 10,000
    obs_keys: str = ""
    """what to observe, joined by commas: keys of a Dict (a.b if nested), and `render` for the rendered frame. The
    default is all of the observation"""
    encoder_type: Literal["auto", "pixel", "state"] = "auto"
    """auto sees an image in the observation as one; pixel sees the rendering if there is none; state sees numbers"""
    image_size: Annotated[int, "[1, 2048]"] = 48  # the side to which cameras and renderings are scaled; not on Atari
    old_env: bool = False  # see the environment as the first releases did, for their runs: see CHANGELOG.md
    mnist_dir: str | None = None  # for bsuite's MNIST ids: the folder with the training files, or to download them to
    frame_stack: Annotated[int, "[1, 1e4]"] = 2  # observations seen at once
    random_shift: Count = 0  # shift replayed images by up to this many pixels
    sticky_actions: str = "0"
    """the chance that the last action is repeated, or a schedule of step:chance, as in 0:0.1,2e5:0.5; not on bsuite"""
    clip_rewards: bool = False  # learn from rewards clipped to between -1 and 1

    # Schedule
    total_timesteps: Size = 2_000_000  # the budget; a bsuite id stops after its own number of episodes
    learning_starts: Count = 100  # steps before the first update
    train_frequency: Size = 4  # steps between updates
    target_network_frequency: Size = 64  # steps between copies to the target network
    eval_every: Count = 0  # steps between evaluations, or 0; the last step always has one
    log_every: Size = 5_000  # steps between logs
    num_eval_episodes: Size = 10  # episodes per evaluation
    probe_size: Annotated[int, "[1, 1e6]"] = 256  # replayed states behind the logged Jacobian norm and feature rank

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
    n_atoms: Annotated[int, "[2, 1e6]"] = 21  # points in the distribution's support
    v_min: float = -1.0  # the lowest atom
    v_max: float = 1.0  # the highest atom
    adaptive_support: bool = True
    """count values in units of the largest running sum of rewards seen; typing --v-min or --v-max turns it off"""
    gamma: Share = 0.99  # the discount per agent step
    n_step: Annotated[int, "[1, 1e4]"] = 3  # agent steps of reward in each target
    learning_rate: Weight = 2e-3  # Adam's learning rate
    adam_eps: Positive = 1e-5  # Adam's epsilon
    batch_size: Annotated[int, "[1, 1e6]"] = 32  # transitions per update
    buffer_size: Size = 10_000  # observations kept

    # Exploration
    start_e: Share = 1.0  # the chance of a random action, until --learning-starts
    end_e: Share = 0.01  # its last value
    exploration_steps: Count = 2_000  # the step at which it gets there
    epsilon_decay: Literal["linear", "geometric"] = "geometric"  # how it gets there
    eval_epsilon: Share = 0.0  # the chance of a random action in evaluation


# fmt: off
PAPER_GAMES = dict(
    n_atoms=51, v_min=-10.0, v_max=10.0, learning_rate=2.5e-4, adam_eps=3.125e-4, epsilon_decay="linear",
    eval_epsilon=0.001,
)
SUITES: dict[str, dict[str, Any]] = {
    "bsuite": {},
    "gymnasium": dict(total_timesteps=100_000, eval_every=10_000, frame_stack=1, convs="auto"),
    "minatar": dict(
        total_timesteps=500_000, eval_every=100_000, convs="16x3", hidden="128", frame_stack=1,
        sticky_actions="0.1", buffer_size=100_000, learning_starts=5_000, exploration_steps=100_000,
        train_frequency=16, target_network_frequency=1_000, learning_rate=1e-3, adam_eps=3.125e-4, eval_epsilon=0.001,
    ),
    "minigrid": dict(
        total_timesteps=200_000, eval_every=20_000, convs="16x3,16x2,16x2", hidden="64", frame_stack=1,
        buffer_size=100_000, learning_starts=1_000, exploration_steps=50_000, learning_rate=1e-3, adam_eps=1e-4,
        eval_epsilon=0.01,
    ),
    "atari": PAPER_GAMES | dict(  # an agent step is four environment steps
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
SUITE_PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("fast", "gymnasium"): dict(  # bsuite rewards haste, but elsewhere an agent must keep what it has learned
        hidden="128,128", n_atoms=51, double_q=True, learning_rate=5e-4, batch_size=128, buffer_size=100_000,
        learning_starts=1_000, target_network_frequency=500, end_e=0.05, exploration_steps=10_000,
        epsilon_decay="linear",
    ),
    ("paper", "bsuite"): dict(
        n_atoms=9, learning_rate=1e-3, adam_eps=1e-8, start_e=0.05, end_e=0.05, target_network_frequency=4,
        frame_stack=1,
    ),
    ("paper", "gymnasium"): dict(
        total_timesteps=500_000, hidden="128,128,128", n_atoms=51, v_min=-100.0, v_max=100.0, learning_rate=1e-3,
        adam_eps=1e-8, train_frequency=4, target_network_frequency=2_048,
    ),
    ("paper", "minatar"): PAPER_GAMES | dict(total_timesteps=5_000_000, eval_every=250_000, exploration_steps=250_000),
    ("paper", "atari"): dict(
        total_timesteps=200_000_000, buffer_size=1_000_000, learning_starts=200_000, exploration_steps=4_000_000,
        train_frequency=16, target_network_frequency=40_000,
    ),
}
# fmt: on


def preset_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the preset, the id's suite and the other settings that were given."""
    preset, family = given.get("preset", Args.preset), suite(given.get("env_id", Args.env_id))
    defaults = SUITES[family] | PRESETS[preset] | SUITE_PRESETS.get((preset, family), {})
    if given.keys() & {"v_min", "v_max"} and given.get("agent") != "dqn":
        defaults["adaptive_support"] = False
    return defaults


# ---- Networks ----
# B is the batch, K the frame stack, A the number of actions, and Z the number of atoms, which is 1 for DQN.
# An observation is a dict of an "image", [B, K, C, H, W], or a "vector", [B, K, D], or both.

CAMERA_CONVS = "16x4/2,32x3/2,32x3/2"


def layer_sizes(text: str, pattern: str, usage: str) -> list[list[int]]:
    """The numbers in each of the parts between commas. One that is left out is 1."""
    matches = [re.fullmatch(pattern, part.strip()) for part in text.split(",") if part.strip()]
    sizes = [[int(number) for number in match.groups("1")] if match else [0] for match in matches]
    if not all(0 < number <= 10**6 for numbers in sizes for number in numbers):
        raise UserError(f"cannot use {text!r}: give sizes from 1 to a million, as in {usage}")
    return sizes


def tracked_layers(text: str, count: int) -> dict[int, bool]:
    """Whether each layer that --spectral-norm names is normalised, by its place from the end. "" tracks them all."""
    if text in ("full", "fullL", ""):
        return dict.fromkeys(range(-count, 0), text == "full")
    layers: dict[int, bool] = {}
    for part in text.split(","):
        match = re.fullmatch(r"(-?\d+)(L?)", part.strip())
        if not match or not -count <= int(match[1]) < count or int(match[1]) % count - count in layers:
            raise UserError(f"--spectral-norm cannot take {part!r}: name each layer once, from -{count} to -1, or full")
        layers[int(match[1]) % count - count] = not match[2]
    return layers


class SpectralNorm(nn.Module):
    """Tracks the most that a layer stretches any input, and if `applied`, divides its weights by that norm.

    torch's own takes a convolution's reshaped kernel, not the whole operator on an image, and cannot only track.
    """

    def __init__(self, layer: Any, input_shape: tuple[int, ...], applied: bool, args: Args) -> None:
        super().__init__()
        self.layer = layer
        self.applied = applied
        self.lipschitz_k = args.lipschitz_k
        self.least_excess = 1.0 if args.leave_smaller else 1e-12
        self.top_input = nn.Buffer(torch.zeros(1, *input_shape))
        self.top_output = nn.Buffer(torch.ones_like(layer(self.top_input)))
        self.norm = nn.Buffer(torch.ones(()))
        for _ in range(100):
            self.power_iteration()

    def stretch(self, x: Tensor) -> Tensor:
        """The layer without its bias."""
        if isinstance(self.layer, nn.Linear):
            return F.linear(x, self.layer.weight)
        return F.conv2d(x, self.layer.weight, None, self.layer.stride, self.layer.padding)

    def transposed(self, y: Tensor) -> Tensor:
        if isinstance(self.layer, nn.Linear):
            return y @ self.layer.weight
        return conv2d_input(self.top_input.shape, self.layer.weight, y, self.layer.stride, self.layer.padding)

    @torch.no_grad()
    def power_iteration(self) -> None:
        pulled_back = self.transposed(self.top_output)
        self.top_input.copy_(pulled_back / pulled_back.norm().clamp(min=1e-12))
        stretched = self.stretch(self.top_input)
        self.norm.copy_(stretched.norm().clamp(min=1e-12))
        self.top_output.copy_(stretched / self.norm)

    def excess(self, norm: Tensor) -> Tensor:
        return (norm / self.lipschitz_k).clamp(min=self.least_excess)

    def forward(self, x: Tensor) -> Tensor:
        if not self.applied:
            return self.layer(x)
        norm: Tensor = self.norm
        if isinstance(self.layer, nn.Linear) and self.layer.weight.requires_grad and torch.is_grad_enabled():
            norm = (self.stretch(self.top_input) * self.top_output).sum()  # the same number, but with a gradient
        return self.layer(x / self.excess(norm))


class Network(nn.Module):
    """Convolutions for the image, if there is one, and then an MLP, at which the vector joins."""

    NOT_SAVED = ("norms",)  # other names for some of its layers

    def __init__(self, example: Obs, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.num_actions = gym.spaces.flatdim(env.action_space)
        self.pixel_range = pixel_range(env)
        convs = args.convs if args.convs != "auto" else CAMERA_CONVS if layer_of(env, Pixels) else ""
        if "image" not in example and (convs or args.random_shift):
            raise UserError(f"{args.env_id} does not give images: drop --convs and --random-shift")

        self.convs = nn.Sequential()
        for filters, kernel, stride in layer_sizes(convs, r"(\d+)x(\d+)(?:/(\d+))?", "--convs 32x8/4,64x3"):
            _, channels, height, width = self.convs(self.scaled(example["image"])).shape
            if kernel > min(height, width):
                raise UserError(f"a kernel of {kernel} does not fit on {height} x {width} cells: change --convs")
            self.convs.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()])

        self.mlp = nn.Sequential()
        size = self.encode(example).shape[1]
        for (width,) in layer_sizes(args.hidden, r"(\d+)", "--hidden 64,64"):
            self.mlp.extend([nn.Linear(size, width), nn.ReLU()])
            size = width
        self.mlp.append(nn.Linear(size, self.num_actions * (args.n_atoms if args.agent == "c51" else 1)))

        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.norms = {} if args.spectral_norm is None else self.track_norms(example, args)

    def track_norms(self, example: Obs, args: Args) -> dict[int, SpectralNorm]:
        """Wraps the layers that --spectral-norm names, and returns them by their places from the end."""
        places = [(part, index) for part in (self.convs, self.mlp) for index in range(len(part))]
        places = [(part, index) for part, index in places if isinstance(part[index], nn.Linear | nn.Conv2d)]
        if len(places) < sum(isinstance(layer, nn.Linear | nn.Conv2d) for layer in self.modules()):
            raise UserError(
                "--spectral-norm counts the layers of `convs` and `mlp`: put every layer directly into those"
            )
        norms = {}
        for place, applied in sorted(tracked_layers(args.spectral_norm or "", len(places)).items()):
            part, index = places[place]
            first_input = self.scaled(example["image"]) if part is self.convs else self.encode(example)
            norms[place] = part[index] = SpectralNorm(part[index], part[:index](first_input).shape[1:], applied, args)
        return norms

    def scaled(self, images: Tensor) -> Tensor:
        """[B, K * C, H, W]"""
        return images.flatten(1, 2) / self.pixel_range

    def encode(self, obs: Obs) -> Tensor:
        parts = [(self.convs(self.scaled(part)) if key == "image" else part).flatten(1) for key, part in obs.items()]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def forward(self, obs: Obs) -> Tensor:
        """Logits, or for DQN values: [B, A, Z]."""
        outputs = self.mlp(self.encode(obs))
        return outputs.view(len(outputs), self.num_actions, -1)


# ---- C51's formulas ----


def project(probabilities: Tensor, values: Tensor, v_min: float, v_max: float) -> Tensor:
    """Splits the mass at each value between the two atoms around it. The tensors are [B, Z]."""
    count = probabilities.shape[1]
    position = ((values - v_min) * ((count - 1) / (v_max - v_min))).clamp(0, count - 1)
    # With the upper atom always one above the lower, a value exactly on an atom is no special case.
    lower = position.nan_to_num().floor().clamp(max=count - 2)
    upper_mass, index = probabilities * (position - lower), lower.long()
    projected = torch.zeros_like(probabilities).scatter_add_(1, index, probabilities - upper_mass)
    projected[:, 1:].scatter_add_(1, index, upper_mass)
    return projected


def pick(outputs: Tensor, action: Tensor) -> Tensor:
    """[B, A, Z] and [B] to [B, Z]."""
    return outputs.gather(1, action.view(-1, 1, 1).expand(-1, 1, outputs.shape[2])).squeeze(1)


def effective_rank(features: Tensor) -> Tensor:
    """The fewest singular values of [B, D] that make 99% of their sum. Dead features give 0."""
    values = torch.linalg.svdvals(features.nan_to_num().cpu())  # mps has no SVD
    return (values.cumsum(0) - values < 0.99 * values.sum()).sum().to(features)


def shift(images: Tensor, most: int) -> Tensor:
    """Moves each stack, [B, K, C, H, W], by up to `most` pixels each way, and repeats its border."""
    count, _, _, height, width = images.shape
    down, across = torch.randint(-most, most + 1, (2, count, 1, 1, 1, 1), device=images.device)
    rows = (torch.arange(height, device=images.device)[:, None] + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + across).clamp(0, width - 1)
    return images.take_along_dim(rows, 3).take_along_dim(columns, 4)


def epsilon(args: Args, step: int) -> float:
    progress = min(1, max(0, step - args.learning_starts) / max(1, args.exploration_steps - args.learning_starts))
    if args.epsilon_decay == "geometric":
        return args.start_e ** (1 - progress) * args.end_e**progress
    return args.start_e + progress * (args.end_e - args.start_e)


# ---- Agent ----


class Agent(nn.Module):
    """A checkpoint holds every network, buffer, optimiser and number that is an attribute, and refuses other kinds."""

    NOT_SAVED = ("args", "device")  # these never change

    def __init__(self, example: Obs, env: gym.Env, args: Args, device: torch.device) -> None:
        super().__init__()
        if not -math.inf < args.v_min < args.v_max < math.inf:
            raise UserError("--v-min must be below --v-max")
        self.args = args
        self.device = device
        self.obs_keys = list(example)
        self.online = Network(example, env, args)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        if args.divide_by_norm != "nothing" and all(layer.applied for layer in self.online.norms.values()):
            raise UserError("--divide-by-norm needs layers that are only tracked, as in --spectral-norm -2L")
        self.atoms = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms), persistent=False)
        self.unit = nn.Buffer(torch.ones(()))  # the return that a value of 1 stands for
        self.recent_gain = self.recent_cost = 0.0
        self.largest_return = 1e-12
        self.to(device)  # a network that is added below this line needs its own .to(device)

        self.optimizer = torch.optim.Adam(self.online.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        if args.compile:
            self.loss = torch.compile(self.loss, mode="reduce-overhead", fullgraph=True)  # type: ignore[method-assign]

    def values(self, outputs: Tensor) -> Tensor:
        """[B, A, Z] to each action's expected return in units, [B, A]."""
        return outputs.softmax(2) @ self.atoms if self.args.agent == "c51" else outputs.squeeze(2)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The exported policy: from the parts of an observation to the best action, [B], and all returns, [B, A]."""
        values = self.values(self.online(dict(zip(self.obs_keys, inputs, strict=True))))
        return values.argmax(1), values * self.unit

    @torch.inference_mode()
    def act(self, obs: Obs) -> int:
        """The best action for a batch of one observation."""
        return int(self(*send(obs, self.device).values())[0])

    def observe(self, reward: float, terminal: bool) -> None:
        """Tracks the largest sum of rewards over any stretch of an episode, of either sign, with older ones decayed.

        That stands in for the largest return, and needs no wait for the episode's end.
        """
        self.recent_gain = max(0.0, self.args.gamma * self.recent_gain + reward)
        self.recent_cost = max(0.0, self.args.gamma * self.recent_cost - reward)
        self.largest_return = max(self.largest_return, self.recent_gain, self.recent_cost)
        if terminal:  # values reach past a time limit, so the sums do too
            self.recent_gain = self.recent_cost = 0.0

    def augmented(self, obs: Obs) -> Obs:
        return obs | {"image": shift(obs["image"], self.args.random_shift)} if self.args.random_shift else obs

    def loss(self, batch: Batch) -> Tensor:
        args = self.args
        obs, next_obs = self.augmented(batch.obs), self.augmented(batch.next_obs)
        with torch.no_grad():
            next_outputs = self.target(next_obs)
            next_action = self.values(self.online(next_obs) if args.double_q else next_outputs).argmax(1)
            next_outputs = pick(next_outputs, next_action)  # [B, Z]
            reward, discount = (batch.reward / self.unit)[:, None], batch.discount[:, None]
        outputs = pick(self.online(obs), batch.action.long())
        if args.agent == "dqn":
            return F.mse_loss(outputs, reward + discount * next_outputs)
        target = project(next_outputs.softmax(1), reward + discount * self.atoms, args.v_min, args.v_max)
        return F.cross_entropy(outputs, target)

    def descend(self, loss: Tensor) -> None:
        """One step of the optimiser, and then of each norm's power iteration."""
        self.optimizer.zero_grad()
        loss.backward()
        before = {}
        for tracked in (layer for layer in self.online.norms.values() if not layer.applied):
            if self.args.divide_by_norm == "gradient":
                tracked.layer.weight.grad /= tracked.excess(tracked.norm)
            if self.args.divide_by_norm == "learning_rate":
                before[tracked] = tracked.layer.weight.detach().clone()
        self.optimizer.step()
        for tracked, start in before.items():  # undoing part of the step needs no norm on the host, as a rate would
            tracked.layer.weight.data.lerp_(start, 1 - 1 / tracked.excess(tracked.norm).clamp(min=1))
        for layer in self.online.norms.values():
            layer.power_iteration()

    def update(self, batch: Batch, number: int) -> dict[str, Tensor]:
        """One step. Whatever is put into `metrics` is logged."""
        args = self.args
        if args.adaptive_support:
            self.unit.fill_(self.largest_return)
        if args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        metrics = dict(loss=self.loss(batch))
        self.descend(metrics["loss"])
        if number % max(1, args.target_network_frequency // args.train_frequency) == 0:
            self.target.load_state_dict(self.online.state_dict())
        # Cloned, since the next replay of a CUDA graph overwrites its outputs.
        return {f"losses/{name}": value.detach().clone() for name, value in metrics.items()}

    def probe(self, obs: Obs) -> dict[str, Tensor]:
        """Diagnostics on replayed states. The Jacobian is with respect to images as the network scales them."""
        obs = {key: part.float().requires_grad_() for key, part in obs.items()}
        best = self(*obs.values())[1].amax(1)
        gradients = dict(zip(obs, torch.autograd.grad(best.sum(), list(obs.values())), strict=True))
        if "image" in gradients:
            gradients["image"] = gradients["image"] * self.online.pixel_range
        slopes = torch.cat([part.flatten(1) for part in gradients.values()], dim=1).norm(dim=1)  # [B]
        with torch.no_grad():
            rank = effective_rank(self.online.mlp[:-1](self.online.encode(obs)))
        metrics = {"losses/q_values": best.detach().mean(), "charts/value_unit": self.unit, "probes/feature_rank": rank}
        metrics |= {"probes/jacobian_norm": slopes.mean(), "probes/jacobian_norm_max": slopes.max()}
        return metrics | {f"probes/norm_{place}": layer.norm for place, layer in self.online.norms.items()}


# ---- Training ----


@dataclass
class Progress:
    """The loop's variables. A checkpoint holds these, and no local one."""

    step: int = 0
    updates: int = 0
    updates_owed: float = 0.0
    episodes_left: float = math.inf  # of a bsuite id's own number
    episodes: list[tuple[float, int]] = field(default_factory=list)  # returns and lengths since the last log
    losses: dict[str, float] = field(default_factory=dict)
    score: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    best_return: float = -math.inf

    def finished(self, args: Args) -> bool:
        return self.step >= args.total_timesteps or self.episodes_left <= 0


@calls.one_run_at_a_time
def train(args: Args, callback: Callback | None = None) -> dict[str, float]:
    """Train, or resume, and return the last evaluation, with any bsuite score."""
    device = set_up_torch(args)
    vet(args)
    with Episodes(make_env(args, TRAIN_STREAM), args) as env, Run(args, callback) as run:
        obs, _ = env.reset()
        agent = Agent(obs, env, args, device)
        where: Any = dict(device=device, replay_device=args.replay_device)
        sampling: Any = dict(stack=args.frame_stack, n_step=args.n_step, gamma=args.gamma)
        replay = Replay(args.buffer_size, newest(obs), 1, **where, **sampling)
        replay.start_episode(newest(obs))
        shapes = " and ".join(f"{key} {list(part.shape)}" for key, part in newest(obs).items())
        print(f"replay: {replay.nbytes / 1e9:.2f} GB when full, of {shapes}")
        now = Progress()
        if not run.start(agent, now, {"replay": replay, "episode": env}):  # which loads the checkpoint, if there is one
            return now.score
        has_pictures = "image" in obs and pixel_range(env) == 255 and obs["image"].shape[2] in (1, 3)
        record_environment(env, newest(obs)["image"].expand(3, -1, -1) if has_pictures else None, run.dir)
        if not env.came_back(newest(env.obs), replay.newest):
            replay.start_episode(newest(env.reset()[0]))

        while not now.finished(args):
            with run.timing("collect"):
                is_random = random.random() < epsilon(args, now.step)
                action = random.randrange(agent.online.num_actions) if is_random else agent.act(env.obs)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                reward = max(-1.0, min(reward, 1.0)) if args.clip_rewards else reward
                terminal = terminated or env.lost_life  # on Atari, that ends the value but not the episode
                replay.add(torch.tensor(action), reward, newest(next_obs), terminal)
                agent.observe(reward, terminal)
                now.step += env.repeat
                if terminated or truncated:
                    now.episodes.append((env.total, env.length))
                    env.write_csv(run.dir / "bsuite")
                    env.reset()
                    now.episodes_left = env.budget - env.number
                if terminal or truncated:
                    replay.start_episode(newest(env.obs))

            with run.timing("update"):
                now.updates_owed += env.repeat / args.train_frequency if now.step >= args.learning_starts else 0
                losses: dict[str, Tensor] = {}
                while now.updates_owed >= 1:
                    losses |= agent.update(replay.sample(args.batch_size), now.updates)
                    now.updates += 1
                    now.updates_owed -= 1
                now.losses |= finite_floats(losses)

            if run.passed(args.log_every):
                with own_random_numbers(args):
                    probes = finite_floats(agent.probe(replay.sample(args.probe_size).obs))
                run.log(now.losses | probes | charts(args, now))
                now.episodes.clear()
                run.bar.total = round(min(args.total_timesteps, now.step * env.budget / max(1, env.number)))
            if run.passed(args.eval_every) or now.finished(args):
                with run.timing("evaluate"), own_random_numbers(args):
                    score = evaluate(agent, now.step, run.dir / "videos" / f"{now.step}.mp4")
                    score |= env.bsuite_score(run.dir / "bsuite") if now.finished(args) else {}
                    if has_pictures:
                        images = agent.augmented(replay.sample(8).obs)["image"]
                        run.show("agent/augmented_observations", images[:, -1].expand(-1, 3, -1, -1))
                run.record(score)
            run.safe_point()
    return now.score


def charts(args: Args, now: Progress) -> dict[str, float]:
    values = dict(
        updates=now.updates, epsilon=epsilon(args, now.step), sticky_probability=sticky_chance(args, now.step)
    )
    if now.episodes:
        values["episodic_return"], values["episodic_length"] = np.mean(now.episodes, axis=0).tolist()
    return {f"charts/{name}": value for name, value in values.items()}


def evaluate(agent: Agent, step: int, video: Path) -> dict[str, float]:
    """Plays at every sticky chance in the schedule. The one that holds at this step gives the main score."""
    args = agent.args
    current, chances = sticky_chance(args, step), sorted(set(sticky_schedule(args).values()))
    scores = {each: play(agent, each, video if args.capture_video and each == current else None) for each in chances}
    by_chance = {f"eval/return_sticky_{chance:g}": score["eval/episodic_return"] for chance, score in scores.items()}
    return scores[current] | (by_chance if len(chances) > 1 else {})


def play(agent: Agent, sticky: float, video: Path | None) -> dict[str, float]:
    """The same episodes each time. That takes a new environment, since bsuite is seeded only once."""
    args = agent.args
    rng = np.random.default_rng(seed_of(args, args.env_id, EVAL_STREAM))
    returns, successes, frames = [], [], []
    with own_random_numbers(args), make_env(args) as env:
        make_sticky(env, sticky)
        for number in range(args.num_eval_episodes):
            obs, _ = env.reset(seed=evaluation_seed(args, number))
            total, done = 0.0, False
            while not done:
                action = rng.integers(agent.online.num_actions) if rng.random() < args.eval_epsilon else agent.act(obs)
                obs, reward, terminated, truncated, info = env.step(action)
                total += float(reward)
                done = terminated or truncated
                if video and number == 0:
                    frames.append(video_frame(env))
            returns.append(total)
            successes.append(info.get("succeeded"))
    if video:
        write_video(video, frames, fps=env.metadata.get("render_fps", 15))
    return summarise(returns, successes)


def newest(obs: Obs) -> Obs:
    """The last frame of a stack, which is all that the replay stores."""
    return {key: stack[0, -1] for key, stack in obs.items()}


# ---- Environment ----


def make_env(args: Args, stream: int = EVAL_STREAM) -> gym.Env:
    return wrapped(user_env(args, stream), args)


def user_env(args: Args, stream: int = EVAL_STREAM) -> gym.Env:
    """As a trained policy expects it: with its own observations and actions, sticky, and for Atari preprocessed."""
    return open_task(args, stream)


def wrapped(env: gym.Env, args: Args) -> gym.Env:
    """A trained policy applies the observation and action wrappers that are listed here."""
    env = senses = observed(Choices(env), args)
    if senses.cameras and not isinstance(senses, Grid):  # a grid is seen cell for cell
        env = Pixels(env, args.image_size)
    return FrameStack(env, args.frame_stack)


class Pixels(gym.ObservationWrapper):
    """Turns the "cameras" into one uint8 "image", [3, size, size], in which they stand side by side."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        self.size = size

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        panels = [self.resized(torch.from_numpy(frame).permute(2, 0, 1)) for frame in observation.pop("cameras")]
        return {"image": self.resized(torch.cat(panels, dim=2)).numpy()} | observation

    def resized(self, image: Tensor) -> Tensor:
        if image.shape[1:] == (self.size, self.size):
            return image
        return F.interpolate(image[None], self.size, mode="bilinear", antialias=True)[0]


class FrameStack(gym.ObservationWrapper):
    """Gives the latest observations as tensors, with a batch of one: [1, K, ...] each."""

    def __init__(self, env: gym.Env, length: int) -> None:
        super().__init__(env)
        self.length = length
        self.frames: deque[dict[str, np.ndarray]] = deque(maxlen=length)

    def reset(self, **options: Any) -> tuple[Obs, dict[str, Any]]:
        self.frames.clear()
        return super().reset(**options)

    def observation(self, observation: dict[str, np.ndarray]) -> Obs:
        self.frames.extend([observation] * (1 if self.frames else self.length))
        return {key: torch.from_numpy(np.array([[frame[key] for frame in self.frames]])) for key in observation}


# ---- A trained run ----


def load_policy(source: str | Path) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/your-environment.md shows its use."""
    path = Path(source).expanduser()
    state = read_checkpoint(path)
    refuse_a_sweep(state)
    args = replace(Args(**settings_of(state) | FOR_PLAYING), device="cpu")
    env = wrapped(StandIn(path), args)
    with own_random_numbers(args):
        agent = Agent(env.reset()[0], env, args, torch.device("cpu"))
    load_weights(agent, state)
    return GreedyPolicy(agent, env, args)


def evaluate_weights(args: Args, state: dict[str, Any], video: Path) -> dict[str, float]:
    """For --eval-only."""
    with make_env(args) as env:
        check_spaces(env, args.run_dir)
        agent = Agent(env.reset(seed=0)[0], env, args, chosen_device(args))
    load_weights(agent, state)
    return evaluate(agent, state["step"], video)


# ---- This script's flags ----

ALSO_MAY_CHANGE = {"mnist_dir"}  # on resuming, besides MAY_CHANGE. Other digits are refused
EVALUATION_MAY_CHANGE = {"seed", "num_eval_episodes", "env_id", "env_kwargs", "max_episode_steps"}
SWEEP_ONLY = {"ensemble_size", "ensemble_policy", "mask_probability", "prior_scale", "dropout", "novelty_bonus"}
SWEEP_ONLY |= {"priority", "priority_exponent", "priority_beta_steps", "slow_down_every", "decay_updates"}
SWEEP_ONLY |= {"stop_when_solved", "no_stop_when_solved"}
SWEEP_ONLY -= vars(Args()).keys()  # a copy may give one of these names a meaning of its own
SWEEP_FLAGS = tyro.conf.arg(aliases=["--" + name.replace("_", "-") for name in sorted(SWEEP_ONLY)], metavar="")


@dataclass(frozen=True)
class Flags(Args):
    sweep_only: Annotated[tuple[str, ...] | None, SWEEP_FLAGS] = None  # these belong to solorl-c51-sweep

    def __post_init__(self) -> None:
        if self.sweep_only is not None:
            moved = "ensembles, dropout, priorities, the bonus, and slowing down or stopping early"
            raise UserError(f"{moved} have moved to solorl-c51-sweep: give it the same flags")


def refuse_a_sweep(state: dict[str, Any]) -> None:
    if "ensemble_size" in SWEEP_ONLY & state["args"].keys():
        raise UserError(f"{state['path']} is from solorl-c51-sweep: open it with that, or with extras.c51_sweep")


@calls.taking(Flags)
def make_args(**flags: Any) -> Args:
    """Turns flags into settings, as in `make_args(env_id="CartPole-v1", seed=2)`."""
    if has_results(flags.get("run_dir")):
        refuse_a_sweep(read_checkpoint(Path(flags["run_dir"], flags.get("snapshot") or "")))
    earlier = stored_settings(flags)
    flags = name_the_task(flags, earlier, Args.env_id)
    args = settled(earlier or frame_defaults(settled({}, flags)), flags)
    if suite(args.env_id) == "bsuite" and len(ids := requested_ids(args.env_id)) > 1:
        raise UserError(f"{args.env_id} names {len(ids)} ids: give one, such as {ids[0]}, or use solorl-c51-sweep")
    if args.epsilon_decay == "geometric" and (args.start_e == 0) != (args.end_e == 0):
        raise UserError("a geometric decay cannot start or end at 0: use --epsilon-decay linear, or set both ends to 0")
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
