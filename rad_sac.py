"""RAD: Soft Actor-Critic from augmented pixels (Laskin et al., 2020, https://arxiv.org/abs/2004.14990).

    python rad_sac.py --domain-name cartpole

Top to bottom: settings, networks, augmentations, the agent, the training loop and the environment. The rest is
checkpoints, logs and the command line. docs/rad_sac.md has the scores, and where the defaults depart from the paper.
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
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common import UserError
from common.replay import Batch, Obs, Replay
from common.ring import send
from common.video import render_on, write_video
from solorl_tasks import calls
from solorl_tasks.actions import UnitActions
from solorl_tasks.calls import Callback, flag
from solorl_tasks.naming import dm_domain, name_the_task, video_name
from solorl_tasks.observations import Senses
from solorl_tasks.opening import control_defaults, open_env, step_seconds
from solorl_tasks.seeded import Seeded, describe, evaluation_seed, summarise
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
    """SAC from augmented pixels or states."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Annotated[int, "[0, 1e19]"] = 1  # the seed of the whole run; -1 draws one
    device: str = "auto"  # auto (CUDA if present), cpu, cuda:N or mps
    replay_device: Literal["same", "cpu"] = "same"  # cpu keeps the replay out of a GPU's memory, and sends it batches
    threads: Annotated[int, "[0, 32767]"] = 1  # torch's CPU threads; 0 leaves the choice to torch
    compile: bool = False  # compile the losses, with CUDA graphs on a GPU
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "solorl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    capture_video: bool = False  # film each evaluation's start
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # environment steps between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints
    init_from: str | None = None  # start with the weights and settings of another run: its directory, or a .pt file

    # Task
    env_id: str = "dm_control/cartpole-swingup-v0"  # any Gymnasium id with continuous actions, or my_module:MyEnv-v0
    env_kwargs: str = "{}"  # its constructor's arguments, as JSON. For dm_control, the task's and "camera_id"
    max_episode_steps: Count = 0  # the time limit; 0 takes the environment's own, or else 1,000
    obs_keys: str = ""
    """what to observe, joined by commas: keys of a Dict (a.b if nested), and `render` for the rendered frame. The
    default is all of the observation, or from pixels the rendering if the observation has no image"""
    encoder_type: Literal["pixel", "state"] = "pixel"  # outside dm_control, pixel if the observation has an image
    action_repeat: Size = 8  # environment steps per agent step; from ACTION_REPEATS, or for about 1/30 of a second
    frame_stack: Annotated[int, "[1, 1000]"] = 3  # observations seen at once (1 from state)
    pre_transform_image_size: Annotated[int, "[1, 2048]"] = 34  # the side of rendered frames, before crop or translate
    image_size: Annotated[int, "[1, 2048]"] = 30  # the side of the encoder's input
    cheap_render: bool = True  # render MuJoCo with coarse shapes and no shadows or reflections
    old_env: bool = False  # see the environment as the first releases did, for their runs: see CHANGELOG.md
    data_augs: str = "crop"
    """joined by '-'. Pixels: crop, translate, shift, cutout, cutout_color, grayscale, flip, rotate, rand_conv,
    color_jitter. States: rand_amplitude, gaussian_noise. Both: no_aug. Outside dm_control, pixels get translate"""

    # Schedule
    total_timesteps: Size = 100_000  # the budget. All of these count environment steps, action repeat included
    learning_starts: Count = 8_000  # steps of random actions before the first update
    random_hold: Size = 16  # steps for which a random action is kept
    eval_every: Size = 20_000  # steps between evaluations; the last step always has one
    log_every: Size = 1_000  # steps between logs of the losses
    num_eval_episodes: Size = 10  # episodes per evaluation

    # Network
    subtract_background: bool = True  # see frames as their difference from the median frame of the random steps
    conv_net: Literal["small", "flat", "moments"] = "small"  # flat is the paper's, and moments the first release's
    num_colours: Count = 8  # fixed colours whose places are seen too; 0 leaves the convolutions alone
    standardise: bool = True  # bring the colours' features, and the state, to zero mean and unit variance
    num_layers: Annotated[int, "[1, 100]"] = 2  # convolutional layers
    num_filters: Size = 32  # filters per layer
    encoder_feature_dim: Size = 64  # the size to which the convolutions' features are projected
    hidden_dim: Size = 256  # the width of the MLPs
    critic_layer_norm: bool = True  # normalise the critic's hidden layers
    actor_layer_norm: bool = True  # normalise the actor's first hidden layer
    actor_log_std_min: float = -10.0  # the lower bound of the policy's log standard deviation
    actor_log_std_max: float = 2.0  # its upper bound

    # SAC
    buffer_size: Size = 100_000  # observations kept
    batch_size: Annotated[int, "[1, 1e6]"] = 64  # transitions per update
    updates_per_step: Positive = 1.0  # updates per agent step; may be a fraction
    gamma: Share = 0.975  # the discount per agent step; 0.99 outside dm_control, if the environment has a dt
    n_step: Annotated[int, "[1, 1e4]"] = 1  # agent steps of reward in each target
    average_rewards: bool = True  # learn from the mean reward over the action repeat, so one temperature suits all
    q_reduction: Literal["mean", "min"] = "mean"  # how the two Q values are joined
    quiet_start: bool = True  # start with Q values of zero and a wide, centred policy
    critic_lr: Weight = 1e-3  # the learning rate of the critic and the convolutions
    actor_lr: Weight = 1e-3  # the learning rate of the actor
    alpha_lr: Weight = 1e-3  # the learning rate of the temperature
    critic_beta: Annotated[float, "[0, 1)"] = 0.9  # Adam's first beta for the critic
    actor_beta: Annotated[float, "[0, 1)"] = 0.9  # Adam's first beta for the actor
    alpha_beta: Annotated[float, "[0, 1)"] = 0.5  # Adam's first beta for the temperature
    init_temperature: Positive = 0.05  # the first value of alpha, the weight of the entropy bonus
    min_temperature: Weight = 0.008  # a floor, without which alpha and exploration vanish while no reward is found
    entropy_per_action: float = -0.5  # the temperature aims at this entropy for each dimension of the action
    model_weight: Weight = 1.0  # of the small convolutions' second loss: to predict the reward and their next features
    actor_update_freq: Size = 2  # critic updates per actor update
    critic_target_update_freq: Size = 2  # critic updates per target update
    critic_tau: Annotated[float, "(0, 1]"] = 0.1  # how far a target update moves the Q heads
    encoder_tau: Annotated[float, "(0, 1]"] = 0.1  # the same for --target-convs, and --conv-net flat's projection
    policy_average: Count = 500  # evaluate the policy's weights averaged over about this many updates; 0 for the newest
    target_convs: bool = False  # give the target critic its own slow convolutions, at the cost of a third pass
    detach_encoder: bool = False  # leave the convolutions untrained


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        threads=0, total_timesteps=500_000, random_hold=1, eval_every=10_000, cheap_render=False,
        data_augs="translate", pre_transform_image_size=100, image_size=84, subtract_background=False,
        conv_net="flat", standardise=False, num_layers=4, num_filters=32, encoder_feature_dim=50, hidden_dim=1024,
        critic_layer_norm=False, quiet_start=False, batch_size=512, updates_per_step=1.0, gamma=0.99, n_step=1,
        average_rewards=False, q_reduction="min", alpha_lr=1e-4, init_temperature=0.1, actor_update_freq=2,
        critic_tau=0.01, encoder_tau=0.05, min_temperature=0.0, policy_average=0, target_convs=True,
        actor_layer_norm=False, num_colours=0, entropy_per_action=-1.0, model_weight=0.0,
    ),
    "debug": dict(
        total_timesteps=1200, learning_starts=400, eval_every=600, log_every=200, num_eval_episodes=1,
        pre_transform_image_size=26, image_size=24, num_filters=8, hidden_dim=32, batch_size=8, buffer_size=1000,
        updates_per_step=1.0,
    ),
}
DOMAIN_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("paper", "cheetah"): dict(critic_lr=2e-4, actor_lr=2e-4),
    ("paper", "walker"): dict(data_augs="crop"),
}
ACTION_REPEATS = dict(cartpole=8, finger=2, walker=2)  # other domains take 4
# fmt: on


def preset_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the preset, the task and the other settings that were given."""
    preset, domain = given.get("preset", Args.preset), dm_domain(given.get("env_id", Args.env_id))
    defaults = vars(Args(action_repeat=ACTION_REPEATS.get(domain, 4)))
    defaults |= PRESETS[preset] | DOMAIN_DEFAULTS.get((preset, domain), {})
    if preset == "paper":  # 1,000 random actions
        defaults["learning_starts"] = 1000 * (defaults | given)["action_repeat"]
    if given.get("encoder_type") == "state":
        defaults |= dict(frame_stack=1, data_augs="no_aug")
    # A size that is not given keeps the preset's distance from the other: RAD crops 100 to 84, or pads it to 108.
    known = defaults | given
    margin = defaults["pre_transform_image_size"] - defaults["image_size"]
    shrink = (
        margin if "crop" in known["data_augs"] else -max(2, margin // 2) if "translate" in known["data_augs"] else 0
    )
    if shrink and "image_size" not in given:
        known["image_size"] = known["pre_transform_image_size"] - shrink
    return defaults | dict(image_size=known["image_size"], pre_transform_image_size=known["image_size"] + shrink)


def with_rendered_size(args: Args) -> Args:
    """As in RAD, only crop and translate take frames of another size than the encoder's."""
    resizes = "crop" in args.data_augs or "translate" in args.data_augs
    return args if resizes else replace(args, pre_transform_image_size=args.image_size)


# ---- Networks ----
# B is the batch, K the frame stack and A the size of an action.
# An observation is a dict of an "image", [B, K, 3, H, W] from 0 to 255, or a "vector", [B, K, D], or both.


def orthogonal(layer: Any, gain: float = 1.0) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def linear(inputs: int, outputs: int) -> nn.Linear:
    return orthogonal(nn.Linear(inputs, outputs))


def conv(filters: int, inputs: int | None = None, stride: int = 1, padding: int = 0) -> nn.Conv2d:
    """A 3 x 3 convolution that starts as zeros, but for an orthogonal centre tap."""
    layer = nn.Conv2d(inputs or filters, filters, 3, stride, padding)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    layer.weight.data[..., 1, 1] = nn.init.orthogonal_(torch.empty(layer.weight.shape[:2]), math.sqrt(2))
    return layer


class FlatEncoder(nn.Module):
    """The paper's convolutions."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        if args.image_size < 4 * args.num_layers - 1:
            raise UserError("the convolutions do not fit: raise --image-size or lower --num-layers")
        self.layers = nn.Sequential(conv(args.num_filters, 3 * args.frame_stack, stride=2), nn.ReLU(True))
        for _ in range(args.num_layers - 1):
            self.layers.extend([conv(args.num_filters), nn.ReLU(True)])

    def forward(self, images: Tensor) -> Tensor:
        # Convolutions are faster with the channels adjacent in memory, and stacking is the quickest way there.
        channels_last = torch.stack(images.flatten(1, 2).contiguous().unbind(1), dim=-1).permute(0, 3, 1, 2)
        return self.layers(channels_last / 255).permute(0, 2, 3, 1).flatten(1)


class SmallEncoder(nn.Module):
    """Strided convolutions, and one projection for the actor and the critic."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        side = (args.image_size >> args.num_layers) - 1  # of the last layer's map
        if side < 1:
            raise UserError("the convolutions do not fit: raise --image-size or lower --num-layers")
        filters = math.ceil(args.num_filters / 2)  # in the first layer, which costs the most
        self.layers = nn.Sequential(orthogonal(nn.Conv2d(3 * args.frame_stack, filters, 4, 2), 2**0.5), nn.ReLU(True))
        for _ in range(args.num_layers - 1):
            self.layers.extend([orthogonal(nn.Conv2d(filters, args.num_filters, 3, 2), 2**0.5), nn.ReLU(True)])
            filters = args.num_filters
        width = args.encoder_feature_dim
        self.projection = nn.Sequential(linear(filters * side**2, width), nn.LayerNorm(width))
        self.scale = nn.Buffer(torch.tensor(1 / 255))

    def fit(self, frames: Tensor) -> None:
        self.scale.copy_(0.5 * (frames.square().mean() + 0.01).rsqrt())

    def forward(self, images: Tensor) -> Tensor:
        scaled = images.flatten(1, 2).to(torch.float32, memory_format=torch.channels_last, copy=True).mul_(self.scale)
        return self.projection(self.layers(scaled).permute(0, 2, 3, 1).flatten(1))


class ColourMoments(nn.Module):
    """Where each of a few fixed colours is, how it is spread and skewed, and how that changed since the frame before.

    A crop moves the centres, but not the spread, which gives a limb's angle, or the skew, which gives its direction.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.colours = nn.Buffer(F.normalize(torch.randn(args.num_colours, 3)))
        y, x = torch.cartesian_prod(*[torch.linspace(-1, 1, args.image_size)] * 2).T  # [pixels] each
        powers = [x**0, y, x, y * y, x * x, x * y, y**3, y * y * x, y * x * x, x**3]
        self.powers = nn.Buffer(torch.stack(powers) / len(x), persistent=False)

    def fit(self, frames: Tensor) -> None:
        """Whitens, so that the random colours tell apart the scene's own, however alike those are."""
        pixels = frames.transpose(0, 1).flatten(1).cpu()  # [3, N]
        variances, axes = torch.linalg.eigh(pixels @ pixels.T / pixels.shape[1])
        whitening = axes * (variances + 1e-3 * variances.max() + 1e-4).rsqrt() @ axes.T
        self.colours.copy_(self.colours.cpu() @ whitening)

    def forward(self, images: Tensor) -> Tensor:
        frames = images[:, -2:].permute(2, 0, 1, 3, 4).to(torch.float32, memory_format=torch.contiguous_format)
        response = (self.colours @ frames.flatten(1)).relu_().square()  # [colours, B * 2 * pixels]
        sums = self.powers @ response.view(-1, self.powers.shape[1]).T  # [10, colours * B * 2]
        y, x, yy, xx, xy, yyy, yyx, yxx, xxx = sums[1:] / (sums[0] + 0.01)  # the means of those powers
        yy, xx, xy = yy - y * y, xx - x * x, xy - x * y  # about the centre, as are the next four
        along = [yyy - y * (3 * yy + y * y), xxx - x * (3 * xx + x * x)]
        across = [yyx - 2 * y * xy - x * (yy + y * y), yxx - 2 * x * xy - y * (xx + x * x)]
        moments = torch.cat([10 * torch.cat([y, x]), 40 * torch.cat([yy, xx, xy]), 160 * torch.cat(along + across)])
        per_frame = moments.view(-1, *frames.shape[1:3]).permute(1, 2, 0)  # [B, 2, 9 * colours]
        return torch.cat([per_frame[:, -1:], per_frame.diff(dim=1)], dim=1).flatten(1)


class MomentEncoder(nn.Module):
    """Reports where each filter responds, frame by frame.

    Such positions follow the scene smoothly even before training, so a few thousand updates go a long way.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        if args.image_size < 4:
            raise UserError("the convolutions do not fit: raise --image-size")
        # Smooth filters let an object move between two strides without the response jumping.
        smooth = F.interpolate(torch.randn(args.num_filters, 3, 3, 3), 8, mode="bilinear")
        self.kernels = nn.Parameter(smooth * math.sqrt(2) / smooth.square().sum((1, 2, 3), keepdim=True).sqrt())
        self.bias = nn.Parameter(torch.zeros(args.num_filters))
        self.rest = nn.ModuleList(conv(args.num_filters, padding=1) for _ in range(args.num_layers - 1))

        side = args.image_size // 4
        y, x = torch.cartesian_prod(*[torch.linspace(-2, 2, side)] * 2).T  # [cells] each
        self.powers = nn.Buffer(torch.stack([x**0, y, x, y * y, x * x, x * y], dim=1) / side, persistent=False)
        down, across = (y + 2) * math.pi / 4, (x + 2) * math.pi / 4  # from 0 to pi
        waves = [(i * down).cos() * (j * across).cos() for i in range(4) for j in range(4 - i)]  # the ten slowest
        self.waves = nn.Buffer(torch.stack(waves, dim=1) / side, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        frames = F.pad(images, [2] * 4).float().flatten(0, 1)  # a convolution that pads is three times as slow on a CPU
        # Scaling the small kernels saves a pass over the images.
        maps = F.conv2d(frames, self.kernels / 64, self.bias, stride=4).relu_()
        for layer in self.rest:
            maps = layer(maps).relu_()
        maps = maps.flatten(2)  # [B * K, filters, cells]
        layout = maps @ self.waves  # a blurred view, which tells several objects apart
        mass, first, second = (maps * maps @ self.powers).split([1, 2, 3], dim=2)  # [B * K, filters, 1 or 2 or 3]
        centre = first.sum(1, keepdim=True) / (mass.sum(1, keepdim=True) + 0.01)  # of all filters together
        # A crop moves the common centre, but not the offsets or the spreads. A silent filter gives zeros.
        offset = (first - centre * mass) / (mass + 0.01)
        products = torch.cat([first * first, first[..., :1] * first[..., 1:]], dim=2)
        spread = (second - products / (mass + 0.01)) / (mass + 0.01)
        per_filter = torch.cat([4 * offset, 4 * spread, layout], dim=2)
        per_frame = torch.cat([centre.flatten(1), per_filter.flatten(1)], dim=1).unflatten(0, images.shape[:2])
        return torch.cat([4 * per_frame.diff(dim=1), per_frame[:, -1:]], dim=1).flatten(1)  # velocities and pose


class Standardise(nn.Module):
    """Brings each feature from `first` on to zero mean and unit variance, by averages over the critic's batches."""

    def __init__(self, size: int, first: int = 0) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size))
        self.variance = nn.Buffer(torch.ones(size))
        self.rate = nn.Buffer(0.01 * (torch.arange(size) >= first), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        if self.training and torch.is_grad_enabled():  # acting and targets leave the averages alone
            self.mean.lerp_(features.detach().mean(0), self.rate)
            self.variance.lerp_((features.detach() - self.mean).square().mean(0), self.rate)
        return (features - self.mean) * (self.variance + 1e-3).rsqrt()


class Encoder(nn.Module):
    """What the actor and the critic share: the convolutions' features, then the colours', then the vector."""

    def __init__(self, example: Obs, args: Args) -> None:
        super().__init__()
        self.colours = ColourMoments(args) if "image" in example and args.num_colours else None
        self.latent_dim = 0  # features that are projected here
        self.wide_dim = 0  # features that the actor and the critic each project
        if "image" in example:
            self.convs = dict(small=SmallEncoder, flat=FlatEncoder, moments=MomentEncoder)[args.conv_net](args)
            width = self.convs(example["image"]).shape[1]
            self.latent_dim, self.wide_dim = (width, 0) if args.conv_net == "small" else (0, width)
        self.size = self.joined(example).shape[1]
        self.standardise = Standardise(self.size, self.latent_dim) if args.standardise else nn.Identity()

    def joined(self, obs: Obs) -> Tensor:
        parts = [self.convs(obs["image"])] if "image" in obs else []
        parts += [self.colours(obs["image"])] if self.colours else []
        parts += [obs["vector"].flatten(1)] if "vector" in obs else []
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def forward(self, obs: Obs) -> Tensor:
        return self.standardise(self.joined(obs))


class Projection(nn.Sequential):
    """Narrows the image features, if any. The vector goes round it, or a few joints would be lost among them."""

    def __init__(self, feature_dim: int, vector_dim: int, width: int) -> None:
        super().__init__()
        self.image_dim = feature_dim - vector_dim
        self.size = vector_dim
        if self.image_dim:
            self.extend([linear(self.image_dim, width), nn.LayerNorm(width)])
            self.size += width

    def forward(self, input: Tensor) -> Tensor:
        if 0 < self.image_dim < input.shape[1]:
            return torch.cat([super().forward(input[:, : self.image_dim]), input[:, self.image_dim :]], dim=1)
        return super().forward(input)


class Actor(nn.Module):
    def __init__(self, feature_dim: int, vector_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        if not -math.inf < args.actor_log_std_min < args.actor_log_std_max < math.inf:
            raise UserError("--actor-log-std-min must be below --actor-log-std-max")
        self.log_std_range = (args.actor_log_std_min, args.actor_log_std_max)
        self.projection = Projection(feature_dim, vector_dim, args.encoder_feature_dim)
        width = args.hidden_dim
        head = linear(width, 2 * action_dim)
        self.mlp = nn.Sequential(linear(self.projection.size, width), nn.ReLU(), linear(width, width), nn.ReLU(), head)
        if args.actor_layer_norm:
            self.mlp.insert(1, nn.LayerNorm(width, elementwise_affine=False))
        if args.quiet_start:
            head.weight.data *= 0.01
            head.bias.data[action_dim:] = 0.7  # a standard deviation of 0.7 within the default bounds

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log standard deviation before the tanh, [B, A] each."""
        mean, raw = self.mlp(self.projection(features)).chunk(2, dim=-1)
        low, high = self.log_std_range
        return mean, (high + low) / 2 + (high - low) / 2 * raw.tanh()


class TwinLinear(nn.Module):
    """Two independent layers in one matrix product: [2, B, inputs] to [2, B, outputs]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([linear(inputs, outputs).weight.data.T for _ in range(2)]))
        self.bias = nn.Parameter(torch.zeros(2, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class Critic(nn.Module):
    def __init__(self, feature_dim: int, vector_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.projection = Projection(feature_dim, vector_dim, args.encoder_feature_dim)
        width = args.hidden_dim
        between = [nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()] if args.critic_layer_norm else [nn.ReLU()]
        first = TwinLinear(self.projection.size + action_dim, width)
        second = TwinLinear(width, width)
        last = TwinLinear(width, 1)
        self.heads = nn.Sequential(first, *between, second, *between, last)
        if args.quiet_start:  # random Q values would drown the first, rare rewards
            nn.init.zeros_(last.weight)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Both Q values, [2, B]."""
        return self.heads(torch.cat([self.projection(features), action], dim=-1).expand(2, -1, -1)).squeeze(-1)


# ---- Augmentations ----
# Images are [B, K, 3, H, W] from 0 to 255, and states [B, K, D].
# Each function draws once per sample, on the batch's device.


def uniform(batch: Tensor, low: float, high: float, *, channels: int = 1) -> Tensor:
    """Random numbers that broadcast over a batch: [B, 1, channels, 1, ...]."""
    shape = (len(batch), 1, channels) + (1,) * (batch.ndim - 3)
    return low + (high - low) * torch.rand(shape, device=batch.device)


def sometimes(probability: float, changed: Tensor, batch: Tensor) -> Tensor:
    return torch.where(uniform(batch, 0, 1) < probability, changed, batch)


def crop(images: Tensor, size: int) -> Tensor:
    count, side = len(images), images.shape[-1]
    top, left = torch.randint(side - size + 1, (2, count), device=images.device)
    samples = torch.arange(count, device=images.device)
    if images.is_cpu and not torch.compiler.is_compiling():
        # Indexing copies byte by byte on a CPU. Reading each sample from a later address shifts it in one memcpy.
        length = images[0].numel()
        shifts = F.pad(images.flatten(), (0, side * side)).unfold(0, length, 1)
        return shifts.index_select(0, samples * length + top * side + left).view(images.shape)[..., :size, :size]
    return images.unfold(3, size, 1).unfold(4, size, 1)[samples, :, :, top, left]


def translate(images: Tensor, size: int) -> Tensor:
    """Paste each image somewhere on a black canvas."""
    return crop(F.pad(images, [size - images.shape[-1]] * 4), size)


def shift(images: Tensor) -> Tensor:
    """DrQ's: move each image by up to 4 pixels in 84, and repeat its border."""
    side = images.shape[-1]
    padded = F.pad(images.flatten(1, 2), [max(1, round(side * 4 / 84))] * 4, mode="replicate")
    return crop(padded.unflatten(1, images.shape[1:3]), side)


def random_box(images: Tensor) -> Tensor:
    """A mask, [B, 1, 1, H, W]: a box anywhere in the image, with sides of 10 to 29 pixels in 84."""
    side = images.shape[-1]
    extent = (uniform(images, 10, 30, channels=2) * side / 84).floor().clamp(min=1)
    start = (uniform(images, 0, 1, channels=2) * (side - extent + 1)).floor()
    pixels = torch.arange(side, device=images.device)
    rows, columns = ((start <= pixels) & (pixels < start + extent)).split(1, dim=2)
    return rows.mT & columns


def cutout(images: Tensor) -> Tensor:
    return images * ~random_box(images)


def cutout_color(images: Tensor) -> Tensor:
    return torch.where(random_box(images), uniform(images, 0, 256, channels=3).to(images.dtype), images)


def grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=2)
    return sometimes(0.3, 0.2989 * red + 0.587 * green + 0.114 * blue, images)


def flip(images: Tensor) -> Tensor:
    return sometimes(0.2, images.flip(-1), images)


def rotate(images: Tensor) -> Tensor:
    draw, rotated = uniform(images, 0, 1), images
    for turns in (3, 2, 1):  # a tenth of the samples each
        rotated = torch.where(draw < 0.1 * turns, images.rot90(turns, (3, 4)), rotated)
    return rotated


def rand_conv(images: Tensor) -> Tensor:
    count = len(images)
    kernels = torch.randn(count * 3, 3, 3, 3, device=images.device) * math.sqrt(2 / (27 + 27))  # Xavier normal
    by_frame = images.transpose(0, 1).flatten(1, 2)  # [K, B * 3, H, W]: a group, and a kernel, per sample
    by_frame = by_frame.to(torch.float32, memory_format=torch.channels_last)
    return F.conv2d(by_frame, kernels, padding=1, groups=count).unflatten(1, (count, 3)).transpose(0, 1)


def color_jitter(images: Tensor) -> Tensor:
    contrast, brightness, saturation = uniform(images, 0.6, 1.4, channels=3).split(1, dim=2)
    contrast_first = uniform(images, 0, 1) < 0.5

    def with_contrast(rgb: Tensor, chosen: Tensor) -> Tensor:
        return rgb.mean((3, 4), keepdim=True).lerp(rgb, contrast.where(chosen, 1.0)).clamp(0, 255)

    rgb = with_contrast(images.float().abs(), contrast_first)  # a difference from the background keeps its signs
    red, green, blue = rgb.split(1, dim=2)
    value = rgb.amax(2, keepdim=True)
    chroma = (value - rgb.amin(2, keepdim=True)).clamp(min=1e-6)
    hue = torch.where(value == green, (blue - red) / chroma + 2, (red - green) / chroma + 4)
    hue = torch.where(value == red, (green - blue) / chroma, hue)  # in sixths of a turn
    hue = hue + uniform(images, -0.5, 0.5) * 6 * 255 / 360
    saturation = (saturation * chroma / value.clamp(min=1e-6)).clamp(max=1)
    sector = (hue + torch.arange(5, 0, -2, device=images.device)[:, None, None]) % 6
    rgb = (brightness * value).clamp(max=255) * (1 - saturation * sector.minimum(4 - sector).clamp(0, 1))
    return with_contrast(rgb, ~contrast_first).copysign(images)


def rand_amplitude(states: Tensor) -> Tensor:
    return states * uniform(states, 0.6, 1.2)


def gaussian_noise(states: Tensor) -> Tensor:
    return states + 0.1 * torch.randn_like(states[:, :1])


class Augmenter:
    """Applies --data-augs to the images, or from state to the vector, in one order however they were typed."""

    def __init__(self, args: Args) -> None:
        names = args.data_augs.split("-")
        rendered = args.pre_transform_image_size
        self.size = args.image_size
        # Frames are cropped to a window and then translated on the canvas. With both, RAD's 8 in 108 is left free.
        cropped = self.size - max(1, self.size // 13) if "translate" in names else self.size
        self.window = cropped if "crop" in names else rendered
        table: dict[str, Callable[[Tensor], Tensor]] = {f.__name__: f for f in (rand_amplitude, gaussian_noise)}
        self.key = "image" if args.encoder_type == "pixel" else "vector"
        if self.key == "image":
            table = dict(crop=partial(crop, size=self.window), translate=partial(translate, size=self.size))
            same_size = (shift, cutout, cutout_color, grayscale, flip, rotate, rand_conv, color_jitter)
            table |= {function.__name__: function for function in same_size}
            if not rendered >= self.window <= self.size or ("translate" not in names and self.window < self.size):
                sizes = f"--pre-transform-image-size {rendered} into --image-size {self.size}"
                raise UserError(f"--data-augs {args.data_augs} cannot turn {sizes}")
        if unknown := set(names) - {*table, "no_aug"}:
            raise UserError(f"no {args.encoder_type} augmentation {min(unknown)!r}: use {', '.join(table)} or no_aug")
        self.steps = {name: function for name, function in table.items() if name in names}

    def __call__(self, obs: Obs, next_obs: Obs) -> tuple[Obs, Obs]:
        first, second = obs[self.key], next_obs[self.key]
        for name, function in self.steps.items():
            if name in ("translate", "rand_amplitude", "gaussian_noise"):  # as one long stack, the two get one draw
                first, second = function(torch.cat([first, second], dim=1)).chunk(2, dim=1)
            else:
                first, second = function(first), function(second)
        return obs | {self.key: first}, next_obs | {self.key: second}

    def centre(self, obs: Obs) -> Obs:
        """What the agent acts on: the central crop and translation, and nothing else."""
        for side in (self.window, self.size) if "image" in obs else ():
            extra = side - obs["image"].shape[-1]  # negative padding crops
            obs = obs | {"image": F.pad(obs["image"].float(), (extra // 2, extra - extra // 2) * 2)}
        return obs


# ---- Agent ----


def sample_action(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """A draw from the tanh-Gaussian, [B, A], and its log density, [B]."""
    noise = torch.randn_like(mean)
    action = (mean + noise * log_std.exp()).tanh()
    gaussian = -0.5 * noise * noise - log_std - 0.5 * math.log(2 * math.pi)
    return action, (gaussian - (1 - action * action + 1e-6).log()).sum(-1)


def descend(loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
    """One step of each optimiser. Only their own weights get a gradient, and none is kept."""
    weights = [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)
    for optimizer in optimizers:
        optimizer.step()
    for weight in weights:
        weight.grad = None


def follower(slow: nn.Module | None, online: nn.Module) -> Callable[[float], Any]:
    """A function that moves a slow copy, if there is one, toward its network by a given share of the way."""
    if slow is None or not slow.state_dict():
        return lambda _: None
    return partial(torch._foreach_lerp_, list(slow.state_dict().values()), list(online.state_dict().values()))


class Agent(nn.Module):
    """A checkpoint holds every network, buffer, optimiser and number that is an attribute, and refuses other kinds."""

    NOT_SAVED = ("args", "device", "augment")  # these never change

    def __init__(self, example: Obs, action_dim: int, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.device = device
        self.action_dim = action_dim
        self.augment = Augmenter(args)
        subtract = "image" in example and args.subtract_background
        self.background = nn.Buffer(torch.zeros_like(example["image"][0, 0])) if subtract else None
        self.encoder = Encoder(self.augment.centre(example), args).requires_grad_(not args.detach_encoder)
        feature_dim = self.encoder.size
        self.actor = Actor(feature_dim, feature_dim - self.encoder.wide_dim, action_dim, args)
        self.critic = Critic(feature_dim, feature_dim - self.encoder.wide_dim, action_dim, args)
        self.model = nn.Sequential()  # predicts the reward and the next latent
        if args.model_weight and self.encoder.latent_dim:
            first = linear(feature_dim + action_dim, args.hidden_dim)
            self.model.extend([first, nn.ReLU(), linear(args.hidden_dim, 1 + self.encoder.latent_dim)])
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False) if args.target_convs else None
        self.average_policy = copy.deepcopy(self.policy).requires_grad_(False) if args.policy_average else None
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.init_temperature)))
        self.join_qs = partial(torch.amin if args.q_reduction == "min" else torch.mean, dim=0)
        self.to(device)  # a network that is added below this line needs its own .to(device)

        critic_weights = [
            w for net in (self.encoder, self.critic, self.model) for w in net.parameters() if w.requires_grad
        ]
        adam = partial(torch.optim.Adam, fused=True)
        self.critic_optimizer = adam(critic_weights, args.critic_lr, (args.critic_beta, 0.999))
        self.actor_optimizer = adam(self.actor.parameters(), args.actor_lr, (args.actor_beta, 0.999))
        self.alpha_optimizer = adam([self.log_alpha], args.alpha_lr, (args.alpha_beta, 0.999))
        self.move_target_heads = follower(self.target_critic.heads, self.critic.heads)
        self.move_target_projection = follower(self.target_critic.projection, self.critic.projection)
        self.move_target_encoder = follower(self.target_encoder, self.encoder)
        self.move_average_policy = follower(self.average_policy, self.policy)
        if args.compile:
            for name in ("critic_loss", "actor_loss"):
                setattr(self, name, torch.compile(getattr(self, name), mode="reduce-overhead", fullgraph=True))

    @property
    def policy(self) -> nn.Module:
        return nn.Sequential(self.encoder, self.actor)

    def foreground(self, obs: Obs) -> Obs:
        """Images become their difference from the background, from -255 to 255."""
        if self.background is None:
            return obs
        difference = obs["image"].short().sub_(self.background.short())
        return obs | {"image": difference.abs_() if self.args.old_env else difference}

    def fit(self, frames: Tensor) -> None:
        """Takes the background and the scale of the scene from frames of the random steps, [N, 3, H, W]."""
        if self.background is not None:
            self.background.copy_(frames.median(0).values)
        for module in self.modules():
            if isinstance(module, SmallEncoder | ColourMoments):
                module.fit(self.foreground({"image": frames})["image"].float())

    def choose(self, obs: Obs, explore: bool) -> Tensor:
        """Actions from -1 to 1, [B, A]."""
        policy = self.policy if explore or self.average_policy is None else self.average_policy
        mean, log_std = policy(self.augment.centre(self.foreground(obs)))
        return sample_action(mean, log_std)[0] if explore else mean.tanh()

    def forward(self, obs: Tensor, vector: Tensor | None = None) -> Tensor:
        """The exported policy. It takes images or states, and any vector that is seen beside images."""
        return self.choose({self.augment.key: obs} | ({} if vector is None else {"vector": vector}), explore=False)

    @torch.no_grad()
    def act(self, obs: Obs, explore: bool) -> Tensor:
        """A batch of one observation to one action on the CPU, [A]."""
        action = self.choose(send(obs, self.device), explore)[0].cpu()
        require_finite(action=action)
        return action

    def encoder_inputs(self, batch: Batch) -> tuple[Obs, Obs]:
        return self.augment(self.foreground(batch.obs), self.foreground(batch.next_obs))

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Also returns the mean Q value, and the image features for the actor to reuse."""
        obs, next_obs = self.encoder_inputs(batch)
        with torch.no_grad():
            next_features = self.encoder(next_obs)
            next_action, next_log_prob = sample_action(*self.actor(next_features))
            if self.target_encoder is not None:
                next_features = self.target_encoder(next_obs)
            next_q = self.join_qs(self.target_critic(next_features, next_action))
            reward = batch.reward / self.args.action_repeat if self.args.average_rewards else batch.reward
            target = reward + batch.discount * (next_q - self.log_alpha.exp() * next_log_prob)
        features = self.encoder(obs)
        q = self.critic(features, batch.action)  # [2, B]
        loss = (q - target).square().mean(1).sum()
        if self.model:
            guess = self.model(torch.cat([features, batch.action], dim=1))
            next_latent = next_features[:, : self.encoder.latent_dim]
            model_loss = F.mse_loss(guess[:, 0], reward) + 2 * F.mse_loss(guess[:, 1:], next_latent)
            loss = loss + self.args.model_weight * model_loss
        return loss, q.detach().mean(), features.detach()

    def actor_loss(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The actor's loss, and the temperature's."""
        action, log_prob = sample_action(*self.actor(features))
        q, alpha = self.join_qs(self.critic(features, action)), self.log_alpha.exp()
        target_entropy = self.args.entropy_per_action * self.action_dim
        return (alpha.detach() * log_prob - q).mean(), alpha * (-target_entropy - log_prob.detach().mean())

    def update(self, batch: Batch, number: int) -> dict[str, Tensor]:
        """One step of each loss. Whatever is put into `metrics` is logged."""
        args = self.args
        if args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        qf_loss, qf_values, features = self.critic_loss(batch)
        descend(qf_loss, self.critic_optimizer)
        metrics = dict(qf_loss=qf_loss, qf_values=qf_values, alpha=self.log_alpha.exp())
        if number % args.actor_update_freq == 0:
            metrics["actor_loss"], metrics["alpha_loss"] = self.actor_loss(features)
            descend(metrics["actor_loss"] + metrics["alpha_loss"], self.actor_optimizer, self.alpha_optimizer)
            if args.min_temperature:
                self.log_alpha.data.clamp_(min=math.log(min(args.min_temperature, args.init_temperature)))
        if number % args.critic_target_update_freq == 0:
            self.move_target_heads(args.critic_tau)
            self.move_target_projection(args.encoder_tau)
            self.move_target_encoder(args.encoder_tau)
        if args.policy_average:  # early on, over the last tenth of the updates
            self.move_average_policy(1 / min(args.policy_average, 1 + number / 10))
        # Cloned, since the next replay of a CUDA graph overwrites its outputs.
        return {f"losses/{name}": value.detach().clone() for name, value in metrics.items()}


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

    def finished(self, args: Args) -> bool:
        return self.step >= args.total_timesteps


@calls.one_run_at_a_time
def train(args: Args, callback: Callback | None = None) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    device = set_up_torch(args)
    vet(args)
    with Seeded(make_env(args), args.seed) as env, make_env(args) as eval_env, Run(args, callback) as run:
        obs, _ = env.reset()
        agent = Agent(obs, gym.spaces.flatdim(env.action_space), args, device)
        if args.init_from and not has_results(args.run_dir):
            calls.require_fitted(read_checkpoint(Path(args.init_from)), obs)
            adopt_weights(agent, Path(args.init_from))
        where: Any = dict(device=device, replay_device=args.replay_device)
        sampling: Any = dict(stack=args.frame_stack, n_step=args.n_step, gamma=args.gamma)
        replay = Replay(args.buffer_size, newest(obs), agent.action_dim, **where, **sampling)
        replay.start_episode(newest(obs))
        print(f"replay: {replay.nbytes / 1e9:.2f} GB when full")
        now = Progress()
        if not run.start(agent, now, {"replay": replay, "episode": env}):  # which loads the checkpoint, if there is one
            return now.score
        record_environment(env, newest(obs).get("image"), run.dir)
        if not env.came_back(newest(env.obs), replay.newest):
            replay.start_episode(newest(env.reset()[0]))

        while not now.finished(args):
            learning = now.step >= args.learning_starts

            with run.timing("collect"):
                if learning or args.init_from:
                    action = agent.act(env.obs, explore=True)
                elif len(env.actions) % max(1, args.random_hold // args.action_repeat):
                    action = torch.tensor(env.actions[-1])  # held, it moves a body further, and finds sparse rewards
                else:
                    action = torch.rand(agent.action_dim) * 2 - 1
                next_obs, reward, terminated, truncated, info = env.step(action.numpy())
                replay.add(action, reward, newest(next_obs), terminated)
                now.step += info["env_steps"]
                if terminated or truncated:
                    run.log({"charts/episodic_return": env.total, "charts/episodic_length": env.length})
                    replay.start_episode(newest(env.reset()[0]))

            with run.timing("update"):
                now.updates_owed += args.updates_per_step if learning else 0
                losses: dict[str, Tensor] = {}
                while now.updates_owed >= 1:
                    if now.updates == 0 and "image" in obs and not args.init_from:
                        agent.fit(replay.sample(256).obs["image"][:, -1])
                    losses |= agent.update(replay.sample(args.batch_size), now.updates)
                    now.updates += 1
                    now.updates_owed -= 1
                now.losses |= finite_floats(losses)

            if now.losses and run.passed(args.log_every):
                run.log(now.losses | {"charts/updates": now.updates})
            if run.passed(args.eval_every) or now.finished(args):
                with run.timing("evaluate"), own_random_numbers(args):
                    score = evaluate(agent, eval_env, run.dir / "videos" / f"{now.step}.mp4")
                    augmented, _ = agent.encoder_inputs(replay.sample(8))
                if "image" in augmented:
                    run.show("agent/augmented_observations", augmented["image"][:, -1])
                run.record(score)
            run.safe_point()
    return now.score


def evaluate(agent: Agent, env: gym.Env, video: Path) -> dict[str, float]:
    """Run the policy's mean action on fixed seeds."""
    args = agent.args
    returns, successes, frames = [], [], list[Any]()
    for number in range(args.num_eval_episodes):
        obs, _ = env.reset(seed=evaluation_seed(args, number))
        total, done = 0.0, False
        while not done:
            obs, reward, terminated, truncated, info = env.step(agent.act(obs, explore=False).numpy())
            total += float(reward)
            done = terminated or truncated
            if args.capture_video and number == 0:
                frames.append(env.render())
        returns.append(total)
        successes.append(info.get("succeeded"))
    if frames:
        write_video(video, frames, fps=1 / (step_seconds(env) * args.action_repeat))
    return summarise(returns, successes)


def newest(obs: Obs) -> Obs:
    """The last frame of a stack, which is all that the replay stores."""
    return {key: stack[0, -1] for key, stack in obs.items()}


# ---- Environment ----


def make_env(args: Args) -> gym.Env:
    return wrapped(user_env(args), args)


def user_env(args: Args) -> gym.Env:
    """As a trained policy expects it: with its own observations and actions, and rendering what the agent sees."""
    return open_env(args, args.pre_transform_image_size if args.encoder_type == "pixel" else 0, args.cheap_render)


def wrapped(env: gym.Env, args: Args) -> gym.Env:
    """A trained policy applies the observation and action wrappers that are listed here."""
    env = UnitActions(ActionRepeat(env, args.action_repeat))
    env = Senses(env, args.obs_keys, pixels=args.encoder_type == "pixel", in_a_row=args.old_env)
    if args.encoder_type == "pixel":
        env = Pixels(env, args.pre_transform_image_size)
    return FrameStack(env, args.frame_stack)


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


def load_policy(source: str | Path) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/your-environment.md shows its use."""
    path = Path(source).expanduser()
    state = read_checkpoint(path)
    args = replace(Args(**settings_of(state) | FOR_PLAYING), device="cpu")
    env = wrapped(StandIn(path), args)
    with own_random_numbers(args):
        agent = Agent(env.reset()[0], gym.spaces.flatdim(env.action_space), args, torch.device("cpu"))
    load_weights(agent, state)
    return Policy(agent, env, args)


def evaluate_weights(args: Args, state: dict[str, Any], video: Path) -> dict[str, float]:
    """For --eval-only."""
    with make_env(args) as env:
        check_spaces(env, args.run_dir)
        agent = Agent(env.reset(seed=0)[0], gym.spaces.flatdim(env.action_space), args, chosen_device(args))
        load_weights(agent, state)
        with own_random_numbers(args):
            score = evaluate(agent, env, video)
    return score


# ---- This script's flags ----

ALSO_MAY_CHANGE: set[str] = set()  # on resuming, besides MAY_CHANGE
EVALUATION_MAY_CHANGE = {"seed", "num_eval_episodes", "env_id", "env_kwargs", "max_episode_steps"}
NOT_INHERITED = {"exp_name", "seed", "total_timesteps"}  # by --init-from
RAD_NAMES = dict(discount="gamma", replay_buffer_capacity="buffer_size", save_video="capture_video")
RAD_COUNTS = dict(
    num_train_steps="total_timesteps", init_steps="learning_starts", eval_freq="eval_every", log_interval="log_every"
)


@dataclass(frozen=True)
class Flags(Args):
    """Other ways to give settings: a dm_control task by its names, and the flags of RAD's train.py."""

    domain_name: str | None = None  # a dm_control domain, instead of --env-id
    task_name: str | None = None  # its task; the default is the domain's usual one
    encoder_type: Literal["pixel", "state", "identity"] = "pixel"  # type: ignore[assignment]
    """outside dm_control, pixel if the observation has an image; identity is RAD's word for state"""
    discount: float | None = None  # RAD's --gamma
    replay_buffer_capacity: int | None = None  # RAD's --buffer-size
    save_video: bool = False  # RAD's --capture-video
    num_train_steps: int | None = None  # RAD's --total-timesteps, in agent steps
    init_steps: int | None = None  # RAD's --learning-starts, in agent steps
    eval_freq: int | None = None  # RAD's --eval-every, in agent steps
    log_interval: int | None = None  # RAD's --log-every, in agent steps
    save_model: bool = False  # RAD's: keep a snapshot at each evaluation
    save_tb: bool = True  # RAD's; always on
    save_buffer: bool = True  # RAD's; always on
    agent: Literal["rad_sac"] = "rad_sac"  # RAD's
    encoder_lr: float | None = None  # without effect, as in RAD
    latent_dim: int | None = None  # without effect, as in RAD


@calls.taking(Flags)
def make_args(**flags: Any) -> Args:
    """Turns flags into settings, as in `make_args(domain_name="finger", seed=2)`."""
    earlier = stored_settings(flags) or inherited_settings(flags)
    flags = name_the_task(flags, earlier, Args.env_id)
    own = vars(Args()).keys()  # a copy may give one of RAD's names a meaning of its own
    flags = {name if name in own else RAD_NAMES.get(name, name): value for name, value in flags.items()}
    if flags.get("encoder_type") == "identity":
        flags["encoder_type"] = "state"
    if not earlier and not dm_domain(flags.get("env_id", Args.env_id)):
        flags = control_defaults(partial(settled, {}), flags) | flags
    for name in (flags.keys() - own) & RAD_COUNTS.keys():
        if RAD_COUNTS[name] in flags:
            raise UserError(f"give either {flag(name)} or {flag(RAD_COUNTS[name])}")
        flags[RAD_COUNTS[name]] = flags.pop(name) * settled(earlier, flags).action_repeat
    if flags.get("save_model"):
        flags.setdefault("keep_every", settled(earlier, flags).eval_every)
    return with_rendered_size(settled(earlier, flags))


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
