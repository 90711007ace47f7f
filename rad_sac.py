"""RAD: Soft Actor-Critic from augmented pixels (Laskin et al., 2020, https://arxiv.org/abs/2004.14990).

    python rad_sac.py --domain-name cartpole

Top to bottom:
- Settings: `Args` and the presets. A new field is a new flag.
- Networks, augmentations, and SAC's formulas.
- Agent: `critic_loss`, `actor_loss` and `update`. A network, optimiser or counter that is an attribute of it is saved.
- Training: `train_step`, `train` and `evaluate`.
- Environment: the wrappers and `make_env`.
- Below the ruled line, the command line, the run directory and `load_policy`.

docs/rad_sac.md has the scores, and where the default preset departs from the paper.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from common.replay import Batch, Replay, send
from common.video import choose_renderer, write_picture, write_video

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]


@dataclass
class Args:
    """SAC from augmented pixels or states."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Count = 1  # the seed of the whole run; -1 draws one
    device: str = "auto"  # auto (CUDA if present), cpu, cuda:N or mps
    replay_device: Literal["same", "cpu"] = "same"  # cpu keeps the replay out of a GPU's memory, and sends it batches
    threads: Annotated[int, "[0, 32767]"] = 1  # torch's CPU threads; 0 leaves the choice to torch
    compile: bool = False  # compile the losses, with CUDA graphs on a GPU
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "solorl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    capture_video: Annotated[bool, tyro.conf.arg(aliases=["--save-video"])] = False  # film each evaluation's start
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # environment steps between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints

    # Task
    env_id: str = "dm_control/cartpole-swingup-v0"  # any Gymnasium id with continuous actions, or my_module:MyEnv-v0
    env_kwargs: str = "{}"  # its constructor's arguments, as JSON. For dm_control, the task's and "camera_id"
    max_episode_steps: Count = 0  # the time limit; 0 takes the environment's own, or else 1,000
    obs_keys: str = field(default="", metadata=dict(before="rgb-or-render"))
    """what to observe, joined by commas: keys of a Dict (a.b if nested), and `render` for the rendered frame. The
    default is all of the observation, or from pixels the rendering if the observation has no image"""
    encoder_type: Literal["pixel", "state"] = "pixel"  # what the agent observes
    action_repeat: Size = 8  # environment steps per agent step; the default depends on the task
    frame_stack: Annotated[int, "[1, 1000]"] = 3  # observations seen at once (1 from state)
    pre_transform_image_size: Annotated[int, "[1, 2048]"] = 50  # the side of rendered frames, before crop or translate
    image_size: Annotated[int, "[1, 2048]"] = 48  # the side of the encoder's input
    cheap_render: bool = True  # render dm_control with coarse shapes and no shadows, reflections or sky
    data_augs: str = "crop"
    """joined by '-'. Pixels: crop, translate, cutout, cutout_color, grayscale, flip, rotate, rand_conv,
    color_jitter. States: rand_amplitude, gaussian_noise. Both: no_aug"""

    # Schedule
    total_timesteps: Size = 160_000  # the budget. All of these count environment steps, action repeat included
    learning_starts: Count = 8_000  # steps of random actions before the first update
    random_hold: Size = 16  # steps for which a random action is kept
    eval_every: Size = 20_000  # steps between evaluations; the last step always has one
    log_every: Size = 1_000  # steps between logs of the losses
    num_eval_episodes: Size = 10  # episodes per evaluation

    # Network
    subtract_background: bool = True  # see frames as their distance from the median frame of the random steps
    conv_net: Literal["moments", "flat"] = "moments"  # where each filter responds, or the paper's whole feature map
    standardise: bool = True  # bring the encoder's features, or the state, to zero mean and unit variance
    num_layers: Annotated[int, "[1, 100]"] = 1  # convolutional layers
    num_filters: Size = 16  # filters per layer
    encoder_feature_dim: Size = 64  # the size of the actor's and the critic's projections of the image features
    hidden_dim: Size = 128  # the width of the MLPs
    critic_layer_norm: bool = True  # normalise the critic's hidden layers
    actor_log_std_min: float = -10.0  # the lower bound of the policy's log standard deviation
    actor_log_std_max: float = 2.0  # its upper bound

    # SAC
    buffer_size: Annotated[Size, tyro.conf.arg(aliases=["--replay-buffer-capacity"])] = 100_000  # observations kept
    batch_size: Annotated[int, "[1, 1e6]"] = 32  # transitions per update
    updates_per_step: Positive = 1.5  # updates per agent step; may be a fraction
    gamma: Annotated[Share, tyro.conf.arg(aliases=["--discount"])] = 0.97  # the discount per agent step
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
    actor_update_freq: Size = 2  # critic updates per actor update
    critic_target_update_freq: Size = 2  # critic updates per target update
    critic_tau: Annotated[float, "(0, 1]"] = 0.3  # how far a target update moves the Q heads
    encoder_tau: Annotated[float, "(0, 1]"] = 0.3  # how far it moves the target's projection and convolutions
    policy_average: Count = 500  # evaluate the policy's weights averaged over about this many updates; 0 for the newest
    target_convs: bool = False  # give the target critic its own slow convolutions, at the cost of a third pass
    detach_encoder: bool = False  # leave the convolutions untrained
    init_from: str | None = None  # start with the weights of another run: its directory, or a .pt file in it


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        threads=0, total_timesteps=500_000, init_steps=1000, random_hold=1, eval_every=10_000, cheap_render=False,
        data_augs="translate", pre_transform_image_size=100, image_size=84, subtract_background=False,
        conv_net="flat", standardise=False, num_layers=4, num_filters=32, encoder_feature_dim=50, hidden_dim=1024,
        critic_layer_norm=False, quiet_start=False, batch_size=512, updates_per_step=1.0, gamma=0.99, n_step=1,
        average_rewards=False, q_reduction="min", alpha_lr=1e-4, init_temperature=0.1, actor_update_freq=2,
        critic_tau=0.01, encoder_tau=0.05, min_temperature=0.0, policy_average=0, target_convs=True,
    ),
    "debug": dict(
        total_timesteps=1200, learning_starts=400, eval_every=600, log_every=200, num_eval_episodes=1,
        pre_transform_image_size=26, image_size=24, num_filters=8, hidden_dim=32, batch_size=8, buffer_size=1000,
        updates_per_step=1.0, n_step=3, actor_update_freq=1, init_temperature=0.02,
    ),
}
DOMAIN_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("fast", "ball_in_cup"): dict(action_repeat=8),
    ("fast", "walker"): dict(action_repeat=4),
    ("paper", "cheetah"): dict(critic_lr=2e-4, actor_lr=2e-4),
    ("paper", "walker"): dict(data_augs="crop"),
}
ACTION_REPEATS = dict(cartpole=8, finger=2, walker=2)  # other domains take 4, and other environments 1
# fmt: on


# ---- Networks ----
# B is the batch, K the frame stack and A the size of an action.


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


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
        self.layers = nn.Sequential(conv(args.num_filters, 3 * args.frame_stack, stride=2), nn.ReLU(True))
        for _ in range(args.num_layers - 1):
            self.layers.extend([conv(args.num_filters), nn.ReLU(True)])

    def forward(self, images: Tensor) -> Tensor:
        # Convolutions are faster with the channels adjacent in memory, and stacking is the quickest way there.
        channels_last = torch.stack(images.flatten(1, 2).contiguous().unbind(1), dim=-1).permute(0, 3, 1, 2)
        return self.layers(channels_last / 255).permute(0, 2, 3, 1).flatten(1)


class MomentEncoder(nn.Module):
    """Reports where each filter responds, frame by frame.

    Such positions follow the scene smoothly even before training, so a few thousand updates go a long way.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        # Smooth filters let an object move between two strides without the response jumping.
        smooth = F.interpolate(torch.randn(args.num_filters, 3, 3, 3), 8, mode="bilinear")
        self.kernels = nn.Parameter(smooth * math.sqrt(2) / smooth.square().sum((1, 2, 3), keepdim=True).sqrt())
        self.bias = nn.Parameter(torch.zeros(args.num_filters))
        self.rest = nn.ModuleList(conv(args.num_filters, padding=1) for _ in range(args.num_layers - 1))

        side = max(1, args.image_size // 4)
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
    """Brings each feature to zero mean and unit variance, by running averages over the critic's batches."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean, self.variance = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))

    def forward(self, features: Tensor) -> Tensor:
        if self.training and torch.is_grad_enabled():  # acting and targets leave the averages alone
            self.mean.lerp_(features.detach().mean(0), 0.01)
            self.variance.lerp_((features.detach() - self.mean).square().mean(0), 0.01)
        return (features - self.mean) * (self.variance + 1e-3).rsqrt()


class BesideVector(nn.Module):
    """Gives the features of the images, followed by a vector that is observed with them, such as joint readings."""

    def __init__(self, conv_net: nn.Module) -> None:
        super().__init__()
        self.conv_net = conv_net

    def forward(self, obs: tuple[Tensor, Tensor]) -> Tensor:
        return torch.cat([self.conv_net(obs[0]), obs[1].flatten(1)], dim=1)


def make_encoder(example: Any, args: Args) -> tuple[nn.Module, int]:
    """What the actor and the critic share, and the number of features that it gives."""
    conv_net = MomentEncoder if args.conv_net == "moments" else FlatEncoder
    first = conv_net(args) if args.encoder_type == "pixel" else nn.Flatten()
    encoder = nn.Sequential(BesideVector(first) if isinstance(example, tuple) else first)
    size = encoder(example).shape[1]
    if args.standardise:
        encoder.append(Standardise(size))
    return encoder.requires_grad_(not args.detach_encoder), size


class Projection(nn.Sequential):
    """Narrows the image features. The last `bypass` features go round it, or a few joints would be lost among them."""

    def __init__(self, inputs: int, outputs: int, bypass: int) -> None:
        super().__init__(linear(inputs - bypass, outputs), nn.LayerNorm(outputs))
        self.bypass = bypass

    def forward(self, input: Tensor) -> Tensor:
        if not self.bypass:
            return super().forward(input)
        return torch.cat([super().forward(input[:, : -self.bypass]), input[:, -self.bypass :]], dim=1)


def projection(feature_dim: int, args: Args, bypass: int = 0) -> tuple[nn.Module, int]:
    """The actor and the critic each have their own. States need none."""
    if args.encoder_type == "state":
        return nn.Identity(), feature_dim
    return Projection(feature_dim, args.encoder_feature_dim, bypass), args.encoder_feature_dim + bypass


class Actor(nn.Module):
    def __init__(self, feature_dim: int, action_dim: int, args: Args, bypass: int = 0) -> None:
        super().__init__()
        self.projection, size = projection(feature_dim, args, bypass)
        width, self.log_std_range = args.hidden_dim, (args.actor_log_std_min, args.actor_log_std_max)
        head = linear(width, 2 * action_dim)
        self.mlp = nn.Sequential(linear(size, width), nn.ReLU(), linear(width, width), nn.ReLU(), head)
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
    def __init__(self, feature_dim: int, action_dim: int, args: Args, bypass: int = 0) -> None:
        super().__init__()
        self.projection, size = projection(feature_dim, args, bypass)
        width = args.hidden_dim
        between = [nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()] if args.critic_layer_norm else [nn.ReLU()]
        first, second, last = TwinLinear(size + action_dim, width), TwinLinear(width, width), TwinLinear(width, 1)
        self.heads = nn.Sequential(first, *between, second, *between, last)
        if args.quiet_start:  # random Q values would drown the first, rare rewards
            nn.init.zeros_(last.weight)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Both Q values, [2, B]."""
        return self.heads(torch.cat([self.projection(features), action], dim=-1).expand(2, -1, -1)).squeeze(-1)


# ---- Augmentations ----
# Images are [B, K, 3, H, W] with values from 0 to 255, and states are [B, K, D].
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
    by_frame = images.transpose(0, 1).flatten(1, 2).float()  # [K, B * 3, H, W]: a group, and a kernel, per sample
    return F.conv2d(by_frame, kernels, padding=1, groups=count).unflatten(1, (count, 3)).transpose(0, 1)


def color_jitter(images: Tensor) -> Tensor:
    contrast, brightness, saturation = uniform(images, 0.6, 1.4, channels=3).split(1, dim=2)
    contrast_first = uniform(images, 0, 1) < 0.5

    def with_contrast(rgb: Tensor, chosen: Tensor) -> Tensor:
        return rgb.mean((3, 4), keepdim=True).lerp(rgb, contrast.where(chosen, 1.0)).clamp(0, 255)

    rgb = with_contrast(images.float(), contrast_first)
    red, green, blue = rgb.split(1, dim=2)
    value = rgb.amax(2, keepdim=True)
    chroma = (value - rgb.amin(2, keepdim=True)).clamp(min=1e-6)
    hue = torch.where(value == green, (blue - red) / chroma + 2, (red - green) / chroma + 4)
    hue = torch.where(value == red, (green - blue) / chroma, hue)  # in sixths of a turn
    hue = hue + uniform(images, -0.5, 0.5) * 6 * 255 / 360
    saturation = (saturation * chroma / value.clamp(min=1e-6)).clamp(max=1)
    sector = (hue + torch.arange(5, 0, -2, device=images.device)[:, None, None]) % 6
    rgb = (brightness * value).clamp(max=255) * (1 - saturation * sector.minimum(4 - sector).clamp(0, 1))
    return with_contrast(rgb, ~contrast_first)


def rand_amplitude(states: Tensor) -> Tensor:
    return states * uniform(states, 0.6, 1.2)


def gaussian_noise(states: Tensor) -> Tensor:
    return states + 0.1 * torch.randn_like(states[:, :1])


class Augmenter:
    """Applies --data-augs, in one order however they were typed."""

    SHARED_WITH_NEXT_OBS = ("translate", "rand_amplitude", "gaussian_noise")

    def __init__(self, args: Args) -> None:
        self.pixels, names = args.encoder_type == "pixel", args.data_augs.split("-")
        rendered, self.size = args.pre_transform_image_size, args.image_size
        # Frames are cropped to a window and then translated on the canvas. With both, RAD's 8 in 108 is left free.
        cropped = self.size - max(1, self.size // 13) if "translate" in names else self.size
        self.window = cropped if "crop" in names else rendered
        table: dict[str, Callable[[Tensor], Tensor]] = {f.__name__: f for f in (rand_amplitude, gaussian_noise)}
        if self.pixels:
            table = dict(crop=partial(crop, size=self.window), translate=partial(translate, size=self.size))
            table |= {f.__name__: f for f in (cutout, cutout_color, grayscale, flip, rotate, rand_conv, color_jitter)}
        if unknown := set(names) - {*table, "no_aug"}:
            raise UserError(f"no {args.encoder_type} augmentation {min(unknown)!r}: use {', '.join(table)} or no_aug")
        if self.pixels and not rendered >= self.window <= self.size:
            problem = "crop needs --image-size at most" if "crop" in names else "translate needs --image-size at least"
            raise UserError(f"{problem} --pre-transform-image-size, but they are {self.size} and {rendered}")
        self.steps = {name: function for name, function in table.items() if name in names}

    def __call__(self, obs: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        for name, function in self.steps.items():
            if name in self.SHARED_WITH_NEXT_OBS:  # as one stack of twice the length, they get one draw
                obs, next_obs = function(torch.cat([obs, next_obs], dim=1)).chunk(2, dim=1)
            else:
                obs, next_obs = function(obs), function(next_obs)
        return obs, next_obs

    def centre(self, obs: Tensor) -> Tensor:
        """What the agent acts on: the central crop and translation, and nothing else."""
        for side in (self.window, self.size) if self.pixels else ():
            extra = side - obs.shape[-1]  # negative padding crops
            obs = F.pad(obs, (extra // 2, extra - extra // 2) * 2)
        return obs


# ---- SAC's formulas ----


def sample_action(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """A draw from the tanh-Gaussian, [B, A], and its log density, [B]."""
    noise = torch.randn_like(mean)
    action = (mean + noise * log_std.exp()).tanh()
    gaussian = -0.5 * noise * noise - log_std - 0.5 * math.log(2 * math.pi)
    return action, (gaussian - (1 - action * action + 1e-6).log()).sum(-1)


def soft_target(reward: Tensor, discount: Tensor, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor) -> Tensor:
    """The batches and the result are [B]."""
    return reward + discount * (next_q - alpha * next_log_prob)


def policy_losses(q: Tensor, log_prob: Tensor, alpha: Tensor, target_entropy: float) -> tuple[Tensor, Tensor]:
    """The actor's loss and the temperature's. The batches are [B]."""
    return (alpha.detach() * log_prob - q).mean(), alpha * (-log_prob.detach().mean() - target_entropy)


# ---- Agent ----


def descend(loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
    """One step of each optimiser. Only their own weights get a gradient, and none is kept."""
    weights = [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)
    for optimizer in optimizers:
        optimizer.step()
    for weight in weights:
        weight.grad = None


def follower(slow: nn.Module | None, online: nn.Module) -> Callable[[float], Any]:
    """A function that moves a slow copy toward its network, by a given share of the way."""
    own, others = ([] if net is None else list(net.state_dict().values()) for net in (slow, online))
    return partial(torch._foreach_lerp_, own, others) if own else lambda _: None


def beside(obs: Tensor, vector: Tensor | None) -> Any:
    return obs if vector is None else (obs, vector)


class Agent(nn.Module):
    def __init__(self, obs_shape: tuple[int, ...], action_dim: int, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.action_dim, self.augment = args, device, action_dim, Augmenter(args)
        pixels = args.encoder_type == "pixel"
        self.frame_size = args.pre_transform_image_size if pixels else 0
        frames, vector = split(torch.zeros(1, args.frame_stack, *obs_shape, dtype=torch.uint8), self.frame_size)
        self.background = nn.Buffer(frames[0, 0].clone()) if pixels and args.subtract_background else None
        self.encoder, feature_dim = make_encoder(beside(self.augment.centre(frames).float(), vector), args)
        sizes = (feature_dim, action_dim, args, 0 if vector is None else vector.numel())
        self.actor, self.critic = Actor(*sizes), Critic(*sizes)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False) if args.target_convs else None
        self.average_policy = copy.deepcopy(self.policy).requires_grad_(False) if args.policy_average else None
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.init_temperature)))
        self.join_qs = partial(torch.amin if args.q_reduction == "min" else torch.mean, dim=0)
        self.to(device)  # a network that is added below this line needs its own .to(device)

        critic_weights = [w for w in (*self.encoder.parameters(), *self.critic.parameters()) if w.requires_grad]
        temperature = dict(params=[self.log_alpha], lr=args.alpha_lr, betas=(args.alpha_beta, 0.999))
        actor_groups: list[Any] = [dict(params=self.actor.parameters()), temperature]
        self.optimizers = dict(
            critic=torch.optim.Adam(critic_weights, args.critic_lr, (args.critic_beta, 0.999), fused=True),
            actor=torch.optim.Adam(actor_groups, args.actor_lr, (args.actor_beta, 0.999), fused=True),
        )
        self.move_average = follower(self.average_policy, self.policy)
        self.targets = [
            (follower(self.target_critic.heads, self.critic.heads), args.critic_tau),
            (follower(self.target_critic.projection, self.critic.projection), args.encoder_tau),
            (follower(self.target_encoder, self.encoder), args.encoder_tau),
        ]
        self.losses: list[Any] = [self.critic_loss, self.actor_loss]
        if args.compile:
            self.losses = [torch.compile(loss, mode="reduce-overhead", fullgraph=True) for loss in self.losses]

    @property
    def policy(self) -> nn.Module:
        return nn.Sequential(self.encoder, self.actor)

    def foreground(self, obs: Tensor) -> Tensor:
        """The absolute difference from the background, without leaving uint8."""
        return obs if self.background is None else obs.maximum(self.background).sub_(obs.minimum(self.background))

    def forward(self, obs: Tensor, vector: Tensor | None = None, explore: bool = False) -> Tensor:
        """Stacks of frames or states, [B, K, ...], and of any vector beside the frames, to actions, [B, A]."""
        policy = self.policy if explore or self.average_policy is None else self.average_policy
        mean, log_std = policy(beside(self.augment.centre(self.foreground(obs)), vector))
        return sample_action(mean, log_std)[0] if explore else mean.tanh()

    @torch.no_grad()
    def act(self, obs: Tensor, explore: bool) -> Tensor:
        """One stack, [K, ...], to one action on the CPU, [A]."""
        action = self(*split(send(obs[None], self.device), self.frame_size), explore)[0].cpu()
        require_finite(action=action)
        return action

    def encoder_inputs(self, batch: Batch) -> tuple[Any, Any]:
        """The augmented observations and next observations: [B, K, ...] each, or pairs of frames and vectors."""
        (obs, vector), (next_obs, next_vector) = (split(x, self.frame_size) for x in (batch.obs, batch.next_obs))
        obs, next_obs = self.augment(self.foreground(obs), self.foreground(next_obs))
        return beside(obs, vector), beside(next_obs, next_vector)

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
            target = soft_target(reward, batch.discount, next_q, next_log_prob, self.log_alpha.exp())
        features = self.encoder(obs)
        q = self.critic(features, batch.action)  # [2, B]
        return (q - target).square().mean(1).sum(), q.detach().mean(), features.detach()

    def actor_loss(self, features: Tensor) -> tuple[Tensor, Tensor]:
        action, log_prob = sample_action(*self.actor(features))
        q = self.join_qs(self.critic(features, action))
        return policy_losses(q, log_prob, self.log_alpha.exp(), target_entropy=-self.action_dim)

    def update(self, batch: Batch, number: int) -> dict[str, Tensor]:
        """One step of each loss. Whatever is put into `metrics` is logged."""
        args, (critic_loss, actor_loss) = self.args, self.losses
        if args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        qf_loss, qf_values, features = critic_loss(batch)
        descend(qf_loss, self.optimizers["critic"])
        metrics = dict(qf_loss=qf_loss, qf_values=qf_values, alpha=self.log_alpha.exp())
        if number % args.actor_update_freq == 0:
            metrics["actor_loss"], metrics["alpha_loss"] = actor_loss(features)
            descend(metrics["actor_loss"] + metrics["alpha_loss"], self.optimizers["actor"])
            if args.min_temperature:
                self.log_alpha.data.clamp_(min=math.log(min(args.min_temperature, args.init_temperature)))
        if number % args.critic_target_update_freq == 0:
            for move, rate in self.targets:
                move(rate)
        if args.policy_average:  # early on, over the last tenth of the updates
            self.move_average(1 / min(args.policy_average, 1 + number / 10))
        if args.compile:  # the next replay of a CUDA graph overwrites its outputs
            metrics = {name: value.clone() for name, value in metrics.items()}
        return {f"losses/{name}": value.detach() for name, value in metrics.items()}


# ---- Training ----

TRAIN_STREAM, EVAL_STREAM = 0, 1


@dataclass
class Learner:
    """All that changes during training. A checkpoint holds every attribute of it, and of what it holds."""

    args: Args
    agent: Agent
    replay: Replay
    episode: "Episode"
    step: int = 0
    episodes: int = 0
    updates: int = 0
    updates_owed: float = 0.0
    eval_due: bool = False
    best_return: float = -math.inf
    losses: dict[str, float] = field(default_factory=dict)
    score: dict[str, float] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.step >= self.args.total_timesteps and not self.eval_due

    def start_episode(self) -> None:
        self.episode = Episode(self.episode.env, self.args.frame_stack, (self.args.seed, TRAIN_STREAM, self.episodes))

    def next_episode(self) -> None:
        self.episodes += 1
        self.start_episode()
        self.replay.start_episode(self.episode.frames[-1])

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        return State(self).save(run_dir)

    def prune(self, run_dir: Path) -> None:
        State(self).prune(run_dir)

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        state, self.episodes = upgraded(state, self), state["episodes"]
        self.start_episode()
        for action in state["episode.actions"]:  # which should bring the environment back to where it was
            if not self.episode.done:
                self.episode.step(torch.tensor(action))
        frame, reward, done = self.episode.frames[-1], self.episode.total_reward, self.episode.done
        State(self).load(state, run_dir)
        if not self.finished and (done or reward != self.episode.total_reward or not frame.equal(self.replay.newest)):
            print(NOT_EXACT)
            self.next_episode()


def random_action(episode: "Episode", size: int, args: Args) -> Tensor:
    """Holding an action moves a body further than shaking it does, and so finds sparse rewards sooner."""
    held = len(episode.actions) % max(1, args.random_hold // args.action_repeat)
    return torch.tensor(episode.actions[-1]) if held else torch.rand(size) * 2 - 1


def train_step(learner: Learner, run: "Run") -> None:
    """Act once, store what happened, and learn from replay."""
    args, agent, replay, episode = learner.args, learner.agent, learner.replay, learner.episode
    learning, before = learner.step >= args.learning_starts, learner.step

    with run.timing("collect"):
        if learning or args.init_from:
            action = agent.act(episode.obs, explore=True)
        else:
            action = random_action(episode, agent.action_dim, args)
        reward, terminated, env_steps = episode.step(action)
        replay.add(action, reward, episode.frames[-1], terminated)
        learner.step += env_steps
        if episode.done:
            run.log({"charts/episodic_return": episode.total_reward, "charts/episodic_length": episode.length})
            learner.next_episode()

    with run.timing("update"):
        learner.updates_owed += args.updates_per_step if learning else 0
        losses: dict[str, Tensor] = {}
        while learner.updates_owed >= 1:
            if learner.updates == 0 and agent.background is not None and not args.init_from:
                agent.background.copy_(split(replay.sample(256).obs, agent.frame_size)[0][:, -1].median(0).values)
            losses |= agent.update(replay.sample(args.batch_size), learner.updates)
            learner.updates += 1
            learner.updates_owed -= 1
        if losses:  # read in one transfer
            learner.losses |= dict(zip(losses, torch.stack(list(losses.values())).tolist(), strict=True))
            require_finite(**learner.losses)

    def passed(interval: int) -> bool:
        return interval > 0 and learner.step // interval > before // interval

    if passed(args.log_every) and learner.losses:
        run.log(learner.losses | {"charts/updates": learner.updates})
    if passed(args.keep_every):
        run.keep_weights(f"snapshots/{learner.step}.pt")
    learner.eval_due = passed(args.eval_every) or learner.step >= args.total_timesteps


def train(args: Args) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    device = set_up_torch(args)
    with make_env(args) as env, make_env(args) as eval_env:
        learner = make_learner(args, env, device)
        with Run(args, learner).open() as run:
            record_environment(env, run, learner.episode.frames[-1])
            while not learner.finished:
                if learner.eval_due:
                    record_evaluation(learner, eval_env, run)
                else:
                    train_step(learner, run)
                run.safe_point()
    print(f"{describe(learner.step, learner.score)}, files in {run.dir}")
    return learner.score


def evaluate(agent: Agent, env: gym.Env, video: Path, each_step: Callable[[], None] = lambda: None) -> dict[str, float]:
    """Run the policy's mean action on fixed seeds."""
    args, returns, successes = agent.args, [], []
    frames: list[Any] = []
    with own_random_numbers(args):
        for number in range(args.num_eval_episodes):
            episode = Episode(env, args.frame_stack, (args.seed, EVAL_STREAM, number))
            while not episode.done:
                episode.step(agent.act(episode.obs, explore=False))
                if args.capture_video and number == 0:
                    frames.append(env.render())
                each_step()
            returns.append(episode.total_reward)
            successes.append(episode.succeeded)
    if frames:
        step_seconds = getattr(env.unwrapped, "dt", None) or 1 / env.metadata.get("render_fps", 30)
        try:
            write_video(video, frames, fps=1 / (step_seconds * args.action_repeat))
        except OSError:
            each_step()  # Ctrl-C stops ffmpeg too, and the run must still save
            raise
    return summarise(returns, successes)


def evaluation_seed(args: Args, number: int) -> int:
    return episode_seed(args.seed, EVAL_STREAM, number)


def record_evaluation(learner: Learner, env: gym.Env, run: "Run") -> None:
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"):
        learner.score = evaluate(learner.agent, env, run.dir / "videos" / f"{learner.step}.mp4", run.safe_point)
        if learner.agent.frame_size:
            with own_random_numbers(learner.args):
                obs = learner.agent.encoder_inputs(learner.replay.sample(8))[0]
            run.show("agent/augmented_observations", (obs[0] if isinstance(obs, tuple) else obs)[:, -1])
    learner.eval_due = False
    run.log(learner.score)
    tqdm.write(describe(learner.step, learner.score))
    if learner.score["eval/episodic_return"] > learner.best_return:
        learner.best_return = learner.score["eval/episodic_return"]
        run.keep_weights("best.pt")


# ---- Environment ----

VIDEO_SIZE = 256
FALLBACK_TIME_LIMIT = 1000


def make_env(args: Args) -> gym.Env:
    return wrapped(user_env(args), args)


def user_env(args: Args) -> gym.Env:
    """As a trained policy expects it: with its own observations and actions, and rendering what the agent sees."""
    return open_env(args, args.pre_transform_image_size * (args.encoder_type == "pixel"), args.cheap_render)


def wrapped(env: gym.Env, args: Args) -> gym.Env:
    """A trained policy applies the observation and action wrappers that are listed here."""
    env = UnitActions(ActionRepeat(env, args.action_repeat))
    return Senses(env, args.obs_keys, args.pre_transform_image_size * (args.encoder_type == "pixel"))


class Episode:
    """One episode in progress. Its seed and its actions are enough to rebuild it."""

    NOT_SAVED = ("env",)

    def __init__(self, env: gym.Env, frame_stack: int, seed: tuple[int, ...]) -> None:
        obs, _ = env.reset(seed=episode_seed(*seed))
        self.env, self.frames = env, deque([torch.tensor(obs)] * frame_stack, maxlen=frame_stack)
        self.actions: list[list[float]] = []
        self.total_reward, self.length, self.done = 0.0, 0, False
        self.succeeded: bool | None = None

    @property
    def obs(self) -> Tensor:
        return torch.stack(tuple(self.frames))

    def step(self, action: Tensor) -> tuple[float, bool, int]:
        """Returns the reward, whether a terminal state was reached, and the environment steps taken."""
        obs, reward, terminated, truncated, info = self.env.step(action.numpy())
        self.frames.append(torch.tensor(obs))
        self.actions.append(action.tolist())
        self.total_reward += float(reward)
        self.length += info["env_steps"]
        self.done, self.succeeded = terminated or truncated, info.get("succeeded")
        return float(reward), terminated, info["env_steps"]


# ---- Shared text: actions ----
WHO_TAKES_WHAT = "rad_sac.py takes continuous ones, c51_bsuite.py discrete ones, and dreamer.py either"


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
        return obs, sum(rewards), bool(terminated), bool(truncated), info | {"env_steps": len(rewards)}


class UnitActions(gym.ActionWrapper):
    """Maps flat actions in [-1, 1] onto the bounds. An unbounded side lies 2 from the other, or at -1 and 1."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        box = env.action_space
        if not isinstance(box, gym.spaces.Box) or box.dtype.kind != "f":
            raise UserError(f"this script cannot take {box} as actions. {WHO_TAKES_WHAT}")
        has_low, has_high = box.low > -1e9, box.high < 1e9  # dm_control writes "unbounded" as 1e10
        self.low = np.where(has_low, box.low, np.where(has_high, box.high - 2, -1))
        self.high = np.where(has_high, box.high, self.low + 2)
        self.action_space = gym.spaces.Box(-1, 1, (box.low.size,), np.float32)

    def action(self, action: np.ndarray) -> np.ndarray:
        scaled = self.low + (action.reshape(self.low.shape) + 1) / 2 * (self.high - self.low)
        return scaled.clip(self.low, self.high).astype(self.low.dtype)


# ---- End of shared text ----
# ---- Shared text: observations ----
RENDER = "render"
OLD_KEYS = "rgb-or-render"  # marks a run from before --obs-keys, which goes on seeing what it saw


def parts_of(space: gym.Space, path: tuple[Any, ...] = ()) -> dict[str, tuple[tuple[Any, ...], gym.Space]]:
    """The parts of an observation by name, each with the keys that lead to it."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {".".join(map(str, path)) or "observation": (path, space)}
    inner = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces)
    return {name: part for key, each in inner for name, part in parts_of(each, (*path, key)).items()}


def is_image(space: gym.Space) -> bool:
    """Bytes, or floats from 0 to 1, in a grid of at least 8 x 8 with one, three or four channels, or none."""
    if not isinstance(space, gym.spaces.Box) or len(space.shape) not in (2, 3):
        return False
    sides = space.shape if len(space.shape) == 2 else space.shape[:2] if space.shape[2] in (1, 3, 4) else ()
    sides = sides or (space.shape[1:] if space.shape[0] in (1, 3, 4) else (0,))
    full = 1 if space.dtype.kind == "f" else 255
    return min(sides) >= 8 and bool((space.low == 0).all() and (space.high == full).all())


def rgb_frame(image: Any, name: str) -> np.ndarray:
    """Any image as uint8 RGB, [H, W, 3]."""
    frame = np.atleast_3d(image)
    frame = frame if frame.shape[-1] in (1, 3, 4) else np.moveaxis(frame, 0, -1)
    if np.ndim(image) not in (2, 3) or frame.shape[2] not in (1, 3, 4) or frame.dtype.kind not in "uif":
        raise UserError(f"{name} is not an image, but a {type(image).__name__} of shape {np.shape(image)}: make it one")
    if frame.dtype != np.uint8:
        frame = np.rint(frame * 255.0) if frame.dtype.kind == "f" else frame
        if not 0 <= frame.min() <= frame.max() <= 255:
            raise UserError(f"{name} runs from {np.min(image)} to {np.max(image)}: give bytes, or floats from 0 to 1")
    if frame.shape[2] == 4 and frame[..., 3].min() != frame[..., 3].max():
        raise UserError(
            f"{name} has a fourth channel that varies: give depth its own key and stack no frames, or see it as state"
        )
    return np.ascontiguousarray(np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)), np.uint8)


def rescaled(frame: np.ndarray, size: int) -> np.ndarray:
    """From [H, W, 3] to [size, size, 3]."""
    if frame.shape[:2] == (size, size):
        return frame
    image = torch.from_numpy(np.array(frame)).permute(2, 0, 1)[None]
    return F.interpolate(image, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()


def chosen_sources(space: gym.Space, keys: str, pixels: bool) -> list[str]:
    """The names of what the agent sees: parts of the observation, and perhaps the rendered frame."""
    kinds = gym.spaces.Text if keys == OLD_KEYS else ()  # of the parts that have no shape, such as a mission
    parts = {
        name: part for name, (_, part) in parts_of(space).items() if part.shape is not None or isinstance(part, kinds)
    }
    is_rgb = space.dtype == np.uint8 and (space.shape or ())[2:] == (3,)  # which is an image however small
    images = [name for name in parts if is_rgb or is_image(parts[name])]
    if keys == OLD_KEYS:
        return [*parts] if is_rgb or not pixels else [RENDER]
    chosen, offered = [], [*parts, RENDER] if pixels else [*parts]
    for key in keys.replace(",", " ").split():
        if not (found := [name for name in offered if f"{name}.".startswith(f"{key}.")]):
            raise UserError(f"nothing called {key!r} can be observed: give --obs-keys some of {', '.join(offered)}")
        chosen += found
    for name, part in parts.items() if pixels and not chosen else ():
        if name not in images and part.dtype != np.int8 and sum(n >= 8 for n in part.shape or ()) >= 2:
            fix = "declare bytes, or floats from 0 to 1, with 1, 3 or 4 channels; or name what to see with --obs-keys"
            raise UserError(f"{name}, of shape {part.shape}, may or may not be an image: {fix}")
    chosen = chosen or ([*parts] if images or not pixels else [RENDER])
    if not chosen or (pixels and not {*images, RENDER} & {*chosen}):
        raise UserError(f"there is no {'image' if pixels else 'number'} to see: change --obs-keys or --encoder-type")
    return [*dict.fromkeys(chosen)]


class Senses(gym.ObservationWrapper):
    """Observes one array: from state (a size of 0) a float32 vector, and from pixels a uint8 frame, [3, size, size].

    Several cameras stand side by side in the frame. With numbers beside them, it is the bytes of both: see `split`.
    """

    def __init__(self, env: gym.Env, keys: str, size: int) -> None:
        super().__init__(env)
        self.size, self.parts = size, parts_of(env.observation_space)
        names = chosen_sources(env.observation_space, keys, pixels=size > 0)
        numbers = [name for name in names if name in self.parts and not is_image(self.parts[name][1])]
        self.vectors = names if not size else numbers if len(names) > 1 else []
        self.images = [name for name in names if name not in self.vectors]
        length = sum(gym.spaces.flatdim(self.parts[name][1]) for name in self.vectors)
        pixels = gym.spaces.Box(0, 255, (3 * size * size + 4 * length,) if length else (3, size, size), np.uint8)
        self.observation_space = pixels if size else gym.spaces.Box(-np.inf, np.inf, (length,))

    def observation(self, observation: Any) -> np.ndarray:
        flat: Any = [gym.spaces.flatten(self.parts[name][1], self.read(name, observation)) for name in self.vectors]
        vector = np.concatenate([*flat, ()], dtype=np.float32)
        if not self.size:
            return vector
        frames = [rescaled(rgb_frame(self.read(name, observation), name), self.size) for name in self.images]
        frame = rescaled(np.hstack(frames), self.size).transpose(2, 0, 1)
        return np.concatenate([frame.ravel(), vector.view(np.uint8)]) if self.vectors else frame.copy()

    def read(self, name: str, observation: Any) -> Any:
        if name not in self.parts:
            return self.env.render()
        path, space = self.parts[name]
        try:
            value = np.asarray(reduce(getitem, path, observation))
        except (LookupError, TypeError, ValueError):
            raise UserError(f"the observation has no array {name}: make it match its observation_space") from None
        if name in self.vectors and value.size != math.prod(space.shape or ()):
            raise UserError(f"{name} has the shape {value.shape}, but its space says {space.shape}: make them agree")
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            step = getattr(layer_of(self, Checked), "episode_steps", "?")
            raise UserError(
                f"the observation ({name}) is not finite at step {step} of an episode: mend the environment"
            )
        return value.item() if value.dtype.kind == "U" else value

    def render(self) -> Any:
        """For videos, so not through the agent's small camera."""
        return rgb_frame((layer_of(self, Checked) or self.env).render(), RENDER)


def split(obs: Tensor, size: int) -> tuple[Tensor, Tensor | None]:
    """What `Senses` packed, [B, K, bytes], as frames, [B, K, 3, size, size], and vectors, [B, K, D]. Else as it is."""
    if not size or obs.ndim != 3:
        return obs, None
    frames, vectors = obs.tensor_split([3 * size * size], dim=2)
    return frames.unflatten(2, (3, size, size)), vectors.clone(memory_format=torch.contiguous_format).view(
        torch.float32
    )


# ---- End of shared text ----
# ================= Plumbing: nothing below this line has to be read or edited to change the algorithm =================

# ---- Shared text: runs. `python .ci/share.py` copies such blocks from rad_sac.py ----
import collections
import ctypes
import dataclasses
import importlib.metadata
import importlib.util
import inspect
import io
import json
import os
import platform
import random
import re
import secrets
import signal
import subprocess
import sys
import time
import typing
import weakref
import zipfile
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from decimal import Decimal
from types import GenericAlias

from filelock import FileLock, Timeout
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

FORMAT = 2
CHECKPOINTS = ("checkpoint.pt", "checkpoint.previous.pt")
MAY_CHANGE = {"run_dir", "work_dir", "eval_only", "snapshot", "device", "threads", "compile", "capture_video"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity", "checkpoint_seconds", "keep_every", "replay_device"}
MAY_MOVE = ("data_dir", "mnist_dir")  # a learner checks their content when it loads a checkpoint
USUAL_FLAGS = ("preset", "env_id", "domain_name", "task_name", "seed", "total_timesteps", "run_dir", "device")
AFTER_AN_EDIT = "use the script.py in the run directory, or start a new run"
SOURCE = Path(__file__).read_bytes()  # read now, since it may be edited while a run sets itself up


class UserError(Exception):
    """Something the user can fix. It is shown without a traceback."""


@contextmanager
def short_errors() -> typing.Iterator[None]:
    try:
        yield
    except (UserError, PermissionError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:  # torch's CPU allocator has no exception of its own
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        sys.exit("error: out of memory: lower --batch-size, or the size of the networks, the frames or the replay")


def require_finite(**values: Tensor | float) -> None:
    for name, value in values.items():
        if not math.isfinite(value.sum() if isinstance(value, Tensor) else value):
            raise UserError(f"{name} is not finite: check the environment's output, or lower the learning rates")


# -- Flags and settings


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_count(words: list[str]) -> int:
    """An int that may be typed as 1e6."""
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(Decimal(words[0]))


def annotations(kind: type) -> typing.Iterator[tuple[str, Any]]:
    """What stands beside the type of each field: its bounds, or tyro's options."""
    for name, hint in typing.get_type_hints(Flags, include_extras=True).items():
        notes = (note for part in (hint, *typing.get_args(hint)) for note in getattr(part, "__metadata__", ()))
        yield from ((name, note) for note in notes if isinstance(note, kind))


def parse_flags(argv: list[str]) -> dict[str, Any]:
    """The flags that were typed, and only those."""
    if {"-h", "--help"} & set(argv):
        show_help(parse_flags([word for word in argv if word not in ("-h", "--help")]))
    registry = tyro.constructors.ConstructorRegistry()
    count = tyro.constructors.PrimitiveConstructorSpec(1, "INT", parse_count, lambda _: True, lambda n: [str(n)])
    registry.primitive_rule(lambda field: count if field.type is int else None)
    with registry:
        values = vars(tyro.cli(Flags, args=argv))
    names = {flag(name): name for name in values}
    names |= {alias: name for name, arg in annotations(type(tyro.conf.arg())) for alias in arg.aliases or ()}
    names = {f"--no-{spelling[2:]}": name for spelling, name in names.items()} | names
    typed = {names.get(word.split("=")[0].replace("_", "-")) for word in argv}
    return {name: value for name, value in values.items() if name in typed}


def show_help(flags: dict[str, Any]) -> None:
    """A group for each comment that heads some fields, with the defaults that follow from the typed flags."""
    with redirect_stdout(io.StringIO()):
        defaults = vars(Flags()) | vars(make_args(**flags))
    hints, title, groups = typing.get_type_hints(Flags, include_extras=True), "", {"Usual": list[Any]()}
    line = r'\n\n    # (.+)|^    (\w+): .*?(?:  # (.+)|\n    """((?s:.*?))""")?$'  # a heading, or a field and its help
    for heading, name, *texts in re.findall(line, inspect.getsource(Args) + inspect.getsource(Flags), re.MULTILINE):
        title = heading or title
        if name in hints:
            hint: Any = Annotated[hints.pop(name), tyro.conf.arg(help=" ".join("".join(texts).split()))]
            default = dataclasses.field(default_factory=partial(defaults.get, name))
            groups.setdefault("Usual" if name in USUAL_FLAGS else title, []).append((name, hint, default))
    section, named = partial(dataclasses.make_dataclass, "_"), partial(tyro.conf.arg, help="")
    layout: Any = GenericAlias(tuple, tuple(Annotated[section(groups[name]), named(name=name)] for name in groups))
    tyro.cli(layout, args=["--help"], description=Args.__doc__, config=(tyro.conf.OmitArgPrefixes,))


def check_bounds(args: Args) -> None:
    for name, interval in ((name, note) for name, note in annotations(str) if note.startswith(("[", "("))):
        value, (low, high) = getattr(args, name, None), map(float, interval[1:-1].split(","))
        closed_ends = [low] * interval.startswith("[") + [high] * interval.endswith("]")
        if value is not None and not (low < value < high or value in closed_ends):
            raise UserError(f"{flag(name)} must lie in {interval}, not {value}")
    for name, value in vars(args).items():
        if not isinstance(value, bool | int | float | str | list | tuple | dict | None):
            raise UserError(f"args.json cannot hold a {type(value).__name__}: make {flag(name)} a number or a str")
    if args.snapshot and not args.eval_only:
        raise UserError("--snapshot goes with --eval-only")


def read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those in a run's args.json, and for each field that was added since, the value that behaves as the run did."""
    with suppress(ValueError, AttributeError):
        settings, defaults = json.loads((folder / "args.json").read_bytes()), vars(Args())
        if settings.keys() >= {"preset", "env_id", "seed", "total_timesteps"}:
            tuples = {name for name in settings if isinstance(defaults.get(name), tuple) and settings[name] is not None}
            new = [field for field in dataclasses.fields(Args) if field.name not in settings]
            added = {field.name: field.metadata.get("before", defaults[field.name]) for field in new}
            return settings | {name: tuple(settings[name]) for name in tuples}, added
    raise UserError(f"{folder / 'args.json'} is damaged: restore it, or use another --run-dir")


def stored_settings(run_dir: str | None) -> dict[str, Any]:
    if not run_dir or not Path(run_dir, "args.json").exists():
        return {}
    settings, added = read_settings(Path(run_dir))
    if unknown := sorted(settings.keys() - vars(Args()).keys()):
        raise UserError(f"{run_dir} is from another script, which has {flag(unknown[0])}: open it with that one")
    return settings | added


def typed_and_stored(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags that have a value, and the settings of the run in --run-dir, which supply all the others."""
    if stored := stored_settings(flags.get("run_dir")):
        stored |= {name: None for name in stored if flags.get(name, "") is None and getattr(Args, name, "") is None}
        for name, value in read_settings(Path(flags["run_dir"]))[1].items():
            print(f"note: {flags['run_dir']} is older than {flag(name)}, which is taken to have been {value}")
    flags = {name: value for name, value in flags.items() if value is not None}
    if flags.get("seed") == -1:
        flags["seed"] = stored.get("seed", secrets.randbelow(1_000_000))
    if flags.get("eval_only"):
        if not stored:
            raise UserError("--eval-only needs a --run-dir that holds a run")
        stored.update(device="auto", compile=False, track=False, capture_video=False)
        if "env_kwargs" in stored and stored["env_id"] not in ("none", flags.get("env_id", stored["env_id"])):
            stored["env_kwargs"] = "{}"  # they were another environment's
        with suppress(KeyError, TypeError, ValueError):  # the arguments that are typed change only themselves
            flags["env_kwargs"] = json.dumps(json.loads(stored["env_kwargs"]) | json.loads(flags["env_kwargs"]))
    return flags, stored


def check_settings(args: Args, free: set[str]) -> None:
    old, new = (json.loads(json.dumps(settings)) for settings in (stored_settings(args.run_dir), vars(args)))
    free = free | {name for name in MAY_MOVE if old.get(name) and new[name]}
    changed = [name for name in old if name not in MAY_CHANGE | free and old[name] != new[name]]
    if changes := "; ".join(f"{flag(name)} was {old[name]}, not {new[name]}" for name in changed):
        raise UserError(f"{args.run_dir} has other settings ({changes}): match them, or use another --run-dir")


# -- The device, and the global random generators

PAUSED_GENERATORS: list[dict[str, Any]] = []  # training's, while an evaluation draws its own numbers


def chosen_device(args: Args) -> torch.device:
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if args.device == "auto" else args.device)


def set_up_torch(args: Args) -> torch.device:
    if args.seed >= 2**63:
        raise UserError("--seed must be below 2 ** 63")
    try:
        device = chosen_device(args)
        (torch.compile(torch.cos) if args.compile else torch.cos)(torch.zeros(1, device=device)).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        fix = " with --compile: install a C++ compiler, or drop that flag" if args.compile else ": use --device cpu"
        raise UserError(f"device {args.device} does not work here{fix}") from error
    if args.track and not importlib.util.find_spec("wandb"):
        raise UserError("--track needs Weights & Biases: pip install wandb")
    if platform.libc_ver()[0] == "glibc":  # keeping freed batches in the heap takes 10 to 18% off RAD's paper update
        for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX, M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)
    torch.set_float32_matmul_precision("high" if args.compile and device.type == "cuda" else "highest")  # TF32
    torch.set_num_threads(args.threads or torch.get_num_threads())
    seed_generators(args.seed)
    return device


def seed_generators(seed: int, cpu_only: bool = False) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    (torch.default_generator if cpu_only else torch).manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    states = dict(python=random.getstate(), numpy=np.random.get_state(), cpu=torch.get_rng_state())
    return states | ({} if device.type == "cpu" else {device.type: getattr(torch, device.type).get_rng_state(device)})


def set_generators(states: dict[str, Any], device: torch.device) -> None:
    setters: dict[str, Any] = dict(python=random.setstate, numpy=np.random.set_state, cpu=torch.set_rng_state)
    setters.setdefault(device.type, lambda state: getattr(torch, device.type).set_rng_state(state, device))
    for name, setter in setters.items():
        if states.get(name) is not None:
            setter(states[name])


@contextmanager
def own_random_numbers(args: Args) -> typing.Iterator[None]:
    """Whatever is drawn inside is the same each time, and neither training nor a checkpoint notices it."""
    PAUSED_GENERATORS.append(generator_states(chosen_device(args)))
    seed_generators(args.seed + 1, cpu_only=chosen_device(args).type == "cpu")
    try:
        yield
    finally:
        set_generators(PAUSED_GENERATORS.pop(), chosen_device(args))


# -- What a checkpoint holds

PLAIN = (bool, int, float, str, bytes, type(None))
MODULE_INTERNALS = set(vars(nn.Module())) - {"training"}


def leaves(value: Any) -> list[Any]:
    if not isinstance(value, dict | list | tuple | set | collections.deque):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]


def is_data(value: Any) -> bool:
    return all(type(leaf) in PLAIN or isinstance(leaf, Tensor | np.ndarray | np.generic) for leaf in leaves(value))


def packed(value: Any) -> Any:
    """Data in the few types that torch.load takes without running code. A tuple's first item may name another."""
    if isinstance(value, np.ndarray | np.generic):
        np.save(buffer := io.BytesIO(), value, allow_pickle=False)
        return "<numpy>", buffer.getvalue()
    if isinstance(value, Tensor):
        return value.detach() if value.is_cpu else ("<device>", value.detach())
    if isinstance(value, dict):
        return {packed(key): packed(item) for key, item in value.items()}
    if isinstance(value, set | collections.deque):
        return ("<set>", packed([*value])) if isinstance(value, set) else ("<deque>", packed([*value]), value.maxlen)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(packed, value))
    if type(value) not in PLAIN:
        raise UserError(f"a checkpoint cannot hold a {type(value).__name__}: keep numbers, text, arrays or tensors")
    return value


def is_same(first: Any, second: Any) -> bool:
    with suppress(AssertionError, TypeError, ValueError):
        torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)
        return True
    return False


def restored(saved: Any, current: Any, device: torch.device, filled: set[int]) -> Any:
    """Unpacks data, into the current objects where it can: an optimiser or a closure may hold those too."""
    again = partial(restored, device=device, filled=filled)
    if id(current) in filled:  # two names began as one object, and may have parted since
        value = again(saved, None)
        return current if is_data(current) and is_same(current, value) else value
    match saved, current:
        case ("<numpy>", content), _:
            return again(np.load(io.BytesIO(content), allow_pickle=False)[()], current)
        case ("<set>", items), _:
            return set(again(items, None))
        case ("<deque>", items, length), _:
            return collections.deque(again(items, None), length)
        case ("<device>", tensor), _:
            return again(tensor.to(device), current)
        case Tensor(), Tensor() if (saved.shape, saved.dtype) == (current.shape, current.dtype):
            filled.add(id(current))
            if not current.equal(saved.to(current.device)):
                current.detach().copy_(saved)
            return current
        case np.ndarray(), np.ndarray() if (saved.shape, saved.dtype) == (current.shape, current.dtype):
            filled.add(id(current))
            if not is_same(current, saved):  # it may be read-only
                current[...] = saved
            return current
        case Tensor(), Tensor():
            return saved.to(current.device)
        case dict(), _:
            refill = current if isinstance(current, dict) else {}
            entries = {(name := again(key, None)): again(item, refill.get(name)) for key, item in saved.items()}
            refill.clear()
            refill.update(entries)
            filled.add(id(refill))
            return refill
        case list(), list():
            current[:] = map(again, saved, [*current, *[None] * len(saved)])
            filled.add(id(current))
            return current
        case list() | tuple(), _:
            old = [*(current if isinstance(current, tuple) else ()), *[None] * len(saved)]
            return getattr(current, "_make", type(saved))(map(again, saved, old))
    return current if type(current) is type(saved) in PLAIN and current == saved else saved


class State:
    """Finds a learner's state by looking: each of its attributes, and of what they hold, under a path like `agent.x`.

    Data is saved as it is. A part tells its own state: a network, an optimiser, a scheduler, a generator or a replay.
    Other objects are looked into. Only code, and the attributes that a class lists in `NOT_SAVED`, are left out.
    """

    def __init__(self, learner: Any) -> None:
        self.learner, self.device, self.seen = learner, chosen_device(learner.args), {id(learner)}
        self.parts, self.replays = dict[str, Any](), dict[str, Any]()
        self.data, self.holders = dict[str, tuple[Any, Any]](), dict[str, Any]()  # where each datum lies, and its key
        self.look_into(learner, "")

    def look_into(self, owner: Any, prefix: str) -> None:
        self.holders[prefix] = holder = (
            owner if isinstance(owner, dict | list | tuple | collections.deque) else vars(owner)
        )
        left_out = {name for cls in type(owner).__mro__ for name in vars(cls).get("NOT_SAVED", ())}
        if isinstance(owner, nn.Module):  # its state_dict misses optimisers, counters and networks in plain lists
            is_layer = re.fullmatch(r"torch\..*(?<!container)", type(owner).__module__)  # whose sizes are no state
            left_out |= set(holder) - {"training", "p"} if is_layer else MODULE_INTERNALS
            for name, child in [(name, child) for name, child in owner.named_children() if id(child) not in self.seen]:
                self.seen.add(id(child))
                self.look_into(child, f"{prefix}{name}.")
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            is_code = inspect.isroutine(value) or isinstance(value, partial | type)
            if key in left_out or id(value) in self.seen or is_code:
                continue
            if is_data(value):
                self.data[f"{prefix}{key}"] = holder, key
            elif not isinstance(value, Args | Path | torch.device | torch.dtype):
                self.look_at(value, f"{prefix}{key}")

    def look_at(self, value: Any, path: str) -> None:
        self.seen.add(id(value))
        is_replay = hasattr(value, "prune") and hasattr(value, "folder")
        if is_replay and value.folder is not None:
            self.replays[path] = value
        if isinstance(value, np.random.Generator | torch.Generator) or hasattr(value, "state_dict"):
            self.parts[path] = value
            if not (is_replay or isinstance(value, nn.Module)):
                return
        is_plain_object = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
        if not (is_plain_object or isinstance(value, nn.Module | dict | list | tuple | collections.deque)):
            raise UserError(f"a checkpoint cannot hold {path}: give it a state_dict, or list it in NOT_SAVED")
        self.look_into(value, f"{path}.")

    def save(self, run_dir: Path) -> dict[str, Any]:
        state = {path: packed(holder[key]) for path, (holder, key) in self.data.items()}
        state |= {"<data>": list(self.data), "<parts>": list(self.parts)}
        for path, part in self.parts.items():
            if isinstance(part, nn.Module):
                state[path] = part.state_dict()
                state[f"{path} learns"] = [weight.requires_grad for weight in part.parameters()]
            elif isinstance(part, np.random.Generator):
                state[path] = packed(part.bit_generator.state)
            else:
                state[path] = packed(part.get_state() if isinstance(part, torch.Generator) else part.state_dict())
        state |= {f"{path} files": part.save(run_dir / (part.folder or path)) for path, part in self.replays.items()}
        return state | {"<generators>": packed((PAUSED_GENERATORS or [generator_states(self.device)])[0])}

    def load(self, state: dict[str, Any], run_dir: Path) -> None:
        """Format 1 has no lists of paths, and is taken once the learner has renamed its entries."""
        unpack = partial(restored, device=self.device, filled=set())
        differing = self.parts.keys() ^ state.get("<parts>", self.parts.keys() & state)
        for path in state.get("<data>", self.data.keys() & state):  # some may have been first set during training
            key = path.split(".")[-1]
            holder, key = self.data.get(path) or (self.holders.get(path.removesuffix(key), ()), key)
            if path not in self.data and not isinstance(holder, dict):
                differing.add(path)
            elif path not in self.data and key not in holder:
                holder[key] = unpack(state[path], None)
            elif path in self.data and (value := unpack(state[path], holder[key])) is not holder[key]:
                holder[key] = value
        if differing:
            raise UserError(f"only one of the script and the checkpoint has {min(differing)}: {AFTER_AN_EDIT}")
        for path, (holder, key) in self.data.items():
            if "<data>" in state and path not in state and holder[key] is not None:
                print(f"note: the checkpoint is older than {path}, which starts afresh")
        for path, part in self.parts.items():
            if isinstance(part, nn.Module):
                load_every_weight(part, state[path])
                for weight, learns in zip(part.parameters(), state.get(f"{path} learns", ()), strict=False):
                    weight.requires_grad_(learns)
            elif isinstance(part, np.random.Generator):
                part.bit_generator.state = unpack(state[path], None)
            else:
                load = part.set_state if isinstance(part, torch.Generator) else part.load_state_dict
                load(unpack(state[path], None))
        for path, part in () if self.learner.finished else self.replays.items():  # a finished run's may be deleted
            part.load(run_dir / (part.folder or path), state[f"{path} files"])
        format_1 = dict(cpu=state.get("cpu_rng", state.get("rng")), cuda=state.get("cuda_rng"))
        set_generators(unpack(state.get("<generators>", format_1), None), self.device)

    def prune(self, run_dir: Path) -> None:
        for path, part in self.replays.items():
            part.prune(run_dir / (part.folder or path))

    def holds(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether a checkpoint has this optimiser, and all that it trains."""
        held = [leaf for holder, key in self.data.values() for leaf in leaves(holder[key])]
        held += [weight for part in self.parts.values() if isinstance(part, nn.Module) for weight in part.parameters()]
        trained = [weight for group in optimizer.param_groups for weight in group["params"]]
        return id(optimizer) in self.seen and {*map(id, trained)} <= {*map(id, held)}


# -- Files of weights


def write_atomically(path: Path, content: bytes | dict[str, Any], backup: Path | None = None) -> None:
    if isinstance(content, dict):  # serialised in memory, because torch.save obscures a full disk
        torch.save(content | {"format": FORMAT}, buffer := io.BytesIO())
        content = buffer.getvalue()
    path.parent.mkdir(exist_ok=True)
    with (partial_path := path.with_suffix(".partial")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if backup and path.exists():
        path.replace(backup)
    partial_path.replace(path)


def load_first_whole(paths: list[Path], restore: Callable[[dict[str, Any]], Any]) -> Path:
    for path in paths:
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify checksums
                if archive.testzip():
                    raise zipfile.BadZipFile("wrong checksum")
            if (state := torch.load(path, map_location="cpu", weights_only=True))["format"] > FORMAT:
                raise UserError(f"{path} has the newer format {state['format']}: update this script")
            restore(state)
            return path
        except UserError:
            raise
        except Exception as error:  # damage can show as nearly any exception
            tqdm.write(f"cannot load {path}: {str(error).partition(chr(10))[0][:200]}")
    raise UserError("no usable checkpoint: restore the files named above, or use another --run-dir")


def load_saved(source: Path, snapshot: str | None = None) -> tuple[dict[str, Any], Path]:
    """The content of a file of weights, or of a run directory's checkpoint or snapshot, and the file that was read."""
    if snapshot and not (source / snapshot).is_file():
        found = ", ".join(str(path.relative_to(source)) for path in sorted(source.rglob("*.pt")))
        raise UserError(f"{source} has no {snapshot}: give --snapshot one of {found}")
    files = [source / name for name in ([snapshot] if snapshot else CHECKPOINTS)] if source.is_dir() else [source]
    if not (files := [path for path in files if path.exists()]):
        raise UserError(f"no checkpoint at {source}: give a run directory, or a .pt file in one")
    state: dict[str, Any] = {}
    return state, load_first_whole(files, state.update)


def load_every_weight(network: nn.Module, saved: dict[str, Tensor]) -> None:
    try:
        network.load_state_dict(saved)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise UserError(f"the checkpoint does not fit this agent ({cause}): {AFTER_AN_EDIT}") from None


def trained_run(source: str | Path) -> tuple[Path, Args, dict[str, Tensor]]:
    """For `load_policy`: the run that this folder or file belongs to, its settings for a CPU, and the weights."""
    state, path = load_saved(Path(source).expanduser())
    for folder in path.resolve().parents[:2]:
        if settings := stored_settings(str(folder)):
            settings.update(device="cpu", compile=False, capture_video=False)
            return folder, Args(**settings), state["agent"]
    raise UserError(f"{path} has no args.json beside it: leave it in its run directory")


def append_evaluation(args: Args, weights: Path, step: int, score: dict[str, float]) -> None:
    """Records an --eval-only, with the settings in which it differs from the run."""
    stored, run_dir = stored_settings(args.run_dir), Path(args.run_dir or "")
    changed = {name: value for name, value in vars(args).items() if name not in MAY_CHANGE and value != stored[name]}
    line = dict(step=step, weights=os.path.relpath(weights, run_dir), env_id=args.env_id, seed=args.seed) | changed
    try:
        with (run_dir / "evaluations.jsonl").open("a") as file:
            print(json.dumps(line | score), file=file)
    except OSError as error:  # another person's run can still be evaluated
        print(f"note: the result is not recorded: {error}")


def note_changed_script(run_dir: Path) -> None:
    if (record := run_dir / "script.py").exists() and record.read_bytes().splitlines() != SOURCE.splitlines():
        print(f"note: {Path(__file__).name} differs from the script that started this run, which is kept as {record}")


# -- The run directory


class Run:
    """The run directory: its lock, logs and checkpoints."""

    def __init__(self, args: Args, learner: Any) -> None:
        self.args, self.learner, self.stop_signal, self.saved_at, self.log_bytes = args, learner, 0, -math.inf, 0
        self.started, self.seconds = time.monotonic(), dict[str, float]()
        name = re.sub("[/:]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}")
        self.dir, self.held_optimizers = Path(args.run_dir or Path(args.work_dir, name)), weakref.WeakSet[Any]()

    @contextmanager
    def open(self) -> typing.Iterator["Run"]:
        """Claims the directory, and restores the learner from its checkpoint, if any."""
        try:
            with ExitStack() as stack:
                self.make_directory()
                stack.enter_context(FileLock(self.dir / "lock", blocking=False))
                self.resume()
                print(f"run directory: {self.dir}", flush=True)
                if not self.learner.finished:
                    for number in (s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")):
                        previous = signal.signal(number, lambda number, _: setattr(self, "stop_signal", number))
                        stack.callback(signal.signal, number, previous)
                    stack.enter_context(register_optimizer_step_pre_hook(self.refuse_stray))
                    self.open_logs(stack)
                    self.safe_point()
                yield self
        except Timeout:
            raise UserError(f"another process is using {self.dir}: stop it, or use another --run-dir") from None
        except OSError as error:
            raise UserError(f"{error}. Fix that, then resume with --run-dir {self.dir}") from error

    def refuse_stray(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in self.held_optimizers and not getattr(optimizer, "temporary", False):
            if not State(self.learner).holds(optimizer):
                raise UserError(
                    f"no checkpoint would hold this {type(optimizer).__name__}: make it, and all that it trains, "
                    "attributes of the agent in Agent.__init__. If it may start afresh, set its `temporary` to True"
                )
            self.held_optimizers.add(optimizer)

    def make_directory(self) -> None:
        try:
            self.dir.mkdir(parents=True, exist_ok=bool(self.args.run_dir))
        except FileExistsError:
            if self.args.run_dir or not self.dir.exists():
                raise UserError(f"{self.dir} is not a folder: use another --run-dir") from None
            self.dir = self.dir.with_name(self.dir.name + "+")  # another run started in the same second
            self.make_directory()

    def resume(self) -> None:
        budget = stored_settings(self.args.run_dir).get("total_timesteps", 0)
        check_settings(self.args, free={"total_timesteps"} if self.args.total_timesteps > budget else set())
        found, log = [self.dir / name for name in CHECKPOINTS if (self.dir / name).exists()], self.dir / "metrics.jsonl"
        if (found or (log.exists() and log.stat().st_size)) and not (found and budget):
            raise UserError(f"{self.dir} holds results, but lacks args.json or a checkpoint: use another --run-dir")
        if found:
            note_changed_script(self.dir)
            if load_first_whole(found, self.restore) != found[0]:
                found[0].replace(self.dir / "checkpoint.damaged.pt")  # or it would become the fallback
            print(f"{'already finished' if self.learner.finished else 'resuming'} at step {self.learner.step}")
        else:
            write_atomically(self.dir / "script.py", SOURCE)

    def restore(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state, self.dir)
        own = state.get("<run>", state)  # format 1 has these beside the learner's
        self.log_bytes, self.started, self.seconds = own["log_bytes"], time.monotonic() - own["elapsed"], own["seconds"]

    def open_logs(self, stack: ExitStack) -> None:
        args, step, self.settings = self.args, self.learner.step, dataclasses.asdict(self.args)
        write_atomically(self.dir / "args.json", json.dumps(vars(args), indent=2).encode())
        if (log := self.dir / "metrics.jsonl").exists():  # keep the whole lines from before the checkpoint
            kept = log.read_bytes().replace(b"\r\n", b"\n").removeprefix(b"\xef\xbb\xbf")[: self.log_bytes]
            write_atomically(log, kept[: kept.rfind(b"\n") + 1])
        self.log_file = stack.enter_context(log.open("ab"))
        self.writer = stack.enter_context(SummaryWriter(self.dir, purge_step=step and step + 1, flush_secs=10))
        about = {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "numpy")}
        about |= dict(python=platform.python_version(), platform=platform.platform(), cpus=str(os.cpu_count()))
        about |= dict(gpu=torch.cuda.get_device_name()) if torch.cuda.is_available() else {}
        with suppress(OSError):
            command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
            about["commit"] = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        for tag, table in (("hyperparameters", vars(args)), ("system", about)):
            rows = "\n".join(f"|{name}|{value}|" for name, value in table.items())
            self.writer.add_text(tag, f"|param|value|\n|-|-|\n{rows}", step)
        self.lap, self.announced_hours = (step, time.monotonic() - self.seconds.get("time/evaluate", 0)), 0.5
        self.bar = stack.enter_context(tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None))
        if args.track:
            import wandb

            if not (id_file := self.dir / "wandb_id").exists():
                write_atomically(id_file, secrets.token_hex(8).encode())
            where: dict[str, Any] = dict(project=args.wandb_project_name, entity=args.wandb_entity, dir=self.dir)
            self.wandb = wandb.init(
                id=id_file.read_text(), resume="allow", name=self.dir.name, config=vars(args), **where
            )
            # Its own exit would print a traceback for a stop that was asked for, and call the run failed.
            stack.push(lambda kind, *_: self.wandb.finish(exit_code=int(kind not in (None, SystemExit))))
            self.wandb.define_metric("*", step_metric="global_step")

    def log(self, values: dict[str, float]) -> None:
        step, seconds = self.learner.step, time.monotonic() - self.started
        for tag in values.keys() & {"charts/episodic_return", "eval/episodic_return"}:
            require_finite(**{tag: values[tag]})
            self.bar.set_postfix_str(f"return {values[tag]:.4g}", refresh=False)
        values = values | {"charts/SPS": step / seconds} | self.seconds
        self.log_file.write(json.dumps({"step": step, "seconds": round(seconds, 2)} | values).encode() + b"\n")
        self.log_file.flush()
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)
        if self.args.track:
            self.wandb.log(values | {"global_step": step})

    def show(self, tag: str, frames: Tensor) -> None:
        """Pictures for TensorBoard: [N, 3, H, W], from 0 to 255."""
        self.writer.add_images(tag, frames.clamp(0, 255).byte().cpu(), self.learner.step)

    def estimate_hours(self) -> None:
        """From the rate of the last half minute of training. It speaks at an hour, and whenever that doubles."""
        step, now = self.learner.step, time.monotonic() - self.seconds.get("time/evaluate", 0)
        if step > self.lap[0] and now - self.lap[1] > 30:
            hours = (self.args.total_timesteps - step) * (now - self.lap[1]) / (step - self.lap[0]) / 3600
            if hours > 2 * self.announced_hours:
                tqdm.write(f"note: at this rate, the run needs about {hours:.1f} more hours")
                self.announced_hours = hours
            self.lap = step, now

    @contextmanager
    def timing(self, phase: str) -> typing.Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[f"time/{phase}"] = self.seconds.get(f"time/{phase}", 0) + time.monotonic() - start

    def keep_weights(self, name: str) -> None:
        write_atomically(self.dir / name, dict(step=self.learner.step, agent=self.learner.agent.state_dict()))

    def safe_point(self) -> None:
        """Call wherever the learner's state is whole: it saves when that is due, and exits after a signal."""
        self.bar.update(self.learner.step - self.bar.n)
        if not PAUSED_GENERATORS:  # outside an evaluation
            self.estimate_hours()
        stop_signal = self.stop_signal
        if stop_signal or self.learner.finished or time.monotonic() - self.saved_at >= self.args.checkpoint_seconds:
            require_finite(**self.learner.agent.state_dict())
            for name in (name for name, value in vars(self.args).items() if value != self.settings.get(name)):
                raise UserError(f"args.{name} has changed, and would not be resumed: keep a schedule on the agent")
            os.fsync(self.log_file.fileno())
            self.writer.flush()
            log_bytes, elapsed = os.fstat(self.log_file.fileno()).st_size, time.monotonic() - self.started
            state = self.learner.state_dict(self.dir)
            state["<run>"] = dict(log_bytes=log_bytes, elapsed=elapsed, seconds=self.seconds)
            write_atomically(self.dir / CHECKPOINTS[0], state, backup=self.dir / CHECKPOINTS[1])
            self.learner.prune(self.dir)
            self.saved_at = time.monotonic()
        if stop_signal:
            tqdm.write(f"saved at step {self.learner.step}: resume with --run-dir {self.dir}")
            sys.exit(128 + stop_signal)


# ---- End of shared text ----
# ---- Shared text: opening an environment ----
import traceback

REGISTRARS = dict(dm_control="shimmy", ALE="ale_py", MiniGrid="minigrid", BabyAI="minigrid", NoFrameskip="ale_py")
OLD_API = "the environment has the old Gym API: port it, or wrap it in shimmy's GymV21CompatibilityV0"
NOT_EXACT = "note: the environment did not repeat its episode from its seed, so this resume is not exact: starting anew"


def dm_domain(env_id: str) -> str:
    """Empty for ids outside dm_control's."""
    namespace, _, name = env_id.rpartition(":")[2].partition("/")
    return name.split("-")[0] if namespace == "dm_control" else ""


def uses_mujoco(env_id: str) -> bool:
    return bool(dm_domain(env_id)) or (env_id in gym.registry and "mujoco" in str(gym.spec(env_id).entry_point))


def episode_seed(*seed: int) -> int:
    """From the run's seed, the stream (0 for training, 1 for evaluation) and the episode's number."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


class Checked(gym.Wrapper):
    """Gives episodes a limit, rewards as finite floats, and `succeeded` in the info if success is reported."""

    def __init__(self, env: gym.Env) -> None:
        ends_itself = any(hasattr(env.unwrapped, name) for name in ("ale", "gen_obs_grid"))  # Atari, MiniGrid
        self.adds_limit = not (ends_itself or (env.spec and env.spec.max_episode_steps))
        super().__init__(gym.wrappers.TimeLimit(env, FALLBACK_TIME_LIMIT) if self.adds_limit else env)
        self.episode_steps, self.success = 0, dict[str, bool]()

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.episode_steps, self.success = 0, {}
        match self.call(self.env.reset, **options):
            case tuple((obs, dict() as info)):
                return obs, info
        raise UserError(f"reset does not return an observation and a dict, so {OLD_API}")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.episode_steps += 1
        if len(result := self.call(self.env.step, action)) != 5:
            raise UserError(OLD_API)
        obs, reward, terminated, truncated, info = result
        if reward is None or np.size(reward) != 1 or not math.isfinite(reward := float(np.asarray(reward).item())):
            raise UserError(
                f"the reward is {reward} at step {self.episode_steps} of an episode: give one finite number"
            )
        for key in info.keys() & {"success", "is_success"}:
            self.success = dict(succeeded=bool(np.any(info[key])) or self.success.get("succeeded", False))
        return obs, reward, bool(terminated), bool(truncated), info | self.success

    def render(self) -> Any:
        return self.call(self.env.render)

    def call(self, method: Callable[..., Any], *values: Any, **options: Any) -> Any:
        try:
            return method(*values, **options)
        except OSError as error:  # which would pass for a fault of the run directory, and lose its traceback
            raise RuntimeError("the environment failed") from error
        except (TypeError, ValueError) as error:  # Gymnasium's own wrappers meet the old API first
            if raised_by_libraries(error) and re.search("expected 5, got 4|argument '(seed|options)'", str(error)):
                raise UserError(f"{error}, so {OLD_API}") from None
            raise


class SmallCamera(gym.Wrapper):
    """Renders dm_control with one camera, since `physics.render` takes longer to build its own than to draw."""

    def __init__(self, env: gym.Env, size: int, camera_id: int | str, cheap: bool) -> None:
        super().__init__(env)
        self.size, self.camera_id, self.camera = size, camera_id, None
        self.render_flags = dict(shadow=False, reflection=False, skybox=False) if cheap else {}
        visual = env.get_wrapper_attr("physics").model.vis
        visual.global_.offwidth = visual.global_.offheight = max(size, VIDEO_SIZE)
        if cheap:
            visual.quality.numslices, visual.quality.numstacks, visual.quality.numquads = 8, 4, 1

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        from dm_control.mujoco import Camera

        result = self.env.reset(**options)  # which may rebuild the physics
        self.camera = Camera(self.env.get_wrapper_attr("physics"), self.size, self.size, self.camera_id)
        return result

    def render(self) -> Any:
        assert self.camera is not None
        return self.camera.render(render_flag_overrides=self.render_flags).copy()


def raised_by_libraries(error: BaseException | None) -> bool:
    """Whether none of a user's own code lies on the way to this error."""
    libraries = {__name__, "common", "importlib", "gymnasium", "shimmy", "dm_control", "ale_py", "minigrid", "minatar"}
    frames = traceback.walk_tb(error.__traceback__) if error else ()
    is_ours = all(frame.f_globals.get("__name__", "").split(".")[0] in libraries for frame, _ in frames)
    return is_ours and (error is None or raised_by_libraries(error.__cause__))


def open_env(args: Args, camera_size: int, cheap: bool) -> gym.Env:
    """The environment as it was written, checked and with a time limit. A `camera_size` of 0 means from state."""
    try:
        env = registered_env(args)
        sources = chosen_sources(env.observation_space, args.obs_keys, pixels=camera_size > 0)
        sees_render = bool(sources - parts_of(env.observation_space).keys())
        if (renders := sees_render or args.capture_video) and env.render_mode != "rgb_array":
            env.close()
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise UserError(f"{args.env_id} draws no frames: use --encoder-type state, without --capture-video")
            env = registered_env(args, render_mode="rgb_array")
        env = Checked(env)
        env = with_camera(env, dm_domain(args.env_id), camera_size * sees_render, cheap) if renders else env
        env.reset(seed=0)  # most faults show in a first step, so take one before a run begins
        if renders:
            rgb_frame(env.render(), RENDER)
        env.step(idle_action(env.action_space))
    except OSError as error:
        raise RuntimeError("the environment failed") from error
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        if isinstance(error, gym.error.Error) or raised_by_libraries(error):
            raise UserError(f"cannot make {args.env_id}: {error}") from error
        raise
    return env


def idle_action(space: gym.Space) -> Any:
    if isinstance(space, gym.spaces.Box):
        return np.zeros_like(space.low).clip(space.low, space.high)
    return copy.copy(space.start) if hasattr(space, "start") else space.sample()


def registered_env(args: Args, **options: Any) -> gym.Env:
    """`gym.make`, once the id's package is imported. MuJoCo takes its renderer on import, so that is chosen first."""
    try:
        options = json.loads(args.env_kwargs) | options
    except (ValueError, TypeError):
        raise UserError(f"""--env-kwargs takes JSON, as in '{{"size": 5}}', and not {args.env_kwargs}""") from None
    (module, _, name), domain = args.env_id.rpartition(":"), dm_domain(args.env_id)
    is_gymnasiums = name in gym.registry and str(gym.spec(name).entry_point).startswith("gymnasium.envs.")
    renderer = choose_renderer(required=False) if uses_mujoco(name) or not is_gymnasiums else None
    if module and "" not in sys.path:
        sys.path.append("")  # the current folder, which Python searches only under `python -m`
    if module := module or next((package for word, package in REGISTRARS.items() if word in name), ""):
        if not importlib.util.find_spec(module.split(".")[0]):
            raise UserError(f"{args.env_id} needs the module {module}: install it, or run from its folder")
        importlib.import_module(module)
    if domain:
        if name not in gym.registry:
            tasks = [env_id for env_id in gym.registry if dm_domain(env_id) == domain]
            raise UserError(f"unknown task {name}: try {', '.join(tasks or get_close_matches(name, gym.registry))}")
        if renderer is None:  # or its escape task opens a GL context at every reset
            importlib.import_module("dm_control.suite.quadruped").Physics.contexts = None
        options = (dict(random=args.seed) if domain == "lqr" else {}) | options  # it draws its model when it is built
        for key in [key for key in options if not key.endswith(("_kwargs", "render_mode", "visualize_reward"))]:
            options.setdefault("render_kwargs" if key == "camera_id" else "task_kwargs", {})[key] = options.pop(key)
    return gym.make(name, args.max_episode_steps or None, disable_env_checker=True, **options)


def with_camera(env: gym.Env, domain: str, size: int, cheap: bool) -> gym.Env:
    """dm_control gets its usual camera, and a quick one for the agent, unless a user has changed what it renders."""
    _, *wrappers, base = layers(env)  # inside `Checked`
    if hasattr(base, "physics") or hasattr(base, "mujoco_renderer"):
        choose_renderer(required=True)
    is_plain = all(type(each).render in (gym.Wrapper.render, gym.wrappers.OrderEnforcing.render) for each in wrappers)
    if not (is_plain and type(base).render.__module__ == "shimmy.dm_control_compatibility"):
        return env
    if base.render_kwargs.keys() - {"camera_id"}:
        return env
    usual = 2 if domain == "quadruped" else min(0, base.physics.model.ncam - 1)  # its first looks on from far away
    base.render_kwargs = dict(height=VIDEO_SIZE, width=VIDEO_SIZE, camera_id=usual) | base.render_kwargs
    return SmallCamera(env, size, base.render_kwargs["camera_id"], cheap) if size else env


def layers(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def layer_of(env: gym.Env, kind: type) -> Any:
    return next((layer for layer in layers(env) if isinstance(layer, kind)), None)


def announce_senses(env: gym.Env) -> None:
    senses, checked = layer_of(env, Senses), layer_of(env, Checked)
    for name in senses.images + senses.vectors:
        space = " ".join(str(senses.parts[name][1]).split())[:80] if name in senses.parts else "the rendered frame"
        print(
            f"sees {name}: {space}, as " + (f"{senses.size} pixels, 0 to 255" if name in senses.images else "numbers")
        )
        if not senses.size and is_image(senses.parts[name][1]):
            print(f"note: {name} looks like an image: to see it as one, use --encoder-type pixel")
    if unseen := [name for name in senses.parts if name not in senses.images + senses.vectors]:
        print(f"does not see {', '.join(unseen)}")
    if checked.adds_limit and getattr(env.unwrapped, "_step_limit", math.inf) > FALLBACK_TIME_LIMIT:  # dm_control's own
        print(f"episodes are cut at {FALLBACK_TIME_LIMIT:,} steps, as the id has no limit: see --max-episode-steps")


def summarise(returns: list[float], successes: list[bool | None]) -> dict[str, float]:
    summaries: dict[str, Any] = {"": np.mean, "_std": np.std, "_max": np.max}
    score = {f"eval/episodic_return{suffix}": float(summary(returns)) for suffix, summary in summaries.items()}
    return score | ({"eval/success_rate": successes.count(True) / len(successes)} if {*successes} - {None} else {})


# ---- End of shared text ----
# ---- Shared text: trained policies ----


def described(space: Any) -> Any:
    """A space as JSON: its class and its constructor's arguments. None for a kind that no agent observes."""
    match space:
        case gym.spaces.Dict():
            return ["Dict", [[key, described(part)] for key, part in space.spaces.items()]]
        case gym.spaces.Tuple():
            return ["Tuple", [described(part) for part in space.spaces]]
        case gym.spaces.Box():
            low, high = (
                side.tolist() if len(np.unique(side)) != 1 else side.flat[0].item() for side in (space.low, space.high)
            )
            return ["Box", low, high, list(space.shape), space.dtype.name]
        case gym.spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start)]
        case gym.spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist()]
        case gym.spaces.MultiBinary():
            return ["MultiBinary", list(space.shape)]
    return None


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


def spaces_of(env: gym.Env, run_dir: Path) -> bytes:
    """The content of spaces.json. Those of the run, if it has recorded any, must be the same."""
    own = layer_of(env, Checked)
    spaces = dict(observation=described(own.observation_space), action=described(own.action_space))
    recorded = json.loads(path.read_bytes()) if (path := run_dir / "spaces.json").exists() else spaces
    for name in (name for name in spaces if spaces[name] != recorded[name]):
        raise UserError(f"the environment has another {name} space than {path}: match it, or start a new run")
    return json.dumps(spaces).encode()


def record_environment(env: gym.Env, run: Run, obs: Tensor) -> None:
    """What a trained policy needs to know of it, and a picture of the agent's first observation."""
    if not run.learner.finished:
        write_atomically(run.dir / "spaces.json", spaces_of(env, run.dir))
        if (size := layer_of(env, Senses).size) and not (run.dir / "observation.png").exists():
            write_picture(run.dir / "observation.png", split(obs[None, None], size)[0][0, 0].permute(1, 2, 0).numpy())


class StandIn(gym.Env):
    """Has the spaces of a run's environment, and renders the frame that a policy was handed."""

    def __init__(self, spaces: dict[str, Any]) -> None:
        self.observation_space, self.action_space = rebuilt(spaces["observation"]), rebuilt(spaces["action"])
        self.frame: Any = None

    def render(self) -> Any:
        if np.ndim(self.frame) < 2:
            raise UserError("this run saw rendered frames: call policy(env.render()), or policy(obs, env.render())")
        return self.frame


def trained_env(run_dir: Path, args: Args) -> gym.Env:
    """The run's wrappers, around a stand-in. Only a run from before spaces.json needs its environment."""
    if (path := run_dir / "spaces.json").exists():
        spaces = path.read_bytes()
    else:
        with user_env(args) as env:
            spaces = spaces_of(env, run_dir)
    return wrapped(StandIn(json.loads(spaces)), args)


class Policy:
    """Plays a user's own environment: call `reset` when an episode starts, and the policy once for each step.

    `network` is the torch module that decides, and `inputs` its latest arguments: all that exporting needs.
    """

    def __init__(self, network: nn.Module, env: gym.Env, args: Args, stack: int) -> None:
        self.network: Any = network.eval().requires_grad_(False)
        self.layers, self.args, self.stack = layers(env), args, stack
        self.frame_size = layer_of(env, Senses).size
        self.reset()
        self.decide(torch.tensor(np.zeros(env.observation_space.shape or (), env.observation_space.dtype)))
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """The seed matters only to a policy that draws random numbers."""
        self.steps, self.frames = 0, list[Tensor]()
        self.action: Any = None

    def __call__(self, observation: Any, frame: Any = None) -> Any:
        if self.steps % self.args.action_repeat == 0:
            is_no_frame = getattr(observation, "shape", None) == self.layers[-1].observation_space.shape
            self.layers[-1].frame = observation if frame is None and not is_no_frame else frame
            for layer in reversed(self.layers):
                observation = (
                    layer.observation(observation) if isinstance(layer, gym.ObservationWrapper) else observation
                )
            self.action = self.decide(torch.tensor(observation))
            for layer in self.layers:
                self.action = layer.action(self.action) if isinstance(layer, gym.ActionWrapper) else self.action
        self.steps += 1
        return copy.copy(self.action)

    def decide(self, obs: Tensor) -> np.ndarray:
        self.frames = [*self.frames[1:], obs] if self.frames else [obs] * self.stack
        with torch.no_grad():
            return self.infer(
                *(part for part in split(torch.stack(self.frames)[None], self.frame_size) if part is not None)
            )

    def infer(self, *inputs: Tensor) -> np.ndarray:
        """From a stack of observations, [1, K, ...], and any vectors beside the frames, to one action."""
        self.inputs = inputs
        return np.asarray(self.network(*inputs))[0]


# ---- End of shared text ----
# ---- Shared text: starting from another run ----


def settings_beside(source: str) -> dict[str, Any]:
    """Those of the run that --init-from points into, which may be a copy's. Empty for a lone file of weights."""
    for folder in [Path(source), *Path(source).parents][:3]:  # as far up as from snapshots/STEP.pt
        if (folder / "args.json").exists():
            settings, added = read_settings(folder)
            settings |= added
            if settings.get("obs_keys") == "rgb-or-render":  # a new run must not take render() for a camera
                ignored = dict(sensors="") if settings.get("encoder_type") == "pixel" else {}  # as that run did
                settings |= dict(obs_keys="", **ignored)
            return {name: settings[name] for name in vars(Args())}
    return {}


def adopt_weights(agent: nn.Module, saved: dict[str, Tensor], source: Path, reset: typing.Container[str] = ()) -> None:
    """For --init-from: take the weights that the agent also has, but for its `reset` attributes, and say which."""
    own = agent.state_dict()
    shared = [name for name in own if name in saved and name.split(".")[0] not in reset]
    for name in (name for name in shared if saved[name].shape != own[name].shape):
        raise UserError(f"{source} does not fit at {name}: match its sizes and spaces, or give that layer a new name")
    if not own.keys() & saved.keys():
        raise UserError(f"{source} has none of this agent's weights: give --init-from a run of this script or a copy")
    agent.load_state_dict(own | {name: saved[name] for name in shared})
    outcomes = {"loaded": set(shared), "left out": saved.keys() - own.keys(), "left new": own.keys() - shared}
    for outcome, names in outcomes.items():
        others = {name.split(".")[0] for name in (own | saved).keys() - names}  # a whole attribute is named once
        if shown := sorted({name if name.split(".")[0] in others else name.split(".")[0] for name in names}):
            print(f"--init-from {outcome}: {', '.join(shown)}")


def has_checkpoint(run_dir: str | None) -> bool:
    return bool(run_dir) and any(Path(run_dir or "", name).exists() for name in CHECKPOINTS)


# ---- End of shared text ----
# ---- Shared text: the Adam of format 1 ----


def upgraded_adam(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Format 1 has one list: the count of steps, each weight's mean gradient, and each one's mean square."""
    count, *moments = saved["tensors"]
    pairs = zip(moments[: len(moments) // 2], moments[len(moments) // 2 :], strict=True)
    entries = [dict(step=count.clone(), exp_avg=mean, exp_avg_sq=square) for mean, square in pairs]
    return optimizer.state_dict() | dict(state=dict(enumerate(entries)))


class Adam(torch.optim.Adam):
    """For programs that use this name: torch's Adam, whose `step` can be handed the gradients."""

    def __init__(self, weights: Iterable[Tensor], learning_rate: float, beta: float = 0.9, eps: float = 1e-8) -> None:
        self.weights = [weight for weight in weights if weight.requires_grad]
        super().__init__(self.weights, learning_rate, (beta, 0.999), eps, fused=True)

    def step(self, gradients: Iterable[Tensor] = ()) -> None:  # type: ignore[override]
        for weight, gradient in zip(self.weights, gradients, strict=False):
            weight.grad = gradient.contiguous()  # the kernel ignores strides
        super().step()
        self.zero_grad()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(upgraded_adam(state, self) if "tensors" in state else state)


# ---- End of shared text ----


# ---- This script's command line: a flag beats a stored run, which beats the task's defaults and the preset ----

# fmt: off
PIXEL_ONLY = {
    "pre_transform_image_size", "image_size", "cheap_render", "subtract_background", "conv_net", "num_layers",
    "num_filters", "encoder_feature_dim", "detach_encoder",
}
USUAL_TASKS = dict(
    acrobot="swingup", ball_in_cup="catch", cartpole="swingup", cheetah="run", dog="walk", finger="spin", fish="swim",
    hopper="hop", humanoid="walk", humanoid_CMU="walk", lqr="lqr_2_1", manipulator="bring_ball", pendulum="swingup",
    point_mass="easy", quadruped="walk", reacher="easy", stacker="stack_2", swimmer="swimmer6", walker="walk",
)
WEIGHT_SETTINGS = PIXEL_ONLY - {"detach_encoder"} | {  # what --init-from brings
    "env_id", "encoder_type", "obs_keys", "action_repeat", "frame_stack", "data_augs", "standardise", "hidden_dim",
    "critic_layer_norm", "actor_log_std_min", "actor_log_std_max", "gamma", "average_rewards",
}
# fmt: on
IN_AGENT_STEPS = dict(
    num_train_steps="total_timesteps", init_steps="learning_starts", eval_freq="eval_every", log_interval="log_every"
)
RAD_LEFTOVERS = dict(
    save_tb="TensorBoard logs are always written",
    save_buffer="the replay is always saved",
    agent="this script is the rad_sac agent",
    encoder_lr="RAD ignores it too; --critic-lr trains the encoder",
    latent_dim="RAD ignores it too; see --encoder-feature-dim",
)


@dataclass
class Flags(Args):
    __doc__ = Args.__doc__

    # Task
    domain_name: str | None = None  # a dm_control domain, instead of --env-id
    task_name: str | None = None  # its task; the default is the domain's usual one

    # RAD's
    encoder_type: Literal["pixel", "state", "identity"] = "pixel"  # type: ignore[assignment]
    num_train_steps: int | None = None  # --total-timesteps in agent steps
    init_steps: int | None = None  # --learning-starts in agent steps
    eval_freq: int | None = None  # --eval-every in agent steps
    log_interval: int | None = None  # --log-every in agent steps
    save_model: bool = False  # keep a snapshot at each evaluation
    save_tb: bool = False  # not needed
    save_buffer: bool = False  # not needed
    agent: str | None = None  # not needed
    encoder_lr: float | None = None  # not needed
    latent_dim: int | None = None  # not needed


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(domain_name="finger", seed=2)`."""
    flags, stored = typed_and_stored(flags)
    source = settings_beside(flags["init_from"]) if "init_from" in flags and not stored else {}
    name_the_task(flags, (stored or source).get("env_id", Args.env_id))
    if flags.get("agent", "rad_sac") != "rad_sac":
        raise UserError(f"--agent {flags['agent']} is not here: {RAD_LEFTOVERS['agent']}")
    for name in [name for name in flags if name in RAD_LEFTOVERS]:
        del flags[name]
        print(f"note: {flag(name)} is not needed: {RAD_LEFTOVERS[name]}")
    if flags.get("encoder_type") == "identity":
        flags["encoder_type"] = "state"

    inherited = {name: source[name] for name in WEIGHT_SETTINGS & source.keys()}
    if source and flags.get("env_id", source["env_id"]) == source["env_id"]:
        inherited |= {name: source[name] for name in ("env_kwargs", "max_episode_steps")}
    defaults = stored or preset_defaults(inherited | flags) | inherited
    for layer in (defaults, flags):
        for name in layer.keys() & IN_AGENT_STEPS:
            if layer is flags and IN_AGENT_STEPS[name] in flags:
                raise UserError(f"give either {flag(name)} or {flag(IN_AGENT_STEPS[name])}")
            layer[IN_AGENT_STEPS[name]] = layer.pop(name) * flags.get("action_repeat", defaults["action_repeat"])
    if flags.pop("save_model", False):
        defaults["keep_every"] = (defaults | flags)["eval_every"]
    args = Args(**defaults | flags)
    if args.encoder_type == "state" and (unused := flags.keys() & PIXEL_ONLY):
        print(f"note: {', '.join(map(flag, sorted(unused)))}: no effect without --encoder-type pixel")
    if args.learning_starts >= args.total_timesteps:
        print("note: the budget ends before --learning-starts, so nothing will be learned")
    if not stored and (not source or flags.keys() & {"data_augs", "image_size"}):
        preset, sizes = vars(Args()) | PRESETS[args.preset], dict(image_size=args.image_size) if source else {}
        fit_image_sizes(args, sizes | flags, margin=preset["pre_transform_image_size"] - preset["image_size"])
    return checked(args)


def name_the_task(flags: dict[str, Any], earlier_id: str) -> None:
    """Turn --domain-name and --task-name into an --env-id. One alone keeps what it can of the earlier run's."""
    if not flags.keys() & {"domain_name", "task_name"}:
        return
    if "env_id" in flags:
        raise UserError("give either --env-id or --domain-name and --task-name")
    domain = flags.pop("domain_name", dm_domain(earlier_id))
    if domain not in USUAL_TASKS:
        raise UserError(f"no domain {domain or earlier_id}: for --domain-name, choose from {', '.join(USUAL_TASKS)}")
    usual_task = earlier_id.split("-")[1] if domain == dm_domain(earlier_id) else USUAL_TASKS[domain]
    flags["env_id"] = f"dm_control/{domain}-{flags.pop('task_name', usual_task)}-v0"


def preset_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    preset, domain = flags.get("preset", Args.preset), dm_domain(flags.get("env_id", Args.env_id))
    defaults = vars(Args(action_repeat=ACTION_REPEATS.get(domain, 4) if domain else 1))
    defaults |= PRESETS[preset] | DOMAIN_DEFAULTS.get((preset, domain), {})
    return defaults | (dict(frame_stack=1, data_augs="no_aug") if flags.get("encoder_type") == "state" else {})


def fit_image_sizes(args: Args, typed: dict[str, Any], margin: int) -> None:
    """A size that is not typed keeps the preset's distance from the other: RAD crops 100 to 84, or pads it to 108."""
    augs = args.data_augs.split("-")
    shrink = margin if "crop" in augs else -max(2, margin // 2) if "translate" in augs else 0
    if shrink and "image_size" not in typed:
        args.image_size = args.pre_transform_image_size - shrink
    if not shrink and "pre_transform_image_size" in typed:
        print("note: --pre-transform-image-size applies only to crop and translate")
    if not shrink or "pre_transform_image_size" not in typed:
        args.pre_transform_image_size = args.image_size + shrink


def checked(args: Args) -> Args:
    check_bounds(args)
    if not -math.inf < args.actor_log_std_min < args.actor_log_std_max < math.inf:
        raise UserError("--actor-log-std-min must be below --actor-log-std-max")
    if args.encoder_type == "pixel" and args.image_size < (4 * args.num_layers - 1 if args.conv_net == "flat" else 4):
        raise UserError("the convolutions do not fit: raise --image-size or lower --num-layers")
    return args


# ---- This script's runs: starting, evaluating, and reading those of earlier releases ----


def describe(step: int, score: dict[str, float]) -> str:
    success = f", success {score['eval/success_rate']:.0%}" if "eval/success_rate" in score else ""
    return (
        f"step {step}: return {score['eval/episodic_return']:.1f} +- {score['eval/episodic_return_std']:.1f}{success}"
    )


def make_agent(args: Args, env: gym.Env, device: torch.device) -> Agent:
    assert env.observation_space.shape and env.action_space.shape
    agent = Agent(env.observation_space.shape, env.action_space.shape[0], args, device)
    parameters = sum(parameter.numel() for parameter in agent.parameters() if parameter.requires_grad)
    print(f"{args.env_id} from {args.encoder_type}, preset {args.preset}, seed {args.seed}, device {device}")
    print(
        f"{parameters:,} parameters, {args.data_augs}, action repeat {args.action_repeat}, "
        f"batch {args.batch_size}, learning rate {args.critic_lr:g}"
    )
    if args.encoder_type == "pixel":
        print(f"frames of {args.pre_transform_image_size} pixels, seen at {args.image_size}")
    announce_senses(env)
    if uses_mujoco(args.env_id) and (args.encoder_type == "pixel" or args.capture_video):
        print(f"renderer: {choose_renderer(required=False)}")
    return agent


def make_learner(args: Args, env: gym.Env, device: torch.device) -> Learner:
    agent, episode = make_agent(args, env, device), Episode(env, args.frame_stack, (args.seed, TRAIN_STREAM, 0))
    frame = episode.frames[0]
    options: dict[str, Any] = dict(stack=args.frame_stack, n_step=args.n_step, gamma=args.gamma, device=device)
    options["replay_device"] = args.replay_device
    try:
        replay = Replay(args.buffer_size, frame.shape, frame.dtype, agent.action_dim, **options)
    except ValueError as error:
        raise UserError(f"{error}. Change --buffer-size.") from error
    replay.start_episode(frame)
    print(f"replay: {args.buffer_size:,} observations, {replay.nbytes / 1e9:.2f} GB when full")
    if args.init_from and not has_checkpoint(args.run_dir):
        state, path = load_saved(Path(args.init_from))
        adopt_weights(agent, state["agent"], path)
    return Learner(args, agent, replay, episode)


def evaluate_saved(args: Args) -> dict[str, float]:
    device, run_dir = set_up_torch(args), Path(args.run_dir or "")
    check_settings(args, free={"seed", "num_eval_episodes", "env_id", "env_kwargs", "max_episode_steps"})
    note_changed_script(run_dir)
    with make_env(args) as env:
        spaces_of(env, run_dir)
        agent, (state, path) = make_agent(args, env, device), load_saved(run_dir, args.snapshot)
        load_every_weight(agent, state["agent"])
        score = evaluate(agent, env, run_dir / "videos" / f"eval-{state['step']}.mp4")
    append_evaluation(args, path, state["step"], score)
    print(f"{describe(state['step'], score)}, from {path}")
    return score


def load_policy(source: str | Path) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/your-environment.md shows its use."""
    run_dir, args, weights = trained_run(source)
    env: Any = trained_env(run_dir, args)
    with own_random_numbers(args):
        agent = Agent(env.observation_space.shape, env.action_space.shape[0], args, torch.device("cpu"))
    load_every_weight(agent, weights)
    return Policy(agent, env, args, args.frame_stack)


def upgraded(state: dict[str, Any], learner: Learner) -> dict[str, Any]:
    """A checkpoint of format 1, with its entries under today's paths."""
    if "<parts>" in state:
        return state
    state = state | {"episode.actions": state["actions"], "replay files": state["replay"]}
    for name, optimizer in learner.agent.optimizers.items():
        groups = [state["optimizers"][name], *([state["optimizers"]["alpha"]] if name == "actor" else [])]
        entries = [entry for saved in groups for entry in upgraded_adam(saved, optimizer)["state"].values()]
        state[f"agent.optimizers.{name}"] = optimizer.state_dict() | dict(state=dict(enumerate(entries)))
    return state


def has_images(env: gym.Env) -> bool:
    return any(is_image(space) for _, space in parts_of(env.observation_space).values())


class Pixels(Senses):
    """For programs that use this name: the observation if it is an RGB image, and else the rendering."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env, OLD_KEYS, size)


class DmControlPixels(Pixels):
    def __init__(self, env: gym.Env, size: int, camera_id: int, cheap: bool) -> None:
        super().__init__(SmallCamera(env, size, camera_id, cheap), size)


def main(argv: list[str] | None = None) -> None:
    with short_errors():
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        (evaluate_saved if args.eval_only else train)(args)


if __name__ == "__main__":
    main()
