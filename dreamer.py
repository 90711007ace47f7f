"""DreamerV3: a world model, and a policy learned inside it (Hafner et al., 2023, https://arxiv.org/abs/2301.04104).

    python dreamer.py

Top to bottom: settings, networks, targets and the optimiser, the agent, the training loop and the environment. The rest
is checkpoints, logs and the command line. docs/dreamer.md has the scores, where the defaults depart from the paper, and
how to train offline. To learn from a text or video prompt instead of a reward, see genrl.py.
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
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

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
from common.replay import Obs, SequenceReplay, Sequences
from common.ring import send
from common.video import render_on
from solorl_tasks import calls, offline
from solorl_tasks.actions import Countable, OneHotActions, UnitActions
from solorl_tasks.calls import Callback, flag
from solorl_tasks.data_settings import GUESSED_REPEAT, NO_ENV
from solorl_tasks.naming import dm_domain, has_still_scene, name_the_task, video_name
from solorl_tasks.observations import Senses
from solorl_tasks.opening import open_env
from solorl_tasks.recorded import Recorded, film_best_and_worst, write_open_loop
from solorl_tasks.recurrent_policy import RecurrentPolicy
from solorl_tasks.seeded import EVAL_STREAM, describe, evaluation_seed, summarise
from solorl_tasks.sensors import in_sensor_order, listed, observed_keys, seen_defaults
from solorl_tasks.stand_in import Policy, StandIn, check_spaces, record_environment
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
    """DreamerV3, online or from stored episodes."""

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
    capture_video: bool = False  # film each evaluation's best and worst episodes, and predicted frames
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # environment steps between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of matrix products; auto is bfloat16 if a GPU has it

    # Task
    env_id: str = "dm_control/cartpole-swingup-v0"
    """any Gymnasium id, or my_module:MyEnv-v0; with --data-dir, 'none' evaluates nothing"""
    env_kwargs: str = "{}"  # its constructor's arguments, as JSON. For dm_control, the task's and "camera_id"
    max_episode_steps: Count = 0  # the time limit; 0 takes the environment's own, or else 1,000
    encoder_type: Literal["pixel", "state"] = "state"  # what the agent observes; pixel if the observation has an image
    obs_keys: str = ""
    """what to observe, joined by commas: keys of a Dict (a.b if nested), and `render` for the rendered frame. The
    default is all of the observation, or from pixels the rendering if the observation has no image"""
    sensors: str = ""  # the keys that make the state, in order, joined by commas; from pixels, seen beside the frames
    action_repeat: Size = 8  # environment steps per agent step; the default depends on the task
    image_size: Annotated[int, "[1, 8192]"] = 32  # the side of the frames that the agent sees
    render_size: Annotated[int, "[1, 16384]"] = 64  # the side at which dm_control draws them
    cheap_render: bool = True  # render MuJoCo with coarse shapes and no shadows or reflections
    old_env: bool = False  # see the environment as the first releases did, for their runs: see CHANGELOG.md
    frame_stack: Annotated[int, "[1, 1e4]"] = 1  # frames seen at once
    random_shift: Annotated[int, "[0, 1e6]"] = 0  # move each training sequence by up to this many pixels

    # Data and weights
    save_episodes: Literal["none", "train", "eval", "all"] = "none"  # write these as .npz files in the run directory
    data_dir: str | None = None  # train offline, from every .npz episode below this folder
    init_from: str | None = None  # start with the weights and settings of another run: its directory, or a .pt file
    reset: str = ""
    """parts that start afresh all the same, joined by commas: world_model (or its dynamics, reward), actor, critic"""
    freeze: str = ""  # parts that do not learn, named in the same way

    # Schedule
    total_timesteps: Size = 100_000
    """the budget. All of these count environment steps, action repeat included; offline, as many updates are made"""
    learning_starts: Count = 4_000  # steps before the first update
    eval_every: Size = 20_000  # steps between evaluations; the last step always has one
    log_every: Size = 1_000  # steps between logs of the losses
    num_eval_episodes: Size = 10  # episodes per evaluation

    # Network
    deter_dim: Annotated[int, "[1, 1e6]"] = 128  # the size of the recurrent state, a multiple of 8
    hidden_dim: Annotated[int, "[1, 1e6]"] = 128  # the width of the MLPs and of the RSSM's layers
    latents: Annotated[int, "[1, 1e6]"] = 32  # random variables in the latent state
    classes: Annotated[int, "[1, 1e6]"] = 4  # the values that each takes, if categorical
    latent_type: Literal["categorical", "gaussian"] = "categorical"  # their distribution
    layer_norm: bool = True  # use LayerNorm for the paper's RMSNorm, which has no fused kernel on a CPU
    standardise: bool = True  # scale a state by the first steps' spread
    image_net: Literal["mlp", "moments", "conv"] = "mlp"
    """conv is the paper's; mlp reads and draws frames less their mean; moments reads only where each colour is"""
    conv_depth: Annotated[int, "[1, 1e6]"] = 4  # the convolutions have 2, 3, 4 and 4 times this many channels
    bins: Annotated[int, "[3, 255]"] = 127  # an odd number of two-hot bins: 255 reach 4.9e8, and 127 reach 20,000

    # Learning
    buffer_size: Size = 100_000  # observations in replay, online: one per agent step and one per reset
    batch_size: Annotated[int, "[1, 1e7]"] = 16  # sequences per update
    batch_length: Annotated[int, "[2, 1e6]"] = 12  # agent steps per sequence
    replay_context: bool = True
    """start each sequence from the latent state last seen there, instead of zeros. Checkpoints then hold them all"""
    train_ratio: Positive = 128.0  # replayed steps per agent step; in the fast preset, 16 or 32 times the repeat
    learning_rate: Positive = 2e-3  # of all the networks but the actor
    actor_rate: Positive = 0.25  # the actor's learning rate, as a share of that
    warmup: Count = 100  # updates over which the learning rate rises from zero
    reconstruction_weight: Positive = 10.0  # the weight of the decoder's loss
    free_nats: Weight = 1.0  # the KL divergence that costs nothing
    imagination_horizon: Annotated[int, "[1, 1e5]"] = 10  # agent steps imagined from each replayed state
    gamma: Annotated[float, "(0, 1]"] = 0.97  # the discount per agent step
    return_lambda: Share = 0.95  # how far returns look ahead before they trust the critic
    entropy_weight: Weight = 3e-3  # the weight of the actor's entropy bonus


# fmt: off
SIZES: dict[str, dict[str, Any]] = {
    name: dict(deter_dim=8 * width, hidden_dim=width, latents=32, classes=width // 16, conv_depth=width // 16)
    | dict(image_net="conv", image_size=64, bins=255, layer_norm=False)
    for name, width in {"1M": 64, "12M": 256, "25M": 384, "50M": 512, "200M": 1024}.items()
}
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": SIZES["12M"] | dict(
        threads=0, checkpoint_seconds=600.0, action_repeat=2, cheap_render=False, total_timesteps=500_000,
        learning_starts=2048, buffer_size=600_000, batch_length=64, train_ratio=512.0, learning_rate=4e-5, warmup=1000,
        actor_rate=1.0, reconstruction_weight=1.0, imagination_horizon=15, gamma=1 - 1 / 333, entropy_weight=3e-4,
        standardise=False,
    ),
    "debug": dict(
        action_repeat=8, total_timesteps=1200, learning_starts=400, eval_every=600, log_every=200, num_eval_episodes=1,
        image_size=16, deter_dim=16, hidden_dim=16, latents=4, conv_depth=2, buffer_size=1000, batch_size=4,
        batch_length=6, train_ratio=8.0, warmup=5, imagination_horizon=3,
    ),
}
ACTION_REPEATS = dict(cartpole=8, finger=2)  # other domains take 4, and other environments 1
REPLAYS = dict(finger=32.0)  # replayed steps per environment step in the fast preset; elsewhere 16
# The agent's attributes, under the names that --reset and --freeze take.
DYNAMICS = ("encoder", "rssm", "decoder", "continue_head", "scaler")
PARTS = dict(
    world_model=(*DYNAMICS, "reward_head"), dynamics=DYNAMICS, reward=("reward_head",), actor=("actor", "return_range"),
    critic=("critic", "slow_critic"),
)
# fmt: on


def preset_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the preset, the task and the other settings that were given."""
    preset, env_id = given.get("preset", Args.preset), given.get("env_id", Args.env_id)
    defaults = vars(Args(action_repeat=ACTION_REPEATS.get(dm_domain(env_id), 4))) | PRESETS[preset]
    if env_id != NO_ENV and not dm_domain(env_id):
        defaults["action_repeat"] = 1
    elif given.get("data_dir"):
        defaults["action_repeat"] = GUESSED_REPEAT
    if preset == "fast":  # so that a budget costs the same at every action repeat
        defaults["train_ratio"] = REPLAYS.get(dm_domain(env_id), 16.0) * (defaults | given)["action_repeat"]
    is_still = has_still_scene(env_id, given.get("env_kwargs", "{}")) and not given.get("random_shift")
    if preset == "fast" and given.get("encoder_type") == "pixel" and is_still and not given.get("init_from"):
        defaults["image_net"] = "moments"  # not for --init-from, whose weights may come with no settings, from an MLP
    if preset == "paper" and given.get("encoder_type") == "pixel":
        defaults["total_timesteps"] = 1_000_000
    return defaults


def modules_of(parts: str) -> set[str]:
    """The agent's attributes that a --reset or --freeze names."""
    names = listed(parts.replace("-", "_"))
    if unknown := set(names) - PARTS.keys():
        raise UserError(f"no part {min(unknown)!r} to reset or freeze: use {', '.join(PARTS)}")
    return {module for name in names for module in PARTS[name]}


def frame_stack(args: Args) -> int:
    return args.frame_stack if args.encoder_type == "pixel" else 1


# ---- Networks ----
# T is time, B the batch and K the frame stack. A latent state is [h, z], the recurrent part and the random one.
# An observation is a dict of an "image", [..., K, 3, H, W] in uint8, or a "vector", [..., K, D], or both.

BLOCKS = 8
UNIFORM_MIX = 0.01


def initialise(weight: Tensor, fan_in: int, scale: float = 1.0) -> Tensor:
    # The factor restores the variance that truncating takes away.
    return nn.init.trunc_normal_(weight.data).mul_(scale * 1.1368 / math.sqrt(fan_in))


def linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    module = nn.Linear(inputs, outputs)
    initialise(module.weight, inputs, scale)
    nn.init.zeros_(module.bias)
    return module


class NormAct(nn.Module):
    """RMSNorm in float32, then SiLU. Subtracting the mean first makes it LayerNorm."""

    subtracts_mean = False

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        norm = F.layer_norm if self.subtracts_mean else F.rms_norm
        return F.silu(norm(x.float(), self.weight.shape, self.weight, eps=1e-4))


def mlp(inputs: int, width: int, layers: int = 1, outputs: int = 0, scale: float = 1.0) -> nn.Sequential:
    """`scale` multiplies the first weights of the output layer, if there is one."""
    modules = nn.Sequential()
    for size in [inputs] + [width] * (layers - 1):
        modules.extend([linear(size, width), NormAct(width)])
    return modules.append(linear(width, outputs, scale)) if outputs else modules


class BlockLinear(nn.Module):
    """A block-diagonal map from [B, inputs] to [B, BLOCKS, outputs / BLOCKS]."""

    def __init__(self, inputs: int, outputs: int, fan_in: int | None = None) -> None:
        super().__init__()
        weight = torch.empty(BLOCKS, inputs // BLOCKS, outputs // BLOCKS)
        self.weight = nn.Parameter(initialise(weight, fan_in or inputs))
        self.bias = nn.Parameter(torch.zeros(BLOCKS, 1, outputs // BLOCKS))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.unflatten(1, (BLOCKS, -1)).transpose(0, 1), self.weight).transpose(0, 1)


class Categorical(nn.Module):
    """Distributions are probabilities, [..., classes, latents]. A CPU is slow when a short axis is last."""

    draw_noise = staticmethod(torch.rand)

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.size = self.parameter_size = args.latents * args.classes
        self.values = nn.Buffer(torch.arange(args.classes)[:, None], persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        classes = len(self.values)
        return (1 - UNIFORM_MIX) * logits.float().unflatten(-1, (classes, -1)).softmax(-2) + UNIFORM_MIX / classes

    def sample(self, probs: Tensor, noise: Tensor) -> Tensor:
        """One-hot, with the gradient of the probabilities."""
        fixed = probs.detach()
        chosen = (fixed[..., :-1, :].cumsum(-2) < noise[..., None, :]).sum(-2, keepdim=True) == self.values
        return (chosen + (probs - fixed)).flatten(-2)

    def kl(self, p: Tensor, q: Tensor) -> Tensor:
        return (p * (p / q).log()).sum((-2, -1))


class Gaussian(nn.Module):
    """Distributions are means and deviations, [..., 2, latents]."""

    draw_noise = staticmethod(torch.randn)

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.size = args.latents
        self.parameter_size = 2 * args.latents

    def forward(self, outputs: Tensor) -> Tensor:
        mean, raw = outputs.float().chunk(2, -1)
        return torch.stack([mean, 0.1 + 2 * (raw / 2).sigmoid()], -2)

    def sample(self, distribution: Tensor, noise: Tensor) -> Tensor:
        mean, std = distribution.unbind(-2)
        return mean + std * noise

    def kl(self, p: Tensor, q: Tensor) -> Tensor:
        (p_mean, p_std), (q_mean, q_std) = p.unbind(-2), q.unbind(-2)
        return ((q_std / p_std).log() + (p_std**2 + (p_mean - q_mean) ** 2) / (2 * q_std**2) - 0.5).sum(-1)


class RSSM(nn.Module):
    """The recurrent state-space model."""

    def __init__(self, embed_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        if args.deter_dim % BLOCKS:
            raise UserError(f"--deter-dim must be a multiple of {BLOCKS}")
        deter, width = args.deter_dim, args.hidden_dim
        self.latents = args.latents
        self.latent = Categorical(args) if args.latent_type == "categorical" else Gaussian(args)
        self.sizes = [deter, self.latent.size]
        self.from_h = mlp(deter, width)
        self.from_z = mlp(self.latent.size, width)
        self.from_action = mlp(action_dim, width)
        # Every block reads its part of h and all three inputs. The inputs' share of that is one dense product.
        fan_in = deter + BLOCKS * 3 * width
        self.own_block = BlockLinear(deter, deter, fan_in)
        self.hidden_norm = NormAct(deter)
        self.all_blocks = nn.Parameter(initialise(torch.empty(3 * width, deter), fan_in))
        self.gates = BlockLinear(deter, 3 * deter)
        self.prior_net = mlp(deter, width, 2, self.latent.parameter_size)
        self.posterior_in = linear(deter + embed_dim, width)
        self.posterior_net = NormAct(width)
        self.posterior_out = linear(width, self.latent.parameter_size)

    def noise(self, *shape: int, generator: torch.Generator | None = None) -> Tensor:
        """What draws z from its distribution, [*shape, latents]."""
        return self.latent.draw_noise((*shape, self.latents), generator=generator, device=self.all_blocks.device)

    def advance(self, h: Tensor, z: Tensor, action_features: Tensor) -> Tensor:
        """The block GRU: the next h, [B, D]."""
        inputs = torch.cat([self.from_h(h), self.from_z(z), action_features], -1)
        hidden = self.hidden_norm(torch.addmm(self.own_block(h).flatten(1), inputs, self.all_blocks))
        reset, candidate, update = self.gates(hidden).float().chunk(3, -1)  # [B, BLOCKS, D / BLOCKS] each
        return h.view_as(update).lerp((reset.sigmoid() * candidate).tanh_(), (update - 1).sigmoid_()).flatten(1)

    def prior(self, h: Tensor) -> Tensor:
        return self.latent(self.prior_net(h))

    def observe(
        self, state: Tensor, embeds: Tensor, actions: Tensor, is_first: Tensor, noise: Tensor, step: Any = None
    ) -> tuple[Tensor, Tensor]:
        """From a state, [B, S], through sequences, [T, B, ...], to their states and their posteriors."""
        step = step or self.observe_step  # or its compiled twin
        h, z = state.split(self.sizes, -1)
        keep = 1 - is_first[..., None].float()
        # Of the posterior's first layer, the embedding's half runs for all steps at once, and only h's in the loop.
        h_weight, embed_weight = self.posterior_in.weight.tensor_split(self.sizes[:1], 1)
        evidence = F.linear(embeds, embed_weight, self.posterior_in.bias)
        h_weight = h_weight.T
        steps = []
        for inputs in zip(keep, self.from_action((actions * keep).clamp(-1, 1)), evidence, noise, strict=True):
            h, z, posterior = step(h, z, h_weight, inputs)
            steps.append((h, z, posterior))
        hs, zs, posteriors = (torch.stack(column) for column in zip(*steps, strict=True))
        return torch.cat([hs, zs], -1), posteriors

    def observe_step(self, h: Tensor, z: Tensor, h_weight: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        keep, action_features, evidence, noise = inputs
        h = self.advance(h * keep, z * keep, action_features)
        posterior = self.latent(self.posterior_out(self.posterior_net(torch.addmm(evidence, h, h_weight))))
        return h, self.latent.sample(posterior, noise), posterior

    def imagine(self, state: Tensor, action: Tensor) -> Tensor:
        """One step with no observation, [B, S]."""
        h, z = state.split(self.sizes, -1)
        h = self.advance(h, z, self.from_action(action.clamp(-1, 1)))
        return torch.cat([h, self.latent.sample(self.prior(h), self.noise(len(h)))], -1)


class Conv(nn.Conv2d):
    """A 5 x 5 convolution of [N, H, W, C], with 2 x 2 max-pooling after it or upsampling before it."""

    def __init__(self, inputs: int, outputs: int, upsample: bool) -> None:
        super().__init__(inputs, outputs, 5, padding=2)
        self.upsample = upsample
        initialise(self.weight, 25 * inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, input: Tensor) -> Tensor:
        x = input.permute(0, 3, 1, 2)
        x = super().forward(F.interpolate(x, scale_factor=2)) if self.upsample else F.max_pool2d(super().forward(x), 2)
        return x.permute(0, 2, 3, 1)


def conv_stages(channels: list[int], upsample: bool) -> list[nn.Module]:
    return [layer for pair in pairwise(channels) for layer in (Conv(*pair, upsample), NormAct(pair[1]))]


class ConvDecoder(nn.Module):
    def __init__(self, state_sizes: list[int], channels: list[int], args: Args) -> None:
        super().__init__()
        if args.image_size % 16 or args.conv_depth % 2:
            raise UserError("convolutions need an --image-size that is a multiple of 16, and an even --conv-depth")
        self.sizes = state_sizes
        self.grid = (args.image_size // 16, args.image_size // 16, channels[-1])
        self.from_h = BlockLinear(state_sizes[0], math.prod(self.grid))
        self.from_z = mlp(state_sizes[1], 2 * args.hidden_dim, 1, math.prod(self.grid))
        self.stages = nn.Sequential(NormAct(channels[-1]), *conv_stages(channels[::-1], upsample=True)[:-1])

    def forward(self, states: Tensor) -> Tensor:
        h, z = states.split(self.sizes, -1)
        # Each block of h draws an eighth of the channels, everywhere.
        from_h = self.from_h(h).unflatten(2, (*self.grid[:2], -1)).permute(0, 2, 3, 1, 4).flatten(3)
        return self.stages(from_h + self.from_z(z).unflatten(1, self.grid)).float().sigmoid() - 0.5


class ColourMoments(nn.Module):
    """The centre and spread of a few fixed colours. They follow a small object smoothly to places it has never been."""

    COLOURS = 12

    def __init__(self, side: int) -> None:
        super().__init__()
        self.colours = nn.Buffer(F.normalize(torch.randn(self.COLOURS, 3)))
        self.mean_and_unit = nn.Buffer(torch.tensor([[0.0], [1.0]]).repeat(1, 5 * self.COLOURS))
        y, x = torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * 2).T  # [pixels] each
        self.powers = nn.Buffer(torch.stack([x**0, y, x, y * y, x * x, x * y], 1) / len(x), persistent=False)

    def fit(self, frames: Tensor) -> None:
        """Whitens, so that the random colours tell apart the scene's own, however alike those are."""
        pixels = frames.transpose(0, 1).flatten(1).cpu()  # [3, N]
        variances, axes = torch.linalg.eigh(pixels @ pixels.T / pixels.shape[1])
        self.colours.copy_(self.colours.cpu() @ (axes * (variances + 1e-3 * variances.max() + 1e-9).rsqrt() @ axes.T))
        moments = self(frames)
        self.mean_and_unit.copy_(torch.stack([moments.mean(0), moments.std(0).clamp(min=0.01)]))

    def forward(self, frames: Tensor) -> Tensor:
        """From frames less their background, [..., 3, H, W], to [..., 5 * COLOURS]."""
        # In float32, because a spread is a small difference of large numbers.
        with torch.autocast("cpu" if frames.is_meta else frames.device.type, enabled=False):
            sums = (self.colours @ frames.flatten(-2)).relu_().square_() @ self.powers
        y, x, yy, xx, xy = (sums[..., 1:] / (sums[..., :1] + 0.01)).unbind(-1)
        moments = torch.stack([y, x, yy - y * y, xx - x * x, xy - x * y], -1).flatten(-2)
        return (moments - self.mean_and_unit[0]) / self.mean_and_unit[1]


class Scaler(nn.Module):
    """Turns observations, [N, K, ...], into what the encoder reads and the decoder predicts."""

    def __init__(self, example: Obs, args: Args) -> None:
        super().__init__()
        pixels = "image" in example
        self.convolves = pixels and args.image_net == "conv"
        self.centre = nn.Buffer(torch.full(example["image"].shape[2:], 0.5)) if pixels else None
        self.moments = ColourMoments(args.image_size) if pixels and args.image_net == "moments" else None
        standardises = args.standardise and not pixels
        unchanged = torch.tensor([[0.0], [1.0]])
        self.mean_and_unit = nn.Buffer(unchanged.repeat(1, example["vector"].numel())) if standardises else None
        self.fitted = nn.Buffer(torch.tensor(self.convolves if pixels else not standardises))

    def is_fitted(self) -> bool:
        """--init-from may have brought the centre from a run that had no moments."""
        return bool(self.fitted and (not self.moments or self.moments.mean_and_unit[0].any()))

    def fit(self, obs: Obs) -> None:
        newest = next(iter(obs.values())).flatten(0, 1)[:, -1]  # the images, if there are any
        if self.centre is not None:  # an MLP sees the difference from the mean frame, which is little but what moves
            self.centre.copy_((newest.cpu().median(0).values if self.moments else newest.float().mean(0)) / 255)
            if self.moments:  # the median has no ghosts of things that stood still for an episode
                self.moments.fit(newest / 255 - self.centre)
        if self.mean_and_unit is not None:  # or the decoder would see to large velocities, and neglect small positions
            self.mean_and_unit.copy_(torch.stack([newest.mean(0), 2 * newest.std(0).clamp(min=0.01)]))
        self.fitted.fill_(True)

    def forward(self, obs: Obs) -> Obs:
        """Flat rows, but for images that are to be convolved: [N, H, W, 3 * K]."""
        scaled = {}
        if self.centre is not None:
            centred = obs["image"] / 255 - self.centre
            scaled["image"] = centred.flatten(1, 2).permute(0, 2, 3, 1) if self.convolves else centred.flatten(1)
            if self.moments:  # the decoder draws the image and the moments, and the encoder reads only those
                scaled["moments"] = symlog(self.moments(centred)).flatten(1)
        if self.mean_and_unit is not None:
            scaled["vector"] = symlog((obs["vector"] - self.mean_and_unit[0]) / self.mean_and_unit[1]).flatten(1)
        elif "vector" in obs:
            scaled["vector"] = symlog(obs["vector"]).flatten(1)
        return scaled

    def picture(self, scaled: Tensor) -> Tensor:
        """Back from scaled images to the newest frame of each, [N, 3, H, W] in uint8."""
        assert self.centre is not None
        stacks = (scaled.permute(0, 3, 1, 2) if self.convolves else scaled).reshape(len(scaled), -1, *self.centre.shape)
        return (255 * (stacks[:, -1] + self.centre)).round().clamp(0, 255).byte()


class TwoHot(nn.Module):
    """Predicts a number of any scale, as a distribution over exponentially spaced bins."""

    def __init__(self, inputs: int, layers: int, args: Args) -> None:
        super().__init__()
        if args.bins % 2 == 0:
            raise UserError("--bins must be odd")
        self.net = mlp(inputs, args.hidden_dim, layers, args.bins, scale=0.0)
        positive = (torch.arange(1, args.bins // 2 + 1) * 20 / 127).expm1()
        self.bins = nn.Buffer(torch.cat([-positive.flip(0), torch.zeros(1), positive]), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        """Log probabilities, [..., bins]."""
        return self.net(states).float().log_softmax(-1)

    def mean(self, log_probs: Tensor) -> Tensor:
        # Opposite bins are subtracted first, or rounding in the huge outer ones would swamp the result.
        half, probs = len(self.bins) // 2, log_probs.detach().exp()
        return (probs[..., -half:] - probs[..., :half].flip(-1)).mul_(self.bins[-half:]).sum(-1)

    def loss(self, log_probs: Tensor, *targets: Tensor) -> Tensor:
        """The cross-entropy to each target's two nearest bins, summed over the targets.

        Targets may have fewer steps than the predictions, which spares a slice of those and its gradient.
        """
        target = torch.stack(targets, -1)
        above = torch.bucketize(target, self.bins).clamp(1, len(self.bins) - 1)
        low, high = self.bins[above - 1], self.bins[above]
        below_log_prob, above_log_prob = log_probs.gather(-1, torch.cat([above - 1, above], -1)).chunk(2, -1)
        return -below_log_prob.lerp(above_log_prob, ((target - low) / (high - low)).clamp(0, 1)).sum(-1)


class GaussianActor(nn.Module):
    def __init__(self, inputs: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(inputs, args.hidden_dim, 3, 2 * action_dim, scale=0.01)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.net(states).float().chunk(2, -1)
        return mean.tanh(), 0.1 + 0.9 * (raw + 2).sigmoid()

    def act(self, states: Tensor, explore: bool = True) -> Tensor:
        mean, std = self(states)
        return mean + std * torch.randn_like(mean) if explore else mean

    def log_prob_and_entropy(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = self(states)
        log_scale = std.log() + math.log(2 * math.pi) / 2
        return (-(((actions - mean) / std) ** 2) / 2 - log_scale).sum(-1), (log_scale + 0.5).sum(-1)


class CategoricalActor(nn.Module):
    def __init__(self, inputs: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(inputs, args.hidden_dim, 3, action_dim, scale=0.01)

    def act(self, states: Tensor, explore: bool = True) -> Tensor:
        """One-hot. The largest logit plus Gumbel noise is a draw from the softmax."""
        logits = self.net(states).float()
        scores = logits - (-torch.rand_like(logits).log()).log() if explore else logits
        return torch.zeros_like(logits).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)

    def log_prob_and_entropy(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.net(states).float().log_softmax(-1)
        return (actions * log_probs).sum(-1), -(log_probs.exp() * log_probs).sum(-1)


# ---- Targets and optimiser ----

SLOW_CRITIC_RATE = 0.02
LOSS_WEIGHTS = dict(representation=0.1, replay_critic=0.3, entropy=0.0, value=0.0)  # the last two are only logged


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def random_shift(obs: Tensor, pixels: int) -> Tensor:
    """Move each sequence of [T, B, K, 3, H, W] as a whole, repeating the edges."""
    count, side = obs.shape[1], obs.shape[-1]
    shifts = torch.randint(-pixels, pixels + 1, (2, count, 1, 1, 1), device=obs.device)
    rows, columns = (shifts + torch.arange(side, device=obs.device)).clamp(0, side - 1)  # [B, 1, 1, side] each
    return obs.gather(-2, rows[..., None].expand_as(obs)).gather(-1, columns[..., None, :].expand_as(obs))


def lambda_returns(reward: Tensor, discount: Tensor, value: Tensor, trace: Tensor) -> Tensor:
    """All are [T, B], and belong to the state arrived at. Gives the return from each state but the last, [T - 1, B]."""
    immediate, onward = reward + discount * (1 - trace) * value, discount * trace
    returns = [value[-1]]
    for t in range(len(value) - 1, 0, -1):
        returns.append(immediate[t].addcmul(onward[t], returns[-1]))
    return torch.stack(returns[:0:-1])


class ReturnRange(nn.Module):
    """Tracks the 5th and 95th percentiles of the returns, and gives their distance, but at least 1."""

    def __init__(self, rate: float = 0.01) -> None:
        super().__init__()
        self.rate = rate
        self.percentiles = nn.Buffer(torch.zeros(2))

    def forward(self, returns: Tensor) -> Tensor:
        ordered, last = returns.flatten().sort().values, returns.numel() - 1
        places = [divmod(percent * last, 100) for percent in (5, 95)]
        found = [ordered[index].lerp(ordered[min(index + 1, last)], rest / 100) for index, rest in places]
        low, high = self.percentiles.lerp_(torch.stack(found), self.rate)
        return (high - low).clamp(min=1)


class LaProp(torch.optim.Optimizer):
    """Clips each gradient by its tensor's norm, divides by the running RMS, and only then applies momentum."""

    def __init__(self, weights: list[Tensor], learning_rates: list[float], warmup: int) -> None:
        super().__init__([dict(params=[w], lr=rate) for w, rate in zip(weights, learning_rates, strict=True)], {})
        self.weights = weights
        self.warmup = warmup
        # One flat vector for all the tensors, since the small ones cost more in calls than in arithmetic.
        self.sizes = [weight.numel() for weight in weights]
        zeros = weights[0].new_zeros(sum(self.sizes))
        self.state[weights[0]] = dict(momentum=zeros, square=zeros.clone(), count=zeros.new_zeros(()))

    @torch.no_grad()
    def step(self) -> Tensor:  # type: ignore[override]
        """Returns the norm of the gradient before clipping."""
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        if len(gradients) < len(self.weights):
            raise UserError("the loss misses a network: use it there, freeze it, or add it below the agent's optimiser")
        momentum, square, count = (self.state[self.weights[0]][name] for name in ("momentum", "square", "count"))
        norms, weight_norms = (torch.stack(torch._foreach_norm(each)) for each in (gradients, self.weights))
        excess = (norms / (0.3 * weight_norms.clamp(min=1e-3))).clamp(min=1)
        gradient = torch.cat([each.flatten() for each in torch._foreach_div(gradients, excess.unbind())])
        warmed = (count / self.warmup).clamp(max=1) if self.warmup else 1
        count.add_(1)
        square.lerp_(gradient.square(), 1 - 0.999)
        momentum.lerp_(gradient / ((square / (1 - 0.999**count)).sqrt_() + 1e-20), 1 - 0.9)
        steps = (momentum * (warmed / (1 - 0.9**count))).split(self.sizes)
        torch._foreach_mul_(steps, [group["lr"] for group in self.param_groups])
        torch._foreach_sub_(self.weights, [step.view_as(each) for step, each in zip(steps, self.weights, strict=True)])
        return norms.norm()


# ---- Agent ----

# Whether autocast may keep its cast weights. torch 2.5 reuses those cast under no_grad, and so loses their gradients.
CACHES = torch.__version__ >= "2.13"

Memory = tuple[Tensor, Tensor]  # the last latent state, [1, S], and the action taken in it, [1, A]


class Agent(nn.Module):
    """A checkpoint holds every network, buffer, optimiser and number that is an attribute, and refuses other kinds."""

    NOT_SAVED = ("args", "device", "frozen", "mixed", "seen")  # these follow from the settings

    def __init__(self, example: Obs, actions: gym.Space, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.device = device
        self.action_dim = gym.spaces.flatdim(actions)
        self.seen = list(example)
        self.scaler = Scaler(example, args)
        width, scaled = args.hidden_dim, self.scaler(example)
        channels = [3 * args.frame_stack] + [args.conv_depth * factor for factor in (2, 3, 4, 4)]
        self.encoder = nn.ModuleDict()  # a vector has its own network, or a few joints would be lost among the pixels
        embed_dim = 0
        for key, part in scaled.items():
            if key == "image" and "moments" in scaled:  # with pixels to read, it would learn episodes by heart
                continue
            if part.ndim == 2:
                self.encoder[key] = mlp(part.numel(), width, 3)
                embed_dim += width
            else:
                self.encoder[key] = nn.Sequential(*conv_stages(channels, upsample=False), nn.Flatten())
                embed_dim += (args.image_size // 16) ** 2 * channels[-1]
        self.rssm = RSSM(embed_dim, self.action_dim, args)
        self.state_dim = size = sum(self.rssm.sizes)
        self.decoder = nn.ModuleDict()
        for key, part in scaled.items():
            if part.ndim == 2:
                self.decoder[key] = mlp(size, width, 3, part.numel(), scale=0.0 if key == "image" else 1.0)
            else:
                self.decoder[key] = ConvDecoder(self.rssm.sizes, channels, args)
        self.reward_head = TwoHot(size, 1, args)
        self.continue_head = mlp(size, width, 1, 1)
        is_discrete = isinstance(actions, gym.spaces.MultiBinary)
        self.actor = (CategoricalActor if is_discrete else GaussianActor)(size, self.action_dim, args)
        self.critic = TwoHot(size, 3, args)
        self.frozen = modules_of(args.freeze)
        self.return_range = ReturnRange(rate=0.0) if "actor" in self.frozen else ReturnRange()
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        for module in self.modules():  # a network that `loss` is to train goes above this line
            if isinstance(module, NormAct):
                module.subtracts_mean = args.layer_norm
        for name in self.frozen:
            getattr(self, name).requires_grad_(False)
        self.to(device)

        weights = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        if not weights:
            raise UserError("--freeze leaves nothing to learn: name fewer parts")
        rates = [args.learning_rate * (args.actor_rate if name.startswith("actor.") else 1) for name in weights]
        self.optimizer = LaProp(list(weights.values()), rates, args.warmup)
        suits_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.mixed = args.precision == "bfloat16" or (args.precision == "auto" and suits_bfloat16)
        self.observe: Callable[..., tuple[Tensor, Tensor]] = self.rssm.observe
        if args.compile:  # the loops over time stay in Python: unrolled, they take the compiler 18 minutes
            compiled = partial(torch.compile, mode="reduce-overhead")
            self.observe = torch.compiler.disable(partial(self.observe, step=compiled(self.rssm.observe_step)))
            self.imagine = torch.compiler.disable(self.imagine)  # type: ignore[method-assign]
            for name in ("loss", "imagine_step"):
                setattr(self, name, compiled(getattr(self, name)))

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=CACHES) if self.mixed else nullcontext()

    def embed(self, obs: Obs) -> tuple[Tensor, Obs]:
        """From [T, B, K, ...] to the embeddings, [T, B, E], and the decoder's targets, [T * B, ...]."""
        targets = self.scaler({key: part.flatten(0, 1) for key, part in obs.items()})
        embeds = torch.cat([encoder(targets[key]) for key, encoder in self.encoder.items()], 1)
        return embeds.unflatten(0, next(iter(obs.values())).shape[:2]), targets

    def forward(
        self, obs: Tensor, state: Tensor, action: Tensor, noise: Tensor, vectors: Any = None, explore: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of the policy, in tensors only, so that it can be exported. `vectors` are those beside images.

        Returns the action, the latent state, and the posterior from which the noise drew it.
        """
        seen = {key: part[None] for key, part in zip(self.seen, (obs, vectors), strict=False)}
        with self.autocast():
            is_first = action.new_zeros(1, obs.shape[0])  # an episode's first state and action are zeros already
            states, posteriors = self.rssm.observe(state, self.embed(seen)[0], action[None], is_first, noise[None])
            return self.actor.act(states[0], explore), states[0], posteriors[0]

    def inputs(self, obs: Obs, memory: Memory | None, generator: torch.Generator | None) -> tuple[Tensor, ...]:
        """The arguments of `forward`, for a batch of one observation. An episode starts with no memory."""
        main, *vectors = obs.values()
        state, action = memory or (torch.zeros(1, self.state_dim), torch.zeros(1, self.action_dim))
        noise = self.rssm.noise(1, generator=generator)
        return tuple(send(each, self.device) for each in (main, state, action, noise, *vectors))

    @torch.no_grad()
    def act(self, obs: Obs, memory: Memory | None, explore: bool, generator: torch.Generator | None = None) -> Memory:
        """The next latent state, and the action on the CPU."""
        action, state, _ = self(*self.inputs(obs, memory, generator), explore=explore)
        action = action.cpu()
        require_finite(action=action, latent=state)
        return state, action.clamp(-1, 1)

    def world_model_losses(self, batch: Sequences) -> tuple[dict[str, Tensor], Tensor]:
        """Also returns the posterior states, [T, B, S]."""
        args, latent, obs = self.args, self.rssm.latent, batch.obs
        if args.random_shift and "image" in obs:
            obs = obs | {"image": random_shift(obs["image"], args.random_shift)}
        embeds, targets = self.embed(obs)
        start = batch.context if args.replay_context else batch.reward.new_zeros(batch.reward.shape[1], self.state_dim)
        noise = self.rssm.noise(*batch.reward.shape)
        states, posterior = self.observe(start, embeds, batch.action, batch.is_first, noise)
        prior = self.rssm.prior(states[..., : args.deter_dim])
        decoded = {key: decoder(states.flatten(0, 1)).float() for key, decoder in self.decoder.items()}
        error = torch.stack([F.mse_loss(decoded[key], targets[key], reduction="sum") for key in decoded]).sum()
        continues = args.gamma * ~batch.is_terminal[..., None]
        return dict(
            reconstruction=error / batch.reward.numel(),
            reward=self.reward_head.loss(self.reward_head(states), batch.reward).mean(),
            continuation=F.binary_cross_entropy_with_logits(self.continue_head(states).float(), continues),
            dynamics=latent.kl(posterior.detach(), prior).clamp(min=args.free_nats).mean(),
            representation=latent.kl(posterior, prior.detach()).clamp(min=args.free_nats).mean(),
        ), states

    def imagine_step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        action = self.actor.act(state)
        return action, self.rssm.imagine(state, action)

    @torch.no_grad()
    def imagine(self, start: Tensor) -> tuple[Tensor, Tensor]:
        """From [N, S] to the states, [H + 1, N, S], and the actions taken in them, [H, N, A]."""
        states, actions = [start], []
        for _ in range(self.args.imagination_horizon):
            action, state = self.imagine_step(states[-1])
            actions.append(action)
            states.append(state)
        return torch.stack(states), torch.stack(actions)

    def behaviour_losses(self, batch: Sequences, real_states: Tensor) -> dict[str, Tensor]:
        args, critic = self.args, self.critic
        states, actions = self.imagine(real_states.detach().flatten(0, 1))
        log_probs = critic(states)
        with torch.no_grad():
            value, slow_value = critic.mean(log_probs), critic.mean(self.slow_critic(states[:-1]))
            reward = self.reward_head.mean(self.reward_head(states))
            discount = self.continue_head(states).float().sigmoid()[..., 0]  # [H + 1, N], with gamma in it
            returns = lambda_returns(reward, discount, value, torch.full_like(value, args.return_lambda))
            advantage, weight = (returns - value[:-1]) / self.return_range(returns), discount[:-1].cumprod(0)

            # Along the real sequence, an episode's last state has no successor, and ends the trace.
            goes_on = ~batch.is_first.roll(-1, 0)
            imagined, slow_real = (x[0].view_as(batch.reward) for x in (returns, slow_value))
            real_returns = lambda_returns(
                batch.reward, args.gamma * ~batch.is_terminal, imagined, args.return_lambda * goes_on
            )
        log_prob, entropy = self.actor.log_prob_and_entropy(states[:-1], actions)
        return dict(
            actor=-(weight * (log_prob * advantage + args.entropy_weight * entropy)).mean(),
            critic=(weight * critic.loss(log_probs, returns, slow_value)).mean(),
            replay_critic=(goes_on[:-1] * critic.loss(critic(real_states[:-1]), real_returns, slow_real[:-1])).mean(),
            entropy=entropy.detach().mean(),
            value=value.mean(),
        )

    def loss(self, batch: Sequences) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The sum to descend, its terms with two statistics, and the posterior states. Each term is logged."""
        with self.autocast():
            terms, states = self.world_model_losses(batch)
            behaviour = {} if self.frozen >= {"actor", "critic"} else self.behaviour_losses(batch, states)
        terms = {**terms, **behaviour}
        weights = dict(reconstruction=self.args.reconstruction_weight, **LOSS_WEIGHTS)
        total = torch.stack([weights.get(name, 1.0) * term for name, term in terms.items()]).sum()
        return total, {name: term.detach() for name, term in terms.items()}, states.detach()

    def update(self, replay: SequenceReplay) -> dict[str, Tensor]:
        if self.args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        batch = replay.sample(self.args.batch_size)
        total, terms, states = self.loss(batch)
        self.optimizer.zero_grad()
        total.backward()
        terms["gradient_norm"] = self.optimizer.step()
        if "critic" not in self.frozen:
            slow, live = ([p.data for p in net.parameters()] for net in (self.slow_critic, self.critic))
            torch._foreach_lerp_(slow, live, SLOW_CRITIC_RATE)
        if self.args.replay_context:
            replay.remember(batch.rows, states)
        # Cloned, because the next replay of a CUDA graph overwrites its outputs.
        return {f"losses/{name}": term.clone() for name, term in terms.items()}

    @torch.no_grad()
    def open_loop(self, obs: Obs, actions: Tensor) -> Tensor:
        """The truth beside the model's view, [T, 3, H, 2 * W]. It sees the first fifth of [T, 1, ...], then actions."""
        seen, actions = max(1, len(actions) // 5), actions.to(self.device)
        embeds, targets = self.embed(send(obs, self.device))
        start, is_first = actions.new_zeros(1, self.state_dim), actions.new_zeros(seen, 1)
        states = list(self.rssm.observe(start, embeds[:seen], actions[:seen], is_first, self.rssm.noise(seen, 1))[0])
        for action in actions[seen:]:
            states.append(self.rssm.imagine(states[-1], action))
        drawn = self.scaler.picture(self.decoder["image"](torch.cat(states))).cpu()
        drawn[seen:, :, 0] = torch.tensor([[255], [0], [0]])  # a red bar while it predicts blind
        return torch.cat([self.scaler.picture(targets["image"]).cpu(), drawn], 3)


# ---- Training ----


@dataclass
class Progress:
    """The loop's variables. A checkpoint holds these, and no local one."""

    step: int = 0
    updates: int = 0
    updates_owed: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    score: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    best_return: float = -math.inf
    memory: Memory | None = None  # of the episode in progress

    def finished(self, args: Args) -> bool:
        return self.step >= args.total_timesteps


@calls.one_run_at_a_time
def train(args: Args, callback: Callback | None = None) -> dict[str, float]:
    """Train, or resume, and return the last evaluation. Offline there is no `env`, and there may be no `eval_env`."""
    device = set_up_torch(args)
    vet(args, side_by_side=not args.data_dir)
    with Run(args, callback) as run:
        eval_env = None if args.env_id == NO_ENV else run.enter_context(make_env(args))
        env = None if args.data_dir else run.enter_context(Recorded(make_env(args), args.seed))
        if env:
            agent = Agent(env.reset()[0], env.action_space, args, device)
            replay = make_replay(agent, env.obs, args.buffer_size)
            replay.start_episode(newest(env.obs))
            stores: dict[str, Any] = {"replay": replay, "episode": env}
        else:
            data = offline.Data(args, frame_stack(args), eval_env, device)
            agent = Agent(data.example, data.action_space, args, device)
            replay = make_replay(agent, data.example, data.dataset.rows)
            data.fill(replay)
            stores = {"data": data}
        if args.init_from and not has_results(args.run_dir):
            adopt_weights(agent, Path(args.init_from), modules_of(args.reset))
        updates_per_step = args.train_ratio / (args.batch_size * args.batch_length)
        print(f"{updates_per_step / args.action_repeat:.3g} updates per environment step")
        print(f"replay: {replay.nbytes / 1e9:.2f} GB when full")
        now = Progress()
        if not run.start(agent, now, stores):  # which loads the checkpoint, if there is one
            return now.score
        if eval_env:
            record_environment(eval_env, replay.newest.get("image"), run.dir)
        if env and not env.came_back(newest(env.obs), replay.newest):
            replay.start_episode(newest(env.reset()[0]))
            now.memory = None

        while not now.finished(args):
            learning = now.step >= args.learning_starts

            with run.timing("collect"):
                if env:
                    state, action = now.memory = agent.act(env.obs, now.memory, explore=True)
                    if args.replay_context:
                        replay.remember(torch.tensor([[replay.num_rows - 1]]), state[None])
                    next_obs, reward, terminated, _, info = env.step(action[0].numpy())
                    replay.add(action[0], reward, newest(next_obs), terminated)
                now.step += info["env_steps"] if env else args.action_repeat
                if env and env.done:
                    run.log({"charts/episodic_return": sum(env.episode.rewards), "charts/episodic_length": env.length})
                    if args.save_episodes in ("train", "all"):
                        env.episode.save(run.dir / "episodes" / "train" / f"{env.number:06d}.npz", args)
                    replay.start_episode(newest(env.reset()[0]))
                    now.memory = None

            with run.timing("update"):
                now.updates_owed += updates_per_step if learning and replay.num_rows >= args.batch_length else 0
                losses: dict[str, Tensor] = {}
                while now.updates_owed >= 1:
                    if now.updates == 0 and not agent.scaler.is_fitted():
                        agent.scaler.fit(replay.sample(64).obs)
                    losses = agent.update(replay)
                    if now.updates == 0:
                        require_optimizers(agent)
                    now.updates += 1
                    now.updates_owed -= 1
                now.losses |= finite_floats(losses)

            if now.losses and run.passed(args.log_every):
                run.log(now.losses | {"charts/updates": now.updates})
            if run.passed(args.eval_every) or now.finished(args):
                with run.timing("evaluate"), own_random_numbers(args):
                    video = run.dir / "videos" / f"{now.step}.mp4"
                    saved = run.dir / "episodes" / "eval" if args.save_episodes in ("eval", "all") else None
                    score = evaluate(agent, eval_env, video, saved) if eval_env else None
                    if args.encoder_type == "pixel" and replay.num_rows >= args.batch_length:
                        latest = replay.windows(torch.full((1,), replay.num_rows - replay.length, device=replay.device))
                        run.show("agent/open_loop", frames := agent.open_loop(latest.obs, latest.action))
                        if args.capture_video and not eval_env:
                            write_open_loop(video, frames)
                if score:
                    run.record(score)
                else:
                    tqdm.write(f"step {now.step}: not evaluated, for want of an --env-id")
            run.safe_point()
    return now.score


def require_optimizers(agent: Agent) -> None:
    """A network that a copy uses in the loss, but adds below the agent's optimiser, would silently learn nothing."""
    optimizers = [value for value in vars(agent).values() if isinstance(value, torch.optim.Optimizer)]
    trained = {weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}
    for name, weight in agent.named_parameters():
        if weight.grad is not None and weight not in trained:
            raise UserError(f"no optimiser trains {name}: add its network above the marked line of Agent.__init__")


def evaluate(agent: Agent, env: gym.Env, video: Path, episode_folder: Path | None = None) -> dict[str, float]:
    """Run the policy's likeliest action on fixed seeds, which also seed the latents. Files take `video`'s name."""
    args, played = agent.args, Recorded(env, agent.args.seed, EVAL_STREAM)
    episodes = []
    for number in range(args.num_eval_episodes):
        played.reset()
        memory, generator = None, torch.Generator(agent.device).manual_seed(evaluation_seed(args, number))
        while not played.done:
            _, action = memory = agent.act(played.obs, memory, explore=False, generator=generator)
            played.step(action[0].numpy())
        episodes.append(played.episode)
        if episode_folder:
            played.episode.save(episode_folder / f"{video.stem}-{number}.npz", args)
    if args.capture_video:
        best = film_best_and_worst(episodes, env, video, args.action_repeat)
        if args.encoder_type == "pixel":
            write_open_loop(video, agent.open_loop(*best.start(length=50)))
    return summarise([sum(episode.rewards) for episode in episodes], [episode.succeeded for episode in episodes])


def make_replay(agent: Agent, example: Obs, capacity: int) -> SequenceReplay:
    args = agent.args
    where: Any = dict(device=agent.device, replay_device=args.replay_device)
    sizes = dict(length=args.batch_length, stack=frame_stack(args), context_dim=agent.state_dim * args.replay_context)
    return SequenceReplay(capacity, newest(example), agent.action_dim, **where, **sizes)


def newest(obs: Obs) -> Obs:
    """The last frame of a stack, which is all that the replay stores."""
    return {key: stack[0, -1] for key, stack in obs.items()}


# ---- Environment ----


def make_env(args: Args) -> gym.Env:
    return wrapped(user_env(args), args)


def user_env(args: Args) -> gym.Env:
    """As a trained policy expects it: with its own observations and actions, and rendering what the agent sees."""
    camera_size = args.render_size if args.encoder_type == "pixel" else 0
    return in_sensor_order(open_env(args, camera_size, args.cheap_render))


def wrapped(env: gym.Env, args: Args) -> gym.Env:
    """A trained policy applies the observation and action wrappers that are listed here."""
    env = ActionRepeat(env, args.action_repeat)
    env = OneHotActions(env) if isinstance(env.action_space, Countable) else UnitActions(env)
    env = Senses(env, observed_keys(env.observation_space, args), args.encoder_type == "pixel", args.old_env)
    if args.encoder_type == "pixel":
        env = Pixels(env, args.image_size)
    return FrameStack(env, frame_stack(args))


class ActionRepeat(gym.Wrapper):
    def __init__(self, env: gym.Env, repeat: int) -> None:
        super().__init__(env)
        self.repeat = repeat

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rewards = []
        for _ in range(self.repeat):
            obs, reward, terminated, truncated, info = self.env.step(action)
            rewards.append(float(reward))
            if terminated or truncated:
                break
        return obs, sum(rewards), terminated, truncated, info | {"env_steps": len(rewards)}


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


def load_policy(source: str | Path, env_id: str | None = None) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/your-environment.md shows its use.

    `env_id` is for a run that was trained without an environment: it is built once, to read its spaces.
    """
    path = Path(source).expanduser()
    state = read_checkpoint(path)
    args = replace(Args(**settings_of(state) | FOR_PLAYING), device="cpu")
    with own_random_numbers(args):
        args = offline.with_environment(args, env_id)
        env = wrapped(offline.stand_in_for(user_env(args)) if env_id else StandIn(path), args)
        agent = Agent(env.reset()[0], env.action_space, args, torch.device("cpu"))
    load_weights(agent, state)
    return RecurrentPolicy(agent, env)


def evaluate_weights(args: Args, state: dict[str, Any], video: Path) -> dict[str, float]:
    """For --eval-only."""
    with make_env(args) as env:
        check_spaces(env, args.run_dir)
        agent = Agent(env.reset(seed=0)[0], env.action_space, args, chosen_device(args))
        load_weights(agent, state)
        with own_random_numbers(args):
            score = evaluate(agent, env, video)
    return score


# ---- This script's flags ----

ALSO_MAY_CHANGE = {"data_dir"}  # on resuming, besides MAY_CHANGE. The data may move, and its checksum must stay
EVALUATION_MAY_CHANGE = {"seed", "num_eval_episodes", "env_id", "env_kwargs", "max_episode_steps", "action_repeat"}
NOT_INHERITED = {"exp_name", "seed", "total_timesteps", "save_episodes", "reset", "freeze"}  # by --init-from
NOT_INHERITED |= {"replay_context", "train_ratio"}  # whose defaults follow the data and the action repeat


@dataclass(frozen=True)
class Flags(Args):
    """Other ways to give settings."""

    domain_name: str | None = None  # a dm_control domain, instead of --env-id
    task_name: str | None = None  # its task; the default is the domain's usual one
    size: Literal["1M", "12M", "25M", "50M", "200M"] | None = None  # one of the paper's sizes, instead of the preset's
    data_limit: int = 0  # moved to solorl-import
    relabel_rewards: bool = False  # moved to solorl-import


@calls.taking(Flags)
def make_args(**flags: Any) -> Args:
    """Turns flags into settings, as in `make_args(domain_name="walker", seed=2)`."""
    offline.refuse_moved_flags(flags)
    stored = stored_settings(flags)
    earlier = stored or inherited_settings(flags)
    if flags.get("data_dir") and not stored:
        earlier = offline.default_settings(flags, earlier)
    flags = SIZES.get(flags.get("size", ""), {}) | name_the_task(flags, earlier, Args.env_id)
    if flags.get("eval_only"):
        flags = offline.unguessed_repeat(earlier, flags.get("env_id", NO_ENV)) | flags
    args = settled(earlier, flags)
    if not earlier and args.env_id != NO_ENV:
        args = settled(seen_defaults(args), flags)
    if (args.reset or args.freeze) and not args.init_from:
        raise UserError("--reset and --freeze go with --init-from")
    if "encoder" in modules_of(args.freeze) and earlier.get("image_net", args.image_net) != args.image_net:
        raise UserError("another --image-net has a new encoder, which must learn: drop either it or --freeze")
    offline.check_data_flags(args, stored)
    return args


# ---- Shared text: starting from another run ----


def inherited_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """What --init-from takes of its source's settings. The source may be a copy's run, with other fields."""
    if not flags.get("init_from"):
        return {}
    source = read_checkpoint(Path(flags["init_from"]))["args"]
    if source and flags.get("preset", source["preset"]) != source["preset"]:
        raise UserError(f"--preset was {source['preset']} in the run of --init-from, whose settings this one takes")
    names = source.keys() & vars(Args()).keys()
    return {name: source[name] for name in names - MAY_CHANGE - ALSO_MAY_CHANGE - NOT_INHERITED}


def adopt_weights(agent: nn.Module, source: Path, reset: Container[str] = ()) -> None:
    """Takes the weights that the agent also has, but for its `reset` attributes, and says which it did not."""
    own, saved = agent.state_dict(), read_checkpoint(source)["agent"]
    if not own.keys() & saved.keys():
        raise UserError(f"{source} has none of this agent's weights: give --init-from a run of this script or a copy")
    taken = {name: saved[name] for name in own if name in saved and name.split(".")[0] not in reset}
    if misfits := [name for name, weight in taken.items() if weight.shape != own[name].shape]:
        raise UserError(f"{source} does not fit at {misfits[0]}: match its sizes and spaces, or rename that layer")
    agent.load_state_dict(own | taken)
    outcomes = {"loaded": taken.keys(), "left out": saved.keys() - own.keys(), "left new": own.keys() - taken.keys()}
    for outcome, names in outcomes.items():
        if names:
            print(f"--init-from {outcome}: weights of {', '.join(sorted({name.split('.')[0] for name in names}))}")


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
