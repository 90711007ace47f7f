"""GenRL: a behaviour from a text or video prompt, with no reward (Mazzaglia et al., 2024, https://arxiv.org/abs/2406.18043).

    python genrl.py --prompt "a red triangle"

Top to bottom:
- Settings: `Args`, the presets and the tasks' prompts. A new field is a new flag.
- Networks: the world model, the connector, the aligner, the actor and the critic. Then rewards and returns.
- Agent: `pretraining_loss` and `behaviour_loss`. A network, optimiser or counter that is an attribute of it is saved.
- Training: `stages` (data, embed, pretrain, behaviour), their loops, and `evaluate`.
- Data and embeddings: the batches, and the encoders of frames and prompts, whose default needs the `genrl` extra.
- Environment: the wrappers and `make_env`. The built-in task is in solorl_tasks/shapes.py.
- Below the ruled line, the command line, the run directory, the reading of files, and `load_policy`.

docs/genrl.md has the scores, and where the presets depart from the paper.
"""

import copy
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache, partial, reduce
from itertools import islice, pairwise
from operator import getitem
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor, nn

from common.episodes import Dataset, EpisodeFile, Rows, write_episode
from common.replay import HOST_HINT, SequenceReplay, free_bytes
from common.video import choose_renderer, write_picture, write_video
from solorl_tasks.shapes import COLOURS, MORPH_GOALS, SHAPES, Morph  # noqa: F401 (programs import them from here)

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]


@dataclass
class Args:
    """GenRL: collect, embed, pretrain, then learn from a prompt. No stage that learns acts, so a step is an update."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Count = 1  # the seed of the whole run; -1 draws one
    device: str = "auto"  # auto (CUDA if present), cpu, cuda:N or mps
    replay_device: Literal["same", "cpu"] = "same"  # cpu keeps the data out of a GPU's memory, and sends it batches
    threads: Annotated[int, "[0, 32767]"] = 1  # torch's CPU threads; 0 leaves the choice to torch
    compile: bool = False  # compile the losses, with CUDA graphs on a GPU
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "solorl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    capture_video: bool = False  # save each evaluation's first episode as an mp4 file
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # updates between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints

    # Task
    env_id: str = "morph/red-triangle-v0"
    """morph/{red,green,blue}-{circle,triangle}-v0, or any Gymnasium environment that draws; 'none' evaluates nothing"""
    env_kwargs: str = "{}"  # its constructor's arguments, as JSON. For dm_control, the task's and "camera_id"
    max_episode_steps: Count = 0  # the time limit; 0 takes the environment's own, or else 1,000
    obs_keys: str = field(default="", metadata=dict(before="rgb-or-render"))
    """the images to observe, joined by commas: keys of a Dict (a.b if nested), and `render` for the rendered frame.
    The default is all of the observation, or the rendering if the observation has no image"""
    action_repeat: Size = 1  # environment steps per agent step; the default depends on the task
    image_size: Annotated[int, "[1, 4096]"] = 32  # the side of the frames that the agent sees
    render_size: Annotated[int, "[1, 16384]"] = 64  # the side at which dm_control draws them
    cheap_render: bool = True  # render dm_control with coarse shapes and no shadows, reflections or sky
    random_return: float | None = None  # the return whose normalised score is 0; the default is the task's, if known
    expert_return: float | None = None  # the return whose normalised score is 1

    # Prompt
    prompt: str | None = None  # the behaviour, in words. Give this or one of the next two, or the task's own is used
    prompt_file: str | None = None  # a video, an image, a run's prompt.json, or a .npy vector that matches clip_video
    task_reward: bool = False  # follow the rewards stored in the data, as the world model predicts them
    aligner: bool = True  # pass embeddings through the aligner before the connector turns them into states
    score: Literal["max_cosine", "cosine", "neg_mse", "exp_neg_mse", "neg_kl", "max_like", "combo"] = "max_cosine"
    """how an imagined state is compared with its target"""
    alignment: Literal["sequence", "initial", "none"] = "sequence"
    """the targets start where a rollout best matches their first 8 states, or their first one, or at once"""

    # Data and embeddings
    data_dir: str | None = None  # learn from every .npz episode below this folder, instead of collecting
    data_limit: Count = 0  # read only the last files, with at most this many rows in all; 0 reads everything
    collect_episodes: Size = 128  # episodes of random actions to collect, without --data-dir
    collect_length: Size = 23  # agent steps after which each is cut off
    encoder: str = "google/siglip-base-patch16-224"
    """a Hugging Face model's name or folder; or stored (the data's clip_video), thumbnail (4 x 4 pixels) or none"""
    encoder_size: Annotated[int, "[1, 4096]"] = 112  # the side at which that model sees frames
    embed_every: Annotated[int, "[1, 8]"] = 4  # embed one frame in this many
    cache_dir: str | None = None  # where embeddings are kept; the default is `embeddings` in the data's folder

    # Starting from another run
    init_from: str | None = None  # start with the weights and the data of another run: its directory, or a .pt in it
    reset: str = ""  # parts that start afresh, joined by commas: world_model, connector, aligner, actor, critic
    freeze: str = ""  # parts that do not learn, named in the same way

    # Schedule
    total_timesteps: Size = 1700  # updates in all, pretraining included. The default moves with --pretrain-updates
    pretrain_updates: Count = 1500
    """of the world model, connector and aligner; with --init-from the default is 0, unless one of them is reset"""
    eval_every: Size = 50  # updates between evaluations, after pretraining; the last step always has one
    log_every: Size = 100  # updates between logs of the losses
    num_eval_episodes: Size = 10  # episodes per evaluation

    # Networks
    deter_dim: Annotated[int, "[1, 1e6]"] = 128  # the size of the recurrent states
    hidden_dim: Annotated[int, "[4, 1e6]"] = 128  # the width of the MLPs and the RSSMs' layers; the aligner has half
    mlp_layers: Annotated[int, "[1, 1e4]"] = 2  # hidden layers of the actor, the critic and the reward head
    latents: Annotated[int, "[1, 1e6]"] = 16  # categorical variables in the latent state
    classes: Annotated[int, "[2, 1e6]"] = 8  # the values that each takes
    conv_depth: Annotated[int, "[0, 1e4]"] = 0
    """the channels of the first convolution, for 64 px frames; 0 uses MLPs on the difference from the mean frame"""
    bins: Annotated[int, "[3, 255]"] = 127  # an odd number of two-hot bins: 255 reach 4.9e8, and 127 reach 20,000

    # Pretraining
    batch_size: Annotated[int, "[1, 1e7]"] = 16  # sequences per update
    batch_length: Size = 16  # agent steps per sequence, a multiple of 8
    learning_rate: Positive = 2e-3  # of the world model, the connector and the aligner
    reconstruction_weight: Positive = 1.0  # the weight of the decoder's loss
    free_nats: Weight = 1.0  # the KL divergence that costs the world model nothing
    aligner_noise: Share = 0.7  # the share of a random direction in the embeddings that the aligner learns to restore

    # Behaviour
    starts: Literal["data", "uniform", "connector", "mix"] = "data"
    """where imagination starts. All but the first are data-free: uniform latents, the connector's, or half of each"""
    num_starts: Annotated[int, "[1, 1e7]"] = 64  # rollouts per update
    warmup_steps: Annotated[int, "[0, 1e6]"] = 5  # steps that data-free starts first take in the world model
    warmup_random_share: Share = 0.5  # the share of them that take those with random actions, instead of the policy's
    imagination_horizon: Annotated[int, "[2, 1e5]"] = 16  # agent steps per rollout
    detach_actor_input: bool = True
    """leave out of the actor's gradient how later actions respond to earlier ones; an unstable task needs that in"""
    behaviour_learning_rate: Positive = 1e-3  # of the actor and the critic
    behaviour_grad_clip: Positive = 100.0  # the largest gradient norm of each; unstable dynamics give spikes
    gamma: Annotated[float, "(0, 1]"] = 0.9  # the discount per agent step
    return_lambda: Share = 0.95  # how far returns look ahead before they trust the critic
    slow_critic_every: Size = 10  # updates between copies of the critic to the one that returns bootstrap from


class Task(NamedTuple):
    prompt: str = ""
    random_return: float | None = None
    expert_return: float | None = None


CHUNK = 8  # the frames that one embedding describes
NO_ENV = NO_ENCODER = "none"
STORED, STORED_KEY, THUMBNAIL = "stored", "clip_video", "thumbnail"

# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        threads=0, checkpoint_seconds=600.0, image_size=64, cheap_render=False, collect_episodes=5000,
        collect_length=500, encoder_size=224, embed_every=1, total_timesteps=550_000, pretrain_updates=500_000,
        eval_every=5000, log_every=1000, deter_dim=1024, hidden_dim=1024, mlp_layers=4, latents=32, classes=32,
        conv_depth=48, bins=255, batch_size=48, batch_length=48, learning_rate=1e-4, num_starts=1024,
        behaviour_learning_rate=3e-5, gamma=0.99, slow_critic_every=100, aligner_noise=0.5,
    ),
    "debug": dict(
        image_size=16, collect_episodes=4, encoder=THUMBNAIL, total_timesteps=30, pretrain_updates=10, eval_every=15,
        log_every=2, num_eval_episodes=1, deter_dim=16, hidden_dim=16, mlp_layers=1, latents=4, classes=4, batch_size=2,
        batch_length=8, num_starts=4, imagination_horizon=10,
    ),
}
DM_CONTROL_DEFAULTS: dict[str, dict[str, Any]] = dict(
    fast=dict(
        action_repeat=8, total_timesteps=3800, pretrain_updates=3000, eval_every=100, latents=32,
        reconstruction_weight=300.0, detach_actor_input=False, behaviour_learning_rate=5e-4, behaviour_grad_clip=1.0,
        gamma=0.95, aligner_noise=0.5,
    ),
    paper=dict(action_repeat=2),
    debug=dict(action_repeat=8),
)
# The tests measure the returns of morph and cartpole. The other rows are those of GenRL's repository.
TASKS = {env_id: Task(f"a {colour} {shape}", 3.8, 47.8) for env_id, (colour, shape) in MORPH_GOALS.items()} | {
    "dm_control/cartpole-balance_sparse-v0": Task("", 30, 1000),
    "dm_control/cheetah-run-v0": Task("running like a quadruped", 9, 890),
    "dm_control/quadruped-run-v0": Task("spider running fast", 10, 930),
    "dm_control/quadruped-walk-v0": Task("spider walking fast", 10, 960),
    "dm_control/walker-run-v0": Task("run fast clean", 30, 770),
    "dm_control/walker-stand-v0": Task("standing up straight", 150, 970),
    "dm_control/walker-walk-v0": Task("walk fast clean", 45, 960),
}
# fmt: on


# ---- Networks ----
# T is time, B the batch and E an embedding's width. A state is [h, z], the recurrent part and the one-hot latents.
# Their distributions are probabilities, [..., classes, latents]: a CPU is slow when a short axis is last.

UNIFORM_MIX = 0.01


class Actions(NamedTuple):
    size: int
    discrete: bool

    @classmethod
    def of(cls, env: gym.Env) -> "Actions":
        assert env.action_space.shape
        return cls(env.action_space.shape[0], isinstance(env.action_space, gym.spaces.MultiBinary))

    def random(self, count: int, device: torch.device | None = None) -> Tensor:
        """Uniform, [count, A]."""
        draws = torch.rand(count, self.size, device=device)
        return one_hot_argmax(draws, -1) if self.discrete else 2 * draws - 1


class Space(NamedTuple):
    """Where embeddings live. Those of two spaces cannot be compared, even if they have the same width."""

    encoder_id: int
    width: int


class Batch(NamedTuple):
    frames: Tensor  # [T, B, 3, H, W]
    actions: Tensor  # [T, B, A], those that led to the frames
    rewards: Tensor  # [T, B]
    embeddings: Tensor  # [T / CHUNK, B, E]: unit vectors, or zero where there is none


def mlp(inputs: int, width: int, layers: int = 1, outputs: int = 0) -> nn.Sequential:
    modules = nn.Sequential()
    for size in [inputs] + [width] * (layers - 1):
        modules.extend([nn.Linear(size, width, bias=False), nn.LayerNorm(width), nn.SiLU()])
    return modules.append(nn.Linear(width, outputs)) if outputs else modules


def starting_at_zero(net: nn.Sequential) -> nn.Sequential:
    for weight in net[-1].parameters():
        nn.init.zeros_(weight)
    return net


def one_hot_argmax(scores: Tensor, dim: int) -> Tensor:
    return torch.zeros_like(scores).scatter(dim, scores.argmax(dim, keepdim=True), 1.0)


def sample(probs: Tensor, noise: Tensor | None = None) -> Tensor:
    """One-hot and flat, with the gradient of the probabilities. The noise is uniform, [..., 1, latents]."""
    fixed = probs.detach()
    noise = torch.rand_like(fixed[..., :1, :]) if noise is None else noise
    chosen = (fixed[..., :-1, :].cumsum(-2) < noise).sum(-2, keepdim=True)
    return (torch.zeros_like(fixed).scatter(-2, chosen, 1.0) + (probs - fixed)).flatten(-2)


def mode(probs: Tensor) -> Tensor:
    return one_hot_argmax(probs, -2).flatten(-2)


def kl(p: Tensor, q: Tensor) -> Tensor:
    return (p * (p / q).log()).sum((-2, -1))


class LatentHead(nn.Module):
    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.classes, self.net = args.classes, mlp(inputs, args.hidden_dim, 1, args.classes * args.latents)

    def forward(self, x: Tensor) -> Tensor:
        probs = self.net(x).unflatten(-1, (self.classes, -1)).softmax(-2)
        return (1 - UNIFORM_MIX) * probs + UNIFORM_MIX / self.classes


class RSSM(nn.Module):
    """A dense GRU with a prior. The world model's is driven by actions, and the connector's by embeddings."""

    def __init__(self, drive_dim: int, args: Args) -> None:
        super().__init__()
        deter, width = args.deter_dim, args.hidden_dim
        # Both layers are split by their inputs, so that all but h's share can run outside a time loop.
        self.from_z = nn.Linear(args.classes * args.latents, width, bias=False)
        self.from_drive = nn.Linear(drive_dim, width, bias=False)
        self.from_inputs = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, 3 * deter, bias=False))
        self.from_h = nn.Linear(deter, 3 * deter, bias=False)
        self.norm, self.prior = nn.LayerNorm(3 * deter), LatentHead(deter, args)

    def gate_inputs(self, z: Tensor, drive: Tensor) -> Tensor:
        return self.from_inputs(self.from_z(z) + self.from_drive(drive))

    def advance(self, h: Tensor, gate_inputs: Tensor) -> Tensor:
        reset, candidate, update = self.norm(gate_inputs.addmm(h, self.from_h.weight.T)).chunk(3, -1)
        return h.lerp((reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())

    def step(self, h: Tensor, z: Tensor, drive: Tensor) -> Tensor:
        """The next h, [B, D]."""
        return self.advance(h, self.gate_inputs(z, drive))

    def follow(self, h: Tensor, previous_zs: Tensor, drives: Tensor) -> Tensor:
        """Each next h, [T, B, D], along latents that are known."""
        steps = []
        for inputs in self.gate_inputs(previous_zs, drives):
            steps.append(h := self.advance(h, inputs))
        return torch.stack(steps)


class ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def conv_stack(kind: Callable[..., nn.Module], channels: list[int], kernels: list[int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for (inputs, outputs), kernel in zip(pairwise(channels), kernels, strict=True):
        layers += [kind(inputs, outputs, kernel, stride=2), ChannelNorm(outputs, eps=1e-3), nn.SiLU()]
    return layers


class FromVector(nn.ConvTranspose2d):
    """A transposed convolution of one cell, [N, C], as the matrix product that it is, which is several times faster."""

    def forward(self, input: Tensor, output_size: Any = None) -> Tensor:
        assert self.bias is not None
        return (input @ self.weight.flatten(1)).unflatten(1, self.weight.shape[1:]) + self.bias[:, None, None]


class TwoHot(nn.Module):
    """Predicts a number of any scale, as a distribution over bins that are evenly spaced in symlog space."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.net = starting_at_zero(mlp(inputs, args.hidden_dim, args.mlp_layers, args.bins))
        self.spacing = 20 / 127
        self.bins = nn.Buffer(self.spacing * (torch.arange(args.bins) - args.bins // 2), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        """The prediction, with a gradient for the states."""
        return symexp(self.net(states).softmax(-1) @ self.bins)

    def loss(self, states: Tensor, target: Tensor) -> Tensor:
        """The mean cross-entropy to the target's two nearest bins."""
        place = symlog(target).clamp(self.bins[0], self.bins[-1])[..., None]
        weights = (1 - (place - self.bins).abs() / self.spacing).clamp(min=0)
        return -(weights * self.net(states).log_softmax(-1)).sum(-1).mean()


class WorldModel(nn.Module):
    """The posterior sees one frame and the decoder sees z alone, so z is the code of a picture, and can be compared."""

    def __init__(self, action_dim: int, args: Args) -> None:
        super().__init__()
        width, depth, shape = args.hidden_dim, args.conv_depth, (3, args.image_size, args.image_size)
        self.sizes = [args.deter_dim, args.classes * args.latents]
        features = 32 * depth or width
        if depth:
            channels = [3, depth, 2 * depth, 4 * depth, 8 * depth]
            self.encoder = nn.Sequential(*conv_stack(nn.Conv2d, channels, [4, 4, 4, 4]), nn.Flatten())
            self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            first = conv_stack(FromVector, [features, channels[3]], [5])
            self.decoder = nn.Sequential(*first, *conv_stack(nn.ConvTranspose2d, channels[3::-1], [5, 6, 6])[:-2])
        else:
            self.encoder = nn.Sequential(nn.Flatten(), *mlp(math.prod(shape), width))
            self.decoder = starting_at_zero(mlp(features, width, 1, math.prod(shape))).append(nn.Unflatten(1, shape))
        self.centre = nn.Buffer(torch.full(shape, 0.5 if depth else 0.0))  # zero until it is set to the mean frame
        self.posterior, self.rssm = LatentHead(features, args), RSSM(action_dim, args)
        self.project = nn.Linear(self.sizes[1], features)  # the decoder's first map, in which states are compared
        self.reward_head = TwoHot(sum(self.sizes), args)

    def encode(self, frames: Tensor) -> Tensor:
        """From [T, B, 3, H, W] to the posteriors."""
        return self.posterior(self.encoder(frames.flatten(0, 1) / 255 - self.centre)).unflatten(0, frames.shape[:2])

    def decode(self, z: Tensor) -> Tensor:
        """From [N, Z] to frames between 0 and 1, [N, 3, H, W]."""
        return self.decoder(self.project(z)) + self.centre

    def observe(self, zs: Tensor, actions: Tensor) -> Tensor:
        """The states, [T, B, S], of a window that starts from nothing."""
        previous = [torch.cat([torch.zeros_like(zs[:1]), zs[:-1]]), torch.cat([0 * actions[:1], actions[1:]])]
        return torch.cat([self.rssm.follow(zs.new_zeros(zs.shape[1], self.sizes[0]), *previous), zs], -1)

    def perceive(self, state: Tensor, action: Tensor, frames: Tensor, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """One step, [B, S], that ends in these frames, [1, B, 3, H, W]."""
        h, z = state.split(self.sizes, -1)
        return torch.cat([self.rssm.step(h, z, action), choose(self.encode(frames)[0])], -1)

    def imagine(self, state: Tensor, action: Tensor) -> Tensor:
        """One step with no observation, [B, S]."""
        h, z = state.split(self.sizes, -1)
        h = self.rssm.step(h, z, action)
        return torch.cat([h, sample(self.rssm.prior(h))], -1)


class Connector(nn.Module):
    """Predicts the world model's latents from embeddings, [T, B, E]."""

    def __init__(self, space: Space, args: Args) -> None:
        super().__init__()
        self.scale, self.space = math.sqrt(space.width), nn.Buffer(torch.tensor(space))
        self.initial, self.rssm = mlp(space.width, args.hidden_dim, 2, args.deter_dim), RSSM(space.width, args)

    def start(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        h = self.initial(self.scale * embedding)
        return h, sample(self.rssm.prior(h))

    def forward(self, embeddings: Tensor, zs: Tensor) -> Tensor:
        """The distribution of each z, given the true ones before it."""
        h, z = self.start(embeddings[0])
        return self.rssm.prior(self.rssm.follow(h, torch.cat([z[None], zs[:-1]]), self.scale * embeddings))

    def generate(self, embeddings: Tensor, choose: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Each z and its distribution, given its own choices before it."""
        (h, z), zs, priors = self.start(embeddings[0]), [], []
        for embedding in embeddings:
            h = self.rssm.step(h, z, self.scale * embedding)
            priors.append(self.rssm.prior(h))
            zs.append(z := choose(priors[-1]))
        return torch.stack(zs), torch.stack(priors)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, plain: bool = False) -> None:
        super().__init__()
        self.net = nn.Linear(inputs, outputs) if plain else mlp(inputs, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x) + self.skip(x)


class Aligner(nn.Module):
    """A U-Net that moves any unit vector to the nearby embeddings of the data's frames. It never trains on text."""

    def __init__(self, embed_dim: int, args: Args) -> None:
        super().__init__()
        narrow = args.hidden_dim // 4
        wide = 2 * narrow
        self.down = nn.ModuleList([Residual(embed_dim, wide), Residual(wide, narrow)])
        self.middle = nn.Sequential(Residual(narrow, narrow), Residual(narrow, narrow))
        self.up = nn.ModuleList([Residual(wide, wide, plain=True), Residual(2 * wide, embed_dim)])

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(x))
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([x, skips.pop()], -1))
        return F.normalize(x, dim=-1)


class Actor(nn.Module):
    def __init__(self, inputs: int, actions: Actions, args: Args) -> None:
        super().__init__()
        self.discrete, outputs = actions.discrete, actions.size * (1 if actions.discrete else 2)
        self.net = starting_at_zero(mlp(inputs, args.hidden_dim, args.mlp_layers, outputs))
        self.detach_input = args.detach_actor_input
        self.return_range = ReturnRange(rate=0.0 if "actor" in parts(args.freeze) else 0.01)

    def forward(self, states: Tensor, explore: bool = True, noise: Tensor | None = None) -> Tensor:
        """An action that gradients pass through, [N, A]."""
        outputs = self.net(states.detach() if self.detach_input else states)
        if self.discrete:
            return (sample if explore else mode)(outputs.softmax(-1)[..., None])
        mean, raw = outputs.chunk(2, -1)
        noise = torch.randn_like(mean) if noise is None else noise
        action = mean.tanh() + explore * (0.1 + 0.9 * (raw + 2).sigmoid()) * noise
        return action / action.detach().abs().clamp(min=1)  # clipped, as in the data, but still with a gradient


class Critic(nn.Module):
    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.live = TwoHot(inputs, args)
        self.slow = copy.deepcopy(self.live).requires_grad_(False)


# ---- Rewards and returns ----

DYNAMICS_WEIGHT, REPRESENTATION_WEIGHT, CONNECTOR_WEIGHT = 0.51, 0.09, 0.8


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return torch.where(x < 0, -(-x).expm1(), x.expm1())  # unlike a product with the sign, this has a gradient at 0


def random_directions(like: Tensor) -> Tensor:
    return F.normalize(torch.randn_like(like), dim=-1)


class Latents(NamedTuple):
    """What scores compare, each [T, B, ...]."""

    z: Tensor
    probs: Tensor
    features: Tensor  # the decoder's first map of z

    def during(self, start: int, stop: int) -> "Latents":
        return Latents(*(column[start:stop] for column in self))


def similarity(score: str, agent: Latents, target: Latents) -> Tensor:
    """[T, B]"""
    p, q = agent.features, target.features
    match score:
        case "max_cosine":
            return (p * q).sum(-1) / torch.maximum(p.square().sum(-1), q.square().sum(-1))
        case "cosine":
            return F.cosine_similarity(p, q, dim=-1)
        case "neg_mse":  # the original's name, though it does not square
            return -(p - q).norm(dim=-1) / math.sqrt(p.shape[-1])
        case "exp_neg_mse":
            return similarity("neg_mse", agent, target).exp()
        case "neg_kl":
            classes, latents = agent.probs.shape[-2:]
            return -kl(agent.probs, target.probs) / (latents * math.log(classes))
        case "max_like":
            return (target.z * agent.probs.flatten(-2).log()).sum(-1)
    return similarity("cosine", agent, target) + similarity("neg_kl", agent, target)


def prompt_rewards(score: str, alignment: str, agent: Latents, target: Latents) -> Tensor:
    """[T, B]. Until the step where a rollout best matches the targets' beginning, it is held to their first state."""
    steps, window = len(agent.z), CHUNK if alignment == "sequence" else 1
    # The original leaves out the last offset at which a sequence would fit.
    offsets = range(dict(sequence=steps - CHUNK, initial=steps, none=1)[alignment])
    with torch.no_grad():
        fits = [similarity(score, agent.during(k, k + window), target.during(0, window)).mean(0) for k in offsets]
        time_steps, rollouts = (torch.arange(size, device=agent.z.device) for size in agent.z.shape[:2])
        index = (time_steps[:, None] - torch.stack(fits).argmax(0)).clamp(min=0)  # [T, B]
    return similarity(score, agent, Latents(*(column[index, rollouts] for column in target)))


def lambda_returns(reward: Tensor, value: Tensor, gamma: float, trace: float) -> Tensor:
    """From [T, B] to the return of each state but the last, [T - 1, B], which starts with that state's own reward."""
    immediate, returns = reward[:-1] + gamma * (1 - trace) * value[1:], [value[-1]]
    for step in reversed(immediate.unbind()):
        returns.append(step + gamma * trace * returns[-1])
    return torch.stack(returns[:0:-1])


class ReturnRange(nn.Module):
    """Tracks the 5th and 95th percentiles of the returns, and gives their distance, but at least 1."""

    def __init__(self, rate: float = 0.01) -> None:
        super().__init__()
        self.rate, self.percentiles = rate, nn.Buffer(torch.zeros(2))

    def forward(self, returns: Tensor) -> Tensor:
        ordered, last = returns.flatten().sort().values, returns.numel() - 1
        places = [divmod(percent * last, 100) for percent in (5, 95)]
        found = [ordered[index].lerp(ordered[min(index + 1, last)], rest / 100) for index, rest in places]
        low, high = self.percentiles.lerp_(torch.stack(found), self.rate)
        return (high - low).clamp(min=1)


# ---- Agent ----

# Each part is an attribute of the agent. It gets an optimiser for its stage, and --reset and --freeze know its name.
MODEL_PARTS, BEHAVIOUR_PARTS = ("world_model", "connector", "aligner"), ("actor", "critic")


class Agent(nn.Module):
    NOT_SAVED = ("targets",)  # large, and the frozen parts give the same ones again

    def __init__(self, actions: Actions, space: Space, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.actions, self.space = args, device, actions, space
        self.world_model = WorldModel(actions.size, args)
        self.connector, self.aligner = Connector(space, args), Aligner(space.width, args)
        state_dim = sum(self.world_model.sizes)
        self.actor, self.critic = Actor(state_dim, actions, args), Critic(state_dim, args)
        self.prompt, self.action_space = nn.Buffer(torch.zeros(space.width)), nn.Buffer(torch.tensor(actions))
        self.pretrained_parts, self.behaviour_parts = (learning_parts(args, s) for s in (MODEL_PARTS, BEHAVIOUR_PARTS))
        for part in parts(args.freeze):
            getattr(self, part).requires_grad_(False)
        self.to(device)  # networks go above this line, and optimisers of their own below
        self.targets: Latents | None = None
        compiled = partial(torch.compile, mode="reduce-overhead", fullgraph=True, disable=not args.compile)
        self.compiled_pretraining, self.compiled_behaviour = map(compiled, (self.pretraining_loss, self.behaviour_loss))

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        args, adam = self.args, partial(torch.optim.AdamW, fused=True)
        for_model = partial(adam, lr=args.learning_rate, weight_decay=1e-6 / args.learning_rate)  # 1e-6 an update
        for_behaviour = partial(adam, lr=args.behaviour_learning_rate, eps=1e-5, weight_decay=0.0)
        makers = dict.fromkeys(self.pretrained_parts, for_model) | dict.fromkeys(self.behaviour_parts, for_behaviour)
        return {part: make(self.parameter_groups(part)) for part, make in makers.items()}

    def parameter_groups(self, part: str) -> list[dict[str, list[nn.Parameter]]]:
        """Each is clipped alone. In one norm with the world model's, the reward head's gradient would rescale it."""
        groups: dict[bool, list[nn.Parameter]] = {}
        for name, weight in getattr(self, part).named_parameters():
            groups.setdefault(name.startswith("reward_head"), []).append(weight)
        return [dict(params=weights) for weights in groups.values()]

    @torch.no_grad()
    def act(self, episode: "Episode") -> Tensor:
        """Add the newest frame's state to the episode, and give the likeliest action, [A]."""
        model, action = self.world_model, episode.actions[-1][None].to(self.device)
        state = episode.states[-1] if episode.states else action.new_zeros(1, sum(model.sizes))
        episode.states.append(model.perceive(state, action, episode.frames[-1][None, None].to(self.device), sample))
        action = self.actor(episode.states[-1], explore=False)[0].cpu()
        require_finite(action=action)
        return action

    def forward(self, frame: Tensor, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """`act` for a trained policy, which brings its own memory and noise. Gives the next action and state."""
        state = self.world_model.perceive(state, action, frame, partial(sample, noise=noise))
        return self.actor(state, explore=False, noise=torch.zeros_like(action)), state

    # Pretraining

    def world_model_losses(self, batch: Batch, posterior: Tensor, zs: Tensor) -> dict[str, Tensor]:
        model, free_nats = self.world_model, self.args.free_nats
        states, frames = model.observe(zs, batch.actions), batch.frames.flatten(0, 1) / 255
        prior = model.rssm.prior(states[..., : self.args.deter_dim])
        return dict(
            reconstruction=F.mse_loss(model.decode(zs.flatten(0, 1)), frames, reduction="sum") / len(frames),
            dynamics=kl(posterior.detach(), prior).clamp(min=free_nats).mean(),
            representation=kl(posterior, prior.detach()).clamp(min=free_nats).mean(),
            reward=model.reward_head.loss(states.detach(), batch.rewards),  # detached: rewards shape nothing else
        )

    def pretraining_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The sum to descend, and its terms. No term has a gradient for another part than its own."""
        args, clean, posterior = self.args, batch.embeddings, self.world_model.encode(batch.frames)
        zs, has_embedding = sample(posterior), clean.any(-1)  # [T / CHUNK, B]

        def mean_where_embedded(losses: Tensor) -> Tensor:
            return (losses * has_embedding).sum() / has_embedding.sum().clamp(min=1)

        terms = self.world_model_losses(batch, posterior, zs) if "world_model" in self.pretrained_parts else {}
        if "connector" in self.pretrained_parts:
            divergence = kl(self.connector(clean.repeat_interleave(CHUNK, 0), zs.detach()), posterior.detach())
            terms["connector"] = mean_where_embedded(divergence.unflatten(0, (-1, CHUNK)).mean(1))
        if "aligner" in self.pretrained_parts:
            noisy = F.normalize(clean.lerp(random_directions(clean), args.aligner_noise), dim=-1)
            terms["aligner"] = mean_where_embedded(1 - (self.aligner(noisy) * clean).sum(-1))
        kl_weights = dict(dynamics=DYNAMICS_WEIGHT, representation=REPRESENTATION_WEIGHT)
        weights = dict(reconstruction=args.reconstruction_weight, connector=CONNECTOR_WEIGHT, **kl_weights)
        total = torch.stack([weights.get(name, 1.0) * term for name, term in terms.items()]).sum()
        return total, {name: term.detach() for name, term in terms.items()}

    def pretrain(self, data: "Data", optimizers: dict[str, torch.optim.Optimizer]) -> dict[str, Tensor]:
        chosen = [optimizers[part] for part in self.pretrained_parts]
        return self.descend(self.compiled_pretraining, data.sample(self.args.batch_size), chosen, max_norm=1000)

    # Behaviour

    def aligned(self, embeddings: Tensor) -> Tensor:
        return self.aligner(embeddings) if self.args.aligner else embeddings

    @torch.no_grad()
    def make_targets(self, count: int) -> Latents:
        """The connector's likeliest states for the prompt, [H + 1, count, ...], from a drawn first state each."""
        prompts = self.aligned(self.prompt).expand(self.args.imagination_horizon + 2, count, -1)
        zs, probs = self.connector.generate(prompts, mode)
        return Latents(zs[1:], probs[1:], self.world_model.project(zs[1:]))

    def begin_behaviour(self) -> None:
        """Freeze the world model and draw the targets. A run that resumes does so again."""
        self.world_model.requires_grad_(False)
        self.targets = self.make_targets(self.args.num_starts)

    @torch.no_grad()
    def starts_from_data(self, data: "Data") -> Tensor:
        """[N, S]"""
        count, model = self.args.num_starts, self.world_model
        batch = data.sample(math.ceil(count / self.args.batch_length))
        return model.observe(sample(model.encode(batch.frames)), batch.actions).transpose(0, 1).flatten(0, 1)[:count]

    @torch.no_grad()
    def data_free_starts(self) -> Tensor:
        """[N, S]: made-up latents, which a few steps of the world model turn into states that it knows."""
        args, count, device = self.args, self.args.num_starts, self.device
        z = sample(torch.full((count, args.classes, args.latents), 1 / args.classes, device=device))
        if args.starts != "uniform":
            noise = random_directions(self.prompt.expand(2 * CHUNK, math.ceil(count / (2 * CHUNK)), -1))
            generated = self.connector.generate(self.aligned(noise), sample)[0].flatten(0, 1)[:count]
            z = generated if args.starts == "connector" else generated.where(torch.rand_like(z[:, :1]) < 0.5, z)
        state = torch.cat([z.new_zeros(count, args.deter_dim), z], -1)
        acts_randomly = torch.rand_like(z[:, :1]) < args.warmup_random_share
        for _ in range(args.warmup_steps):
            action = self.actions.random(count, device).where(acts_randomly, self.actor(state))
            state = self.world_model.imagine(state, action)
        return state

    def imagine(self, start: Tensor, explore: bool = True) -> Tensor:
        """From [N, S] to the states, [H + 1, N, S], with gradients through the dynamics."""
        states = [start]
        for _ in range(self.args.imagination_horizon):
            states.append(self.world_model.imagine(states[-1], self.actor(states[-1], explore)))
        return torch.stack(states)

    def rewards(self, states: Tensor, targets: Latents) -> Tensor:
        args, model = self.args, self.world_model
        if args.task_reward:
            return model.reward_head(states)
        h, z = states.split(model.sizes, -1)
        return prompt_rewards(args.score, args.alignment, Latents(z, model.rssm.prior(h), model.project(z)), targets)

    def behaviour_loss(self, start: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        assert self.targets is not None
        args, states = self.args, self.imagine(start)
        reward, value = self.rewards(states, self.targets), self.critic.slow(states)  # [H + 1, N]
        returns = lambda_returns(reward, value, args.gamma, args.return_lambda)
        # The first return is left out, since its reward precedes any action.
        actor = -returns[1:].mean() / self.actor.return_range(returns.detach())
        critic = self.critic.live.loss(states[:-1].detach(), returns.detach())
        terms = dict(actor=actor, critic=critic, imagined_reward=reward.mean(), value=value.mean())
        return actor + critic, {name: term.detach() for name, term in terms.items()}

    def learn_behaviour(self, data: "Data | None", optimizers: dict[str, torch.optim.Optimizer]) -> dict[str, Tensor]:
        start = self.starts_from_data(data) if data and self.args.starts == "data" else self.data_free_starts()
        chosen = [optimizers[part] for part in self.behaviour_parts]
        return self.descend(self.compiled_behaviour, start, chosen, self.args.behaviour_grad_clip)

    def descend(
        self, loss: Callable[..., Any], inputs: Any, optimizers: list[torch.optim.Optimizer], max_norm: float
    ) -> dict[str, Tensor]:
        if self.args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        total, terms = loss(inputs)
        total.backward()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                nn.utils.clip_grad_norm_(group["params"], max_norm, foreach=total.is_cpu or None)
            optimizer.step()
            optimizer.zero_grad()
        # Cloned, because the next replay of a CUDA graph overwrites its outputs.
        return {f"losses/{name}": term.clone() for name, term in terms.items()}

    @torch.no_grad()
    def decode_prompt(self) -> list[np.ndarray]:
        """Four draws of the targets, side by side."""
        frames = torch.cat([self.world_model.decode(zs) for zs in self.make_targets(4).z.unbind(1)], -1)
        frames = F.interpolate((255 * frames).round().clamp(0, 255).byte().cpu(), (VIDEO_SIZE, 4 * VIDEO_SIZE))
        return list(frames.permute(0, 2, 3, 1).numpy())


# ---- Training ----

Stage = Literal["data", "embed", "pretrain"]
OWN_EPISODES = Path("episodes", "train")
COLLECT_STREAM, EVAL_STREAM, UPDATE_STREAM, SET_UP_STREAM = range(4)


def reseed(args: Args, stream: int, number: int = 0) -> int:
    """Each episode and update seeds torch, NumPy and Python anew, so work that is skipped or redone disturbs none."""
    seed = episode_seed(args.seed, stream, number)
    seed_generators(seed)
    return seed


@dataclass
class Learner:
    """All that changes during training. A checkpoint holds every attribute of it, and of what it holds."""

    args: Args
    agent: Agent
    optimizers: dict[str, torch.optim.Optimizer]
    data_checksum: int | None = None
    step: int = 0
    eval_due: bool = False
    best_return: float = -math.inf
    score: dict[str, float] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.step >= self.args.total_timesteps and not self.eval_due

    @property
    def pretraining(self) -> bool:
        return self.step < self.args.pretrain_updates

    def owes_updates(self, until: int) -> bool:
        return self.step < min(until, self.args.total_timesteps)

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        return State(self).save(run_dir)

    def prune(self, run_dir: Path) -> None:
        State(self).prune(run_dir)

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        given = self.data_checksum
        State(self).load(upgraded(state), run_dir)
        if not self.finished and given is not None and self.data_checksum not in (None, given):
            raise UserError(f"the episodes in {self.args.data_dir} have changed: restore them, or use --init-from")


def stages(
    learner: Learner, data: "Data | None", env: gym.Env | None, encoder: Callable[[], "Encoder"], run: "Run"
) -> Iterator[Stage]:
    """The whole algorithm. Each stage does what is still owed of it, and then yields its name for --stop-after."""
    args, agent = learner.args, learner.agent

    # 1. Data: episodes of random actions, unless --data-dir gave some.
    if env and not data and (learner.pretraining or args.starts == "data"):
        with run.timing("collect"):
            collect(env, args, run.dir / OWN_EPISODES, run.safe_point)
        data = load_data(run.dir / OWN_EPISODES, env, args, agent.device)
        if needs_embeddings(args):
            data.prepare_embeddings(agent.space)
    if data:
        adopt_data(learner, data)
    yield "data"

    # 2. Embed their frames with the frozen vision-language model.
    if data and learner.pretraining and needs_embeddings(args) and args.encoder != STORED:
        same_space({"this run's embeddings": agent.space, args.encoder: encoder().space})
        with run.timing("embed"), data_errors():
            data.embed(encoder(), run.safe_point)
    yield "embed"

    # 3. Pretrain the world model on the episodes, and the connector and the aligner on their embeddings.
    while learner.owes_updates(until=args.pretrain_updates):
        train_step(learner, data, run)
        if data and learner.pretraining and learner.step % args.log_every == 0:
            show_reconstructions(agent, data, run)
        run.safe_point()
    if data and learner.step <= args.pretrain_updates:
        show_reconstructions(agent, data, run)
    if learner.eval_due and learner.step <= args.pretrain_updates:  # the budget ended in this stage
        record_evaluation(learner, env, run)
        run.safe_point()
    if not learner.pretraining and has_prompt(args):
        show_prompt(agent, run)
    yield "pretrain"

    # 4. Behaviour: turn the prompt into target states, and learn to reach them in imagination.
    reseed(args, SET_UP_STREAM)
    agent.begin_behaviour()
    train_until(args.total_timesteps, learner, data, env, run)


def train_until(step: int, learner: Learner, data: "Data | None", env: gym.Env | None, run: "Run") -> None:
    """The behaviour's loop: rounds of updates, each followed by an evaluation."""
    while learner.owes_updates(until=step) or learner.eval_due:
        while learner.owes_updates(until=step) and not learner.eval_due:
            train_step(learner, data, run)
            run.safe_point()
        if learner.eval_due:
            record_evaluation(learner, env, run)
            run.safe_point()


def train_step(learner: Learner, data: "Data | None", run: "Run") -> None:
    """One update, of the model or of the behaviour. Whatever is among its `terms` is logged."""
    args, agent = learner.args, learner.agent
    reseed(args, UPDATE_STREAM, learner.step)
    with run.timing("update"):
        if data and learner.pretraining:
            terms = agent.pretrain(data, learner.optimizers)
        else:
            if (learner.step - args.pretrain_updates) % args.slow_critic_every == 0 and "critic" in learner.optimizers:
                agent.critic.slow.load_state_dict(agent.critic.live.state_dict())
            terms = agent.learn_behaviour(data, learner.optimizers)
        losses = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))  # read in one transfer
        require_finite(**losses)
    learner.step += 1
    if learner.step % args.log_every == 0:
        run.log(losses)
        if learner.step <= args.pretrain_updates and run.bar.disable:
            print(f"step {learner.step}: " + ", ".join(f"{tag} {loss:.3g}" for tag, loss in losses.items()), flush=True)
    if args.keep_every and learner.step % args.keep_every == 0:
        run.keep_weights(f"snapshots/{learner.step}.pt")
    is_due = learner.step > args.pretrain_updates and learner.step % args.eval_every == 0
    learner.eval_due = is_due or learner.step >= args.total_timesteps


def collect(env: gym.Env, args: Args, folder: Path, each_step: Callable[[], None]) -> None:
    """Save episodes of random actions, but for those that are there already.

    Each has a strength of its own. If no clip held still, the connector would turn every prompt into a random walk.
    """
    actions = Actions.of(env)
    for number in tqdm(range(args.collect_episodes), "collecting", leave=False, unit="episode", disable=None):
        if not (path := folder / f"{number:06d}.npz").exists():
            episode = Episode(env, reseed(args, COLLECT_STREAM, number))
            strength = 1 if actions.discrete else torch.rand(())
            while not episode.done and len(episode.frames) <= args.collect_length:
                episode.step(strength * actions.random(1)[0])
                each_step()
            episode.save(path, args)


def train(args: Args, stop_after: Stage | None = None) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    device = set_up_torch(args)
    encoder = cache(partial(load_encoder, args, device))  # slow to load, and not every run needs it
    with nullcontext() if args.env_id == NO_ENV else make_env(args) as env:
        learner, data = make_learner(args, env, encoder, device, stop_after)
        with Run(args, learner).open() as run:
            if env:
                with own_random_numbers(args):
                    record_environment(env, run, Episode(env, evaluation_seed(args, 0)).frames[0])
            for stage in () if learner.finished else stages(learner, data, env, encoder, run):
                if stage == stop_after:
                    pause(learner, stage, run)
                    return learner.score
    print(f"{describe(learner.step, learner.score)}, files in {run.dir}")
    return learner.score


def evaluate(
    agent: Agent, env: gym.Env, run_dir: Path, name: str, each_step: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Run the policy's likeliest action on fixed seeds, for real and, from the same first states, in imagination."""
    args, returns, successes, starts = agent.args, [], [], []
    video: list[Any] = []
    with own_random_numbers(args):
        for number in range(args.num_eval_episodes):
            episode = Episode(env, reseed(args, EVAL_STREAM, number))
            while not episode.done:
                episode.step(agent.act(episode))
                if args.capture_video and number == 0:
                    video.append(env.render())
                each_step()
            returns.append(sum(episode.rewards))
            successes.append(episode.succeeded)
            starts.append(episode.states[0])
        with torch.no_grad():
            imagined = agent.imagine(torch.cat(starts), explore=False)
            rewards = agent.rewards(imagined, agent.make_targets(len(starts)))
    if video:
        step_seconds = getattr(env.unwrapped, "dt", None) or 1 / env.metadata.get("render_fps", 30)
        save_video(run_dir / "videos" / f"{name}.mp4", video, 1 / (step_seconds * args.action_repeat), each_step)
    score = summarise(returns, successes)
    if ends := anchors(args):
        score["eval/normalized_return"] = (score["eval/episodic_return"] - ends[0]) / (ends[1] - ends[0])
    return score | {"eval/imagined_return": rewards[1:].sum(0).mean().item()}


def evaluation_seed(args: Args, number: int) -> int:
    return episode_seed(args.seed, EVAL_STREAM, number)


def record_evaluation(learner: Learner, env: gym.Env | None, run: "Run") -> None:
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"):
        if env:
            learner.score = evaluate(learner.agent, env, run.dir, str(learner.step), run.safe_point)
    learner.eval_due = False
    run.log(learner.score)
    tqdm.write(describe(learner.step, learner.score))
    if learner.score.get("eval/episodic_return", -math.inf) > learner.best_return:
        learner.best_return = learner.score["eval/episodic_return"]
        run.keep_weights("best.pt")


# ---- Data and embeddings ----

STORED_ID, NO_ENCODER_ID = -1, -2  # a model's id is a checksum
EMBED_BATCH = 8


class Encoder:
    """Embeds a frame as its 4 x 4 thumbnail, which needs no download."""

    size, reads_text = 4, False
    space = Space(0, 3 * size * size)

    def embed_frames(self, frames: Tensor) -> Tensor:
        """From uint8, [N, 3, size, size], to unit vectors, [N, E]."""
        return F.normalize(frames.flatten(1) / 255 - 0.5, dim=-1)

    def embed_text(self, text: str) -> Tensor:
        raise UserError("this --encoder reads no text: give a video or an image as --prompt-file")


class PretrainedEncoder(Encoder):
    """An image model from Hugging Face, with its text tower if it has one."""

    def __init__(self, name: str, size: int, device: torch.device) -> None:
        try:
            import transformers
        except ImportError as error:
            raise UserError(f'--encoder {name} needs transformers: pip install -e ".[genrl]"') from error
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        print(f"loading {name}", flush=True)
        torch.manual_seed(0)  # a layer that the files lack is drawn at random, and must not change the checksum
        try:
            self.model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            self.size, self.reads_text = size, hasattr(self.model, "get_text_features")
            if self.reads_text:
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            checksum = size
            for weight in self.model.parameters():
                checksum = zlib.crc32(weight.detach().contiguous().numpy(), checksum)
            self.model.requires_grad_(False).to(device)
            statistics = torch.tensor([processor.image_mean, processor.image_std], device=device)
            self.mean, self.std = statistics.view(2, 3, 1, 1)
            self.space = Space(checksum, self.embed_frames(torch.zeros(1, 3, size, size)).shape[1])
        except Exception as error:  # a hub, a folder and a model can each fail in many ways
            cause = str(error).strip().partition("\n")[0][:200]
            raise UserError(f"cannot embed {size} px frames with {name} ({cause}): fix --encoder") from error

    def embed_frames(self, frames: Tensor) -> Tensor:
        tower = self.model.get_image_features if self.reads_text else self.model.forward
        options = {name: True for name in inspect.signature(tower).parameters if name == "interpolate_pos_encoding"}
        output = tower(pixel_values=(frames.to(self.mean.device) / 255 - self.mean) / self.std, **options)
        # An image-only transformer's pooler may be untrained, so its class token is taken.
        has_tokens = not self.reads_text and output.last_hidden_state.dim() == 3
        features = output.last_hidden_state[:, 0] if has_tokens else output.pooler_output.flatten(1)
        return F.normalize(features, dim=-1).cpu()

    def embed_text(self, text: str) -> Tensor:
        if not self.reads_text:
            return super().embed_text(text)
        length = self.model.config.text_config.max_position_embeddings  # SigLIP was trained on padded text
        tokens = self.tokenizer([text], padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return self.model.get_text_features(**tokens.to(self.mean.device)).pooler_output[0].cpu()


def load_encoder(args: Args, device: torch.device) -> Encoder:
    if args.encoder == STORED:
        raise UserError(
            f"the model behind the data's {STORED_KEY} is unknown, so this prompt cannot be compared with it: "
            "give its embedding as a .npy --prompt-file, or name an --encoder to embed the data anew"
        )
    return Encoder() if args.encoder == THUMBNAIL else PretrainedEncoder(args.encoder, args.encoder_size, device)


def embed_prompt(args: Args, encoder: Callable[[], Encoder]) -> tuple[Space, Tensor]:
    """The prompt as a unit vector, [E]. With none typed, the task's words, or a morph task's picture."""
    own_text, goal = TASKS.get(plain_id(args.env_id), Task()).prompt, MORPH_GOALS.get(args.env_id)
    text = args.prompt or own_text
    if args.prompt_file:
        shown, (encoder_id, vector) = args.prompt_file, read_prompt(Path(args.prompt_file), encoder)
    elif goal and not args.prompt and not encoder().reads_text:
        shown, encoder_id = f"a picture of {text}", encoder().space.encoder_id
        frame = as_frame(Morph(*goal).render(), args.image_size)  # as blurred as the data
        vector = encoder().embed_frames(resized(frame[None], encoder().size))[0]
    else:
        shown, encoder_id, vector = repr(text), encoder().space.encoder_id, encoder().embed_text(text)
    if vector.dim() != 1 or not 0 < vector.norm() < math.inf:
        raise UserError(f"the embedding of {shown} must be one finite vector that is not zero: give another prompt")
    print(f"prompt: {shown}")
    if own_text and text != own_text:
        print(f"note: the real return still measures {own_text!r}; --env-id chooses the reward")
    return Space(encoder_id, len(vector)), F.normalize(vector, dim=0)


class Data:
    """Stored episodes in memory. It samples windows that stay inside an episode."""

    def __init__(self, folder: Path, actions: Actions | None, args: Args, device: torch.device) -> None:
        self.args, self.dataset = args, Dataset(folder, args.data_limit)
        require_frames(self.dataset)
        dataset, self.keys = self.dataset, self.dataset.obs_keys(pixels=True)
        self.actions = found = Actions(*dataset.action_space())
        if actions and dataset.numbered_actions:  # the data need not use the last ones
            self.actions = found = found._replace(size=max(found.size, actions.size))
        if actions and found != actions:
            raise UserError(f"{folder} has {found}, but {args.env_id} has {actions}: fix --env-id, or give none")
        shape, length = (3, args.image_size, args.image_size), args.batch_length
        options: dict[str, Any] = dict(length=length, device=device, replay_device=args.replay_device)
        try:
            self.replay = SequenceReplay(dataset.rows, shape, torch.uint8, found.size, **options)
        except ValueError as error:
            raise UserError(f"{error}. Change --data-limit, --batch-length or the episodes in {folder}.") from error
        for rows in dataset.read(self.keys, args.image_size, found.size):
            self.replay.extend(*rows)
        self.starts = (self.replay.columns["age"][length - 1 :] >= length - 1).nonzero()[:, 0]
        if not len(self.starts):
            raise UserError(f"no episode in {folder} has {length} rows: lower --batch-length, or give longer ones")
        self.embeddings = torch.zeros(dataset.rows, 1, dtype=torch.float16, device=self.replay.device)
        self.cache_dir = Path(args.cache_dir or folder / "embeddings")
        print(f"data: {len(dataset.files):,} files, {dataset.rows:,} frames, {self.replay.nbytes / 1e9:.2f} GB")
        if self.replay.columns["terminated"].any():
            print("note: the data has terminal steps, but GenRL's world model imagines no end to an episode")
        self.note_mismatches()

    def note_mismatches(self) -> None:
        args, about = self.args, self.dataset.about
        learns_rewards, env_id = args.task_reward and args.pretrain_updates, about.get("env_id", args.env_id)
        if learns_rewards and not self.replay.columns["reward"].any():
            print("note: every reward in the data is zero, so --task-reward has nothing to follow")
        if args.env_id == NO_ENV:
            return
        if dynamics(env_id) != dynamics(args.env_id) or (learns_rewards and plain_id(env_id) != plain_id(args.env_id)):
            print(f"note: the data is from {env_id}, but the evaluation is in {args.env_id}")
        for name in ("action_repeat", *(("render_size", "cheap_render") if dm_domain(env_id) else ())):
            if about.get(name, value := getattr(args, name)) != value:
                print(f"note: the data has {flag(name)} {about[name]}, but the evaluation has {value}")

    def stored_space(self) -> Space:
        if missing := [file.path for file in self.dataset.files if STORED_KEY not in file.headers]:
            raise UserError(f"{missing[0]} has no {STORED_KEY}: name an --encoder to embed the data")
        return Space(
            STORED_ID, self.dataset.common("embeddings of", lambda file: math.prod(file.row_shape(STORED_KEY)))
        )

    def prepare_embeddings(self, space: Space) -> None:
        """Make room for them, and read them if they are stored. All that may fail before embedding does so here."""
        if (needed := 2 * self.dataset.rows * space.width) > free_bytes(self.embeddings.device):
            hint = HOST_HINT * self.embeddings.is_cuda
            raise UserError(f"the embeddings need {needed / 1e9:.1f} GB, more than is free{hint}: set --data-limit")
        self.embeddings = self.embeddings.new_zeros(self.dataset.rows, space.width)
        if self.args.encoder == STORED:
            same_space({"this run's embeddings": space, "the data's": self.stored_space()})
            for file, rows in self.file_embeddings():
                rows.copy_(F.normalize(file.floats(STORED_KEY), dim=-1))
            return
        with suppress(OSError):
            self.cache_dir.mkdir(parents=True, exist_ok=True)
        if not self.cache_dir.is_dir() or not os.access(self.cache_dir, os.W_OK):
            raise UserError(f"cannot write embeddings to {self.cache_dir}: give another --cache-dir")

    def file_embeddings(self) -> Iterator[tuple[EpisodeFile, Tensor]]:
        """Each file with its own rows of the embeddings, to be filled in."""
        return zip(self.dataset.files, self.embeddings.split([file.rows for file in self.dataset.files]), strict=True)

    def embed(self, encoder: Encoder, each_step: Callable[[], None]) -> None:
        folder, count = self.cache_dir, len(self.dataset.files)
        files = tqdm(self.file_embeddings(), "embedding", count, leave=False, unit="file", disable=None)
        for done, (file, rows) in enumerate(files, 1):
            rows.copy_(embed_file(file, self.keys[0], encoder, self.args.embed_every, folder, each_step))
            if files.disable and done % math.ceil(count / 10) == 0:
                print(f"embedded {done} of {count} files", flush=True)
        tqdm.write(f"embeddings: {folder}")

    def mean_frame(self) -> Tensor:
        frames = self.replay.columns["obs"]
        return frames[torch.randint(len(frames), (1024,), device=frames.device)].float().mean(0) / 255

    def sample(self, count: int) -> Batch:
        window = self.replay.windows(self.starts[torch.randint(len(self.starts), (count,), device=self.starts.device)])
        chunks = self.embeddings[window.rows].float().unflatten(0, (-1, CHUNK))  # [T / CHUNK, CHUNK, B, E]
        # A stored row already describes the chunk that ends there.
        pooled = chunks[:, -1] if self.args.encoder == STORED else chunks.sum(1)
        return self.replay.deliver(
            Batch(window.obs[:, :, 0], window.action, window.reward, F.normalize(pooled, dim=-1))
        )


# ---- Environment ----

VIDEO_SIZE = 256
FALLBACK_TIME_LIMIT = 1000
MOST_COMBINATIONS = 1024

for morph_id in MORPH_GOALS.keys() - gym.registry.keys():  # a copy of this script may have been imported first
    gym.register(morph_id, partial(Morph, *MORPH_GOALS[morph_id]), max_episode_steps=Morph.STEPS)


def make_env(args: Args) -> gym.Env:
    return wrapped(user_env(args), args)


def user_env(args: Args) -> gym.Env:
    """As a trained policy expects it: with its own observations and actions, and rendering what the agent sees."""
    try:
        return open_env(args, args.render_size, args.cheap_render)
    except UserError as error:
        if "--encoder-type" not in str(error):  # the other scripts' way out
            raise
        fix = "GenRL needs a camera, which --obs-keys may name, or else a render(), as --capture-video does"
        raise UserError(f"{str(error).partition(': ')[0]}: {fix}") from None


def wrapped(env: gym.Env, args: Args) -> gym.Env:
    """A trained policy applies the observation and action wrappers that are listed here."""
    env, actions = ActionRepeat(env, args.action_repeat), env.action_space
    env = OneHotActions(env, actions) if isinstance(actions, Choices) else UnitActions(env)
    senses = Senses(env, args.obs_keys, args.image_size)
    if senses.vectors:
        raise UserError(
            f"GenRL grounds its prompts in frames alone, and cannot see {', '.join(senses.vectors)}: "
            f"leave that out with --obs-keys {','.join(senses.images)}"
        )
    return senses


def plain_id(env_id: str) -> str:
    """Without a module that would be imported for it anyway."""
    module, _, name = env_id.rpartition(":")
    return name if module in REGISTRARS.values() else env_id


def dynamics(env_id: str) -> str:
    """The same for tasks that differ only in their reward."""
    return dm_domain(env_id) or ("morph" if env_id in MORPH_GOALS else plain_id(env_id))


Choices = gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary


class OneHotActions(gym.ActionWrapper):
    """Offers one choice for each combination of the action's parts."""

    def __init__(self, env: gym.Env, choices: Choices) -> None:
        super().__init__(env)
        self.choices, self.start = choices, getattr(choices, "start", 0)
        if isinstance(choices, gym.spaces.MultiBinary):
            self.counts = [2] * math.prod(choices.shape)
        else:
            self.counts = np.ravel(choices.n if isinstance(choices, gym.spaces.Discrete) else choices.nvec).tolist()
        if (total := math.prod(self.counts)) > MOST_COMBINATIONS and len(self.counts) > 1:
            raise UserError(
                f"the actions have {total:,} combinations, and each would be a choice of its own: "
                f"offer at most {MOST_COMBINATIONS:,}, or a Box"
            )
        self.action_space = gym.spaces.MultiBinary(total)

    def action(self, action: np.ndarray) -> Any:
        chosen = self.start + np.reshape(np.unravel_index(action.argmax(), self.counts), self.choices.shape or ())
        return chosen.astype(self.choices.dtype) if chosen.ndim else int(chosen)


def resized(frames: Tensor, size: int) -> Tensor:
    return F.interpolate(frames, size, mode="bilinear", antialias=True)


def as_frame(image: Any, size: int) -> Tensor:
    """From [H, W, 3] to [3, size, size]."""
    return resized(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None], size)[0]


class Episode:
    """One episode in progress, with the action and the reward that led to each frame."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        self.env, self.frames = env, [torch.tensor(env.reset(seed=seed)[0])]
        self.actions, self.rewards = [torch.zeros(Actions.of(env).size)], [0.0]
        self.states: list[Tensor] = []  # the agent's, [1, S] each
        self.terminated, self.done = False, False
        self.succeeded: bool | None = None

    def step(self, action: Tensor) -> None:
        obs, reward, self.terminated, truncated, info = self.env.step(action.numpy())
        self.frames.append(torch.tensor(obs))
        self.actions.append(action)
        self.rewards.append(float(reward))
        self.done, self.succeeded = self.terminated or truncated, info.get("succeeded")

    def save(self, path: Path, args: Args) -> None:
        row = torch.arange(len(self.frames))
        columns = torch.stack(self.frames), torch.stack(self.actions), torch.tensor(self.rewards)
        rows = Rows(*columns, is_first=row == 0, is_terminal=(row == row[-1]) & self.terminated)
        write_episode(path, rows, {name: getattr(args, name) for name in EPISODE_SETTINGS} | own_view(self.env, args))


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


# ---- This script's command line: a flag beats a stored run, which beats --init-from, the data and the preset ----

# fmt: off
EPISODE_SETTINGS = ("env_id", "action_repeat", "image_size", "render_size", "cheap_render")
ENV_OPTIONS = ("env_kwargs", "max_episode_steps", "obs_keys")
WEIGHT_SETTINGS = (
    *EPISODE_SETTINGS, *ENV_OPTIONS, "encoder", "encoder_size", "embed_every", "deter_dim", "hidden_dim", "mlp_layers",
    "latents", "classes", "conv_depth", "bins",
)  # what --init-from brings
# fmt: on


@dataclass
class Flags(Args):
    __doc__ = Args.__doc__

    # Schedule
    stop_after: Stage | None = None  # stop there, and go on later with --run-dir. Pretraining ends with prompt.mp4


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(prompt="a blue circle", seed=2)`."""
    flags, stored = typed_and_stored(flags | dict(stop_after=None))  # which belongs to a command, and not to its run
    defaults = stored or preset_defaults(flags, stored)
    if flags.get("eval_only"):
        defaults |= foreign_repeat(stored, flags)
    args = checked(Args(**defaults | flags))
    for name in sorted(flags.keys() & idle_settings(args)):
        print(f"note: {flag(name)} has no effect with these settings")
    if args.total_timesteps <= args.pretrain_updates:
        print(f"note: the first {args.pretrain_updates} updates pretrain, so this budget learns no behaviour")
    return args


def preset_defaults(flags: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    implied: dict[str, Any] = dict(encoder=NO_ENCODER) if flags.get("task_reward") else {}
    inherited = source_settings(flags, stored) if flags.get("init_from") else {}
    if data_dir := flags.get("data_dir"):
        with data_errors():
            implied = data_settings(Dataset(Path(data_dir), max(0, flags.get("data_limit", 0))), flags) | implied
    chosen = vars(Args()) | implied | inherited | flags
    preset, env_id = chosen["preset"], chosen["env_id"]
    defaults = vars(Args()) | PRESETS[preset] | (DM_CONTROL_DEFAULTS[preset] if dm_domain(env_id) else {})
    behaviour_updates = defaults["total_timesteps"] - defaults["pretrain_updates"]
    defaults |= implied | inherited
    return defaults | dict(total_timesteps=(defaults | flags)["pretrain_updates"] + behaviour_updates)


def run_folder(source: Path) -> str | None:
    folders = [source, *source.parents][:3]  # as far up as from snapshots/STEP.pt
    return next((str(folder) for folder in folders if (folder / "args.json").exists()), None)


def source_settings(flags: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """What a run takes from --init-from, beside the weights."""
    folder = run_folder(Path(flags["init_from"]))
    if folder and "prompt" not in read_settings(Path(folder))[0]:
        raise UserError(f"{folder} is from another script: give --init-from a run of this one, or of a copy")
    settings = stored or settings_beside(flags["init_from"])
    inherited = {name: settings[name] for name in ("preset", *WEIGHT_SETTINGS) if name in settings}
    if not parts(flags.get("reset", "")) & set(MODEL_PARTS):
        inherited["pretrain_updates"] = 0
    old_id = settings.get("env_id", NO_ENV)
    new_id, pretrains = flags.get("env_id", old_id), (inherited | flags).get("pretrain_updates") != 0
    if flags.get("task_reward") and not pretrains and plain_id(old_id) not in (NO_ENV, plain_id(new_id)):
        print(f"note: the reward head learned the rewards of {old_id}, and not those of {new_id}")
    if dynamics(old_id) != dynamics(new_id):
        inherited = {name: value for name, value in inherited.items() if name not in ENV_OPTIONS}
    if NO_ENV not in (old_id, new_id) and dynamics(old_id) != dynamics(new_id):
        return {name: value for name, value in inherited.items() if name not in ("action_repeat", "render_size")}
    if (pretrains or flags.get("starts", "data") == "data") and "data_dir" not in flags:
        inherited |= {name: settings[name] for name in ("data_dir", "data_limit", "cache_dir") if name in settings}
        if folder and not stored and (folder / OWN_EPISODES).is_dir():
            inherited["data_dir"] = str(folder / OWN_EPISODES)
    return inherited | foreign_repeat(settings, flags)


def foreign_repeat(settings: dict[str, Any], flags: dict[str, Any]) -> dict[str, int]:
    """Other tools repeat dm_control's actions twice, which counts once an environment is named for their data."""
    is_unstated = settings.get("env_id") == NO_ENV and settings["action_repeat"] == 1
    return dict(action_repeat=2) if is_unstated and dm_domain(flags.get("env_id", "")) else {}


def require_frames(data: Dataset) -> None:
    if not data.has_frames:
        raise UserError(f"{data.folder} holds no frames: give pixel episodes, as from dreamer.py --encoder-type pixel")


def data_settings(data: Dataset, flags: dict[str, Any]) -> dict[str, Any]:
    """Those that our own files store. Other tools render in full."""
    require_frames(data)
    side = data.obs_shape(data.obs_keys(pixels=True), pixels=True)[0]
    settings: dict[str, Any] = dict(env_id=NO_ENV, action_repeat=1, render_size=side, cheap_render=False)
    settings |= foreign_repeat(settings, flags)
    settings |= {name: value for name, value in data.about.items() if name in EPISODE_SETTINGS and name != "image_size"}
    env_id = plain_id(settings["env_id"])  # Gymnasium imports a module that an id names, which a file must not cause
    if ":" in env_id or not (env_id in {NO_ENV, *gym.registry} or any(word in env_id for word in REGISTRARS)):
        print(f"note: the data is from {env_id}, which is used only if --env-id names it")
        settings["env_id"] = NO_ENV
    return settings | (dict(encoder=STORED) if STORED_KEY in data.first.headers else {})


@contextmanager
def data_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(error) from error


def parts(names: str) -> set[str]:
    """Those that a --reset or --freeze names."""
    found, known = set(names.replace("-", "_").replace(",", " ").split()), MODEL_PARTS + BEHAVIOUR_PARTS
    if unknown := found - set(known):
        raise UserError(f"no part {min(unknown)!r} to reset or freeze: use {', '.join(known)}")
    return found


def learning_parts(args: Args, stage: tuple[str, ...]) -> list[str]:
    idle = parts(args.freeze) | ({"connector", "aligner"} if args.encoder == NO_ENCODER else set())
    return [part for part in stage if part not in idle]


def has_prompt(args: Args) -> bool:
    return not args.task_reward and bool(
        args.prompt or args.prompt_file or TASKS.get(plain_id(args.env_id), Task()).prompt
    )


def needs_data(args: Args) -> bool:
    return args.pretrain_updates > 0 or args.starts == "data"


def needs_embeddings(args: Args) -> bool:
    return args.pretrain_updates > 0 and bool(learning_parts(args, ("connector", "aligner")))


def idle_settings(args: Args) -> set[str]:
    """Those that other settings leave with nothing to do."""
    pretraining = ("batch_size", "learning_rate", "reconstruction_weight", "free_nats", "aligner_noise")
    groups = {
        pretraining: not args.pretrain_updates,
        ("collect_episodes", "collect_length"): args.data_dir or not needs_data(args),
        ("warmup_steps", "warmup_random_share"): args.starts == "data",
        ("score", "alignment"): args.task_reward,
        ENV_OPTIONS: args.env_id == NO_ENV,
        ("render_size", "cheap_render"): not dm_domain(args.env_id) and ":" not in plain_id(args.env_id),
        ("encoder_size",): args.encoder in (STORED, THUMBNAIL, NO_ENCODER),
        ("embed_every", "cache_dir"): args.encoder == STORED or not needs_embeddings(args),
        ("aligner",): args.task_reward and args.starts in ("data", "uniform"),
        ("batch_length",): not needs_data(args),
    }
    return {name for names, idle in groups.items() if idle for name in names}


def anchors(args: Args) -> list[float]:
    """The random and the expert return, as far as they are known."""
    is_changed = args.max_episode_steps or args.env_kwargs != "{}"  # and so may pay other returns
    task = Task() if is_changed else TASKS.get(plain_id(args.env_id), Task())
    pairs = zip((args.random_return, args.expert_return), task[1:], strict=True)
    return [value for typed, usual in pairs if (value := usual if typed is None else typed) is not None]


def checked(args: Args) -> Args:
    check_bounds(args)
    collects, ends = needs_data(args) and not args.data_dir, anchors(args)
    prompts = [prompt for prompt in (args.prompt, args.prompt_file) if prompt is not None]
    shortest = CHUNK + 1 if args.alignment == "sequence" and not args.task_reward else 2  # for two offsets to compare
    problems = {
        "give only one of --prompt, --prompt-file and --task-reward": len(prompts) + args.task_reward > 1,
        "the prompt is empty: give words or a file": not all(prompt.strip() for prompt in prompts),
        "--encoder none trains no connector: name an encoder, or use --task-reward with --starts data or uniform": (
            args.encoder == NO_ENCODER and (not args.task_reward or args.starts in ("connector", "mix"))
        ),
        "give both --random-return and a larger --expert-return": ends
        and not (len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf),
        "--bins must be odd": args.bins % 2 == 0,
        f"--batch-length must be a multiple of {CHUNK}": args.batch_length % CHUNK,
        f"--imagination-horizon must be at least {shortest} with these settings": args.imagination_horizon < shortest,
        "convolutions need --image-size 64; --conv-depth 0 takes any size": args.conv_depth and args.image_size != 64,
        "--reset, --freeze and --pretrain-updates 0 go with --init-from": not args.init_from
        and (parts(args.reset) or parts(args.freeze) or not args.pretrain_updates),
        "--freeze leaves nothing to pretrain: name fewer parts, or use --pretrain-updates 0": args.pretrain_updates
        and not learning_parts(args, MODEL_PARTS),
        "--freeze leaves no behaviour to learn: name fewer parts": not learning_parts(args, BEHAVIOUR_PARTS),
        "--data-limit goes with --data-dir": args.data_limit and not args.data_dir,
        "--env-id none and --encoder stored need a --data-dir": (collects and args.env_id == NO_ENV)
        or (collects and args.encoder == STORED and needs_embeddings(args)),
        "data-free starts with no pretraining read no data: drop --data-dir": args.data_dir and not needs_data(args),
        "--collect-length is too short for --batch-length: raise it": collects
        and args.collect_length + 1 < args.batch_length,
    }
    for problem, found in problems.items():
        if found:
            raise UserError(problem)
    return args


# ---- This script's files: prompts, and the cache of embeddings ----


def in_8_bits(image: Image.Image) -> Image.Image:
    """Rescales a grey image of 16 or 32 bits, which Pillow's own conversion would clip."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.array(image)
    low, high = levels.min(), levels.max()
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    white = 65535 if is_16_bit else 1 if image.mode == "F" and high <= 1 else 255  # 32 bits state no scale
    if not 0 <= low <= high <= white or (white == 255 and 0 < high < 16):  # which would be all but black
        raise UserError(f"the prompt has pixels of {low:g} to {high:g}: save it in 8 bits, or as floats from 0 to 1")
    grey = Image.fromarray((levels * (255 / white)).round().astype(np.uint8))
    grey.putalpha(Image.fromarray(levels != image.info.get("transparency")))
    grey.info["exif"] = image.getexif().tobytes()  # which says how it is turned
    return grey


def on_white(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(in_8_bits(image)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def read_clip(path: Path, size: int) -> Tensor:
    """A video's first 8 frames, at a stride if it is long, or an image: [N, 3, size, size]."""

    def first_chunk(images: Iterator[Any], count: int) -> Tensor:
        stride = max(1, count // 128)
        return torch.stack([as_frame(image, size) for image in islice(images, 0, CHUNK * stride, stride)])

    with suppress(UnidentifiedImageError), Image.open(path) as file:
        return first_chunk(map(on_white, ImageSequence.Iterator(file)), getattr(file, "n_frames", 1))
    from moviepy import VideoFileClip  # slow to import

    with VideoFileClip(path, audio=False) as clip:
        if clip.reader.infos.get("video_codec_name") in ("ansi", "bintext", "idf", "xbin"):  # ffmpeg draws the letters
            raise UserError(f"{path} is text, and not a video: give its words as --prompt")
        return first_chunk(clip.iter_frames(), clip.n_frames)


def read_prompt(path: Path, encoder: Callable[[], Encoder]) -> tuple[int, Tensor]:
    """The id of the encoder, and the embedding."""
    if not path.is_file():
        raise UserError(f"there is no file {path}: fix --prompt-file")
    try:
        if path.suffix.lower() == ".npy":
            return STORED_ID, torch.from_numpy(np.load(path, allow_pickle=False).astype(np.float32)).squeeze()
        if path.suffix.lower() == ".json":
            content = json.loads(path.read_bytes())
            return int(content["encoder_id"]), torch.tensor(content["embedding"], dtype=torch.float32)
        frames = read_clip(path, encoder().size)
    except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"cannot read {path}: give a video, an image, a .npy vector or a run's prompt.json") from error
    return encoder().space.encoder_id, encoder().embed_frames(frames).sum(0)


def embed_file(
    file: EpisodeFile, key: str, encoder: Encoder, every: int, cache_dir: Path, each_step: Callable[[], None]
) -> Tensor:
    """The embeddings of every so many frames, and zeros for the others, [rows, E]."""
    path = cache_dir / f"{encoder.space.encoder_id:08x}-{every}-{file.checksum:08x}-{file.path.stem}.npy"
    embeddings = torch.zeros(file.rows, encoder.space.width, dtype=torch.float16)
    with suppress(OSError, EOFError, ValueError, RuntimeError):  # missing or damaged
        embeddings[::every] = torch.from_numpy(np.load(path, allow_pickle=False))
        return embeddings
    frames = (frame for part in file.frames(key, encoder.size) for frame in part)
    wanted = islice(frames, 0, None, every)
    for rows in embeddings[::every].split(EMBED_BATCH):
        rows.copy_(encoder.embed_frames(torch.stack(list(islice(wanted, len(rows))))))
        each_step()
    np.save(buffer := io.BytesIO(), embeddings[::every].numpy())
    # Under a name of its own first, since another run may be embedding the same file.
    write_atomically(own := path.with_suffix(f".{secrets.token_hex(4)}.new"), buffer.getvalue())
    own.replace(path)
    return embeddings


def save_video(path: Path, frames: list[Any], fps: float, each_step: Callable[[], None]) -> None:
    try:
        write_video(path, frames, fps)
    except OSError:
        each_step()  # Ctrl-C stops ffmpeg too, and the run must still save
        raise


def show_prompt(agent: Agent, run: Run) -> None:
    content = dict(encoder=agent.args.encoder, encoder_id=agent.space.encoder_id, embedding=agent.prompt.tolist())
    write_atomically(run.dir / "prompt.json", json.dumps(content).encode())
    if not (path := run.dir / "prompt.mp4").exists():
        reseed(agent.args, SET_UP_STREAM)
        save_video(path, agent.decode_prompt(), 5, run.safe_point)
    tqdm.write(f"what the model makes of the prompt: {path}")


@torch.no_grad()
def show_reconstructions(agent: Agent, data: Data, run: Run) -> None:
    with own_random_numbers(agent.args):
        frames, model = data.sample(8).frames[-1:], agent.world_model
        run.show("agent/observations", frames[0])
        run.show("agent/reconstructions", 255 * model.decode(sample(model.encode(frames)[0])))


def own_view(env: gym.Env, args: Args) -> dict[str, str]:
    """What else an episode's file notes, where it matters. Other files keep their checksums, and so their cache."""
    senses, view = layer_of(env, Senses), {} if args.env_kwargs == "{}" else dict(env_kwargs=args.env_kwargs)
    is_usual = not senses or senses.images == chosen_sources(senses.env.observation_space, OLD_KEYS, pixels=True)
    return view if is_usual else view | dict(obs_keys=args.obs_keys)


def note_other_view(file: EpisodeFile, env: gym.Env, args: Args) -> None:
    stored, view = json.loads(file.array("about").item()), own_view(env, args)
    for name, usual in dict(env_kwargs="{}", obs_keys=OLD_KEYS).items():
        if (value := stored.get(name, usual)) not in (view.get(name, usual), getattr(args, name)):
            print(f"note: the data has {flag(name)} {value!r}, but the evaluation has {getattr(args, name)!r}")


# ---- This script's runs: starting, evaluating, and reading those of earlier releases ----


def describe(step: int, score: dict[str, float]) -> str:
    if not score:
        return f"step {step}: not evaluated, for want of an --env-id"
    real = f"step {step}: return {score['eval/episodic_return']:.1f} +- {score['eval/episodic_return_std']:.1f}"
    real += f", success {score['eval/success_rate']:.0%}" if "eval/success_rate" in score else ""
    kinds = [kind for kind in ("normalized", "imagined") if f"eval/{kind}_return" in score]
    return ", ".join([real, *(f"{kind} {score[f'eval/{kind}_return']:.2f}" for kind in kinds)])


def make_agent(args: Args, actions: Actions, space: Space, device: torch.device) -> Agent:
    reseed(args, SET_UP_STREAM)
    agent = Agent(actions, space, args, device)
    parameters = sum(parameter.numel() for parameter in agent.parameters() if parameter.requires_grad)
    print(f"{args.env_id}, preset {args.preset}, seed {args.seed}, device {device}, {parameters:,} parameters")
    return agent


def announce_env(env: gym.Env, args: Args) -> None:
    announce_senses(env)
    if uses_mujoco(args.env_id):
        print(f"renderer: {choose_renderer(required=False)}")


def check_memory(args: Args, device: torch.device) -> None:
    """Episodes that the replay could not hold are refused before they are collected."""
    needed = args.collect_episodes * (args.collect_length + 1) * 3 * args.image_size**2
    device = torch.device("cpu") if args.replay_device == "cpu" else device
    if needs_data(args) and not args.data_dir and needed > free_bytes(device):
        hint = HOST_HINT * (device.type == "cuda")
        raise UserError(f"--collect-episodes needs over {needed / 1e9:.1f} GB, more than is free{hint}: lower it")


def load_data(folder: Path, env: gym.Env | None, args: Args, device: torch.device) -> Data:
    with data_errors():
        data = Data(folder, Actions.of(env) if env else None, args, device)
    if env and data.dataset.first.about:
        note_other_view(data.dataset.first, env, args)
    return data


def adopt_data(learner: Learner, data: Data) -> None:
    if learner.data_checksum not in (None, data.dataset.checksum):
        raise UserError(f"the episodes in {data.dataset.folder} have changed: restore them, or use --init-from")
    learner.data_checksum = data.dataset.checksum
    if not (centre := learner.agent.world_model.centre).any():
        reseed(learner.args, SET_UP_STREAM)
        centre.copy_(data.mean_frame())


def read_checkpoint(source: Path) -> dict[str, Any]:
    state, _ = load_saved(source)
    if "connector.space" not in state.get("agent", ()):
        raise UserError(f"{source} is from another script: give a run of this one, or of a copy")
    return state


def source_weights(args: Args, source: Path) -> dict[str, Tensor]:
    state, planned = read_checkpoint(source), settings_beside(str(source)).get("pretrain_updates", 0)
    if state["step"] < planned and not args.pretrain_updates:
        print(f"note: {source} has had {state['step']} of {planned} pretraining updates; --pretrain-updates adds more")
    return state["agent"]


def saved_spaces(saved: dict[str, Tensor]) -> tuple[Actions, Space]:
    size, discrete = saved["action_space"].tolist()
    return Actions(size, bool(discrete)), Space(*saved["connector.space"].tolist())


def load_weights(agent: Agent, saved: dict[str, Tensor], source: Path, reset: set[str]) -> None:
    """Take the weights that the agent also has, but for the `reset` parts, and say which."""
    unmentioned = reset & {"prompt", "action_space"}  # they describe the task, and are no weights
    own, saved = ({name: w[name] for name in w if name not in unmentioned} for w in (agent.state_dict(), saved))
    networks: Any = SimpleNamespace(state_dict=own.copy, load_state_dict=partial(agent.load_state_dict, strict=False))
    adopt_weights(networks, saved, source, reset)


def same_space(spaces: dict[str, Space]) -> Space:
    for (name, space), (other_name, other) in pairwise(spaces.items()):
        if space != other:
            raise UserError(
                f"{name} and {other_name} come from different encoders (widths {space.width} and {other.width}): "
                "use one --encoder and --encoder-size for all, or learn a new one with --reset connector,aligner"
            )
    return next(iter(spaces.values()), Space(NO_ENCODER_ID, 1))


def new_agent(
    args: Args, actions: Actions | None, data: Data | None, encoder: Callable[[], Encoder], device: torch.device
) -> Agent:
    """An agent that holds the prompt, and the weights of --init-from."""
    source, reset, spaces = Path(args.init_from or ""), parts(args.reset), {}
    saved = source_weights(args, source) if args.init_from else {}
    if has_prompt(args):
        with data_errors():
            spaces["the prompt"], prompt = embed_prompt(args, encoder)
    if needs_embeddings(args):
        with data_errors():
            space = data.stored_space() if data and args.encoder == STORED else encoder().space
        spaces["the data's embeddings"] = space
    if saved and not reset >= {"connector", "aligner"}:
        spaces[f"the embeddings that {source} learned from"] = saved_spaces(saved)[1]
    agent = make_agent(args, actions or (data.actions if data else saved_spaces(saved)[0]), same_space(spaces), device)
    if has_prompt(args):
        agent.prompt.copy_(prompt)
    if saved:
        load_weights(agent, saved, source, reset | {"prompt", "action_space"})
        if "actor" not in reset and not saved["prompt"].equal(agent.prompt.cpu()):
            print(f"note: the policy of {source} followed another prompt; --reset actor,critic starts a new one")
    return agent


def make_learner(
    args: Args, env: gym.Env | None, encoder: Callable[[], Encoder], device: torch.device, stop_after: Stage | None
) -> tuple[Learner, Data | None]:
    """With the episodes of --data-dir, if any. Bad input fails here, before there is a run directory."""
    check_memory(args, device)
    if env:
        announce_env(env, args)
    data = load_data(Path(args.data_dir), env, args, device) if args.data_dir else None
    resumes = has_checkpoint(args.run_dir)
    if not (has_prompt(args) or args.task_reward or stop_after):  # the stages before the behaviour need no goal
        fix = "start a new run with --init-from this one, and give " if resumes else "give "
        raise UserError(
            f"--env-id {args.env_id} has no prompt of its own: {fix}--prompt, --prompt-file or --task-reward"
        )
    if resumes:
        agent = make_agent(args, *saved_spaces(read_checkpoint(Path(args.run_dir or ""))["agent"]), device)
    else:
        agent = new_agent(args, Actions.of(env) if env else None, data, encoder, device)
    if data and needs_embeddings(args):
        with data_errors():
            data.prepare_embeddings(agent.space)
    return Learner(args, agent, agent.make_optimizers(), data.dataset.checksum if data else None), data


def pause(learner: Learner, stage: Stage, run: Run) -> None:
    run.saved_at = -math.inf  # so that it saves now
    run.safe_point()
    goes_on = has_prompt(learner.args) or learner.args.task_reward or learner.pretraining
    way = "--run-dir" if goes_on else "a prompt and --init-from"
    print(f"stopped after the {stage} stage: go on with {way} {run.dir}")


def evaluate_saved(args: Args) -> dict[str, float]:
    device, run_dir = set_up_torch(args), Path(args.run_dir or "")
    if args.env_id == NO_ENV:
        raise UserError(f"{run_dir} was trained without an environment: name one with --env-id")
    free = {"seed", "num_eval_episodes", "env_id", "action_repeat", "random_return", "expert_return", *ENV_OPTIONS}
    had_env = stored_settings(args.run_dir).get("env_id") != NO_ENV
    check_settings(args, free - {"obs_keys"} if had_env else free)
    note_changed_script(run_dir)
    state, path = load_saved(run_dir, args.snapshot)
    actions, space = saved_spaces(state["agent"])
    with make_env(args) as env:
        if Actions.of(env) != actions:
            raise UserError(f"{path} has {actions}, but {args.env_id} has {Actions.of(env)}: fix --env-id")
        spaces_of(env, run_dir)
        announce_env(env, args)
        agent = make_agent(args, actions, space, device)
        load_every_weight(agent, state["agent"])
        score = evaluate(agent, env, run_dir, f"eval-{state['step']}")
    append_evaluation(args, path, state["step"], score)
    print(f"{describe(state['step'], score)}, from {path}")
    return score


class RecurrentPolicy(Policy):
    """Carries the world model's state from step to step, and draws its latents as an evaluation on a CPU does."""

    def __init__(self, agent: Agent, env: gym.Env) -> None:
        self.actions, self.state_dim = agent.actions, sum(agent.world_model.sizes)
        super().__init__(agent, env, agent.args, stack=1)

    def reset(self, seed: int | None = None) -> None:
        super().reset(seed)
        self.generator = torch.Generator().manual_seed(self.args.seed if seed is None else int(seed))
        self.memory = torch.zeros(1, self.state_dim), torch.zeros(1, self.actions.size)

    def infer(self, *inputs: Tensor) -> np.ndarray:
        self.inputs = (*inputs, *self.memory, torch.rand(1, 1, self.args.latents, generator=self.generator))
        if not self.actions.discrete:  # in an evaluation, the actor also draws the noise that it then ignores
            torch.randn(1, self.actions.size, generator=self.generator)
        action, state = map(torch.as_tensor, self.network(*self.inputs))
        self.memory = state, action
        return action[0].numpy().copy()


def load_policy(source: str | Path) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/your-environment.md shows its use."""
    run_dir, args, weights = trained_run(source)
    actions, space = saved_spaces(weights)
    if args.env_id == NO_ENV:  # it takes a frame, and acts as its data does
        own = gym.spaces.Discrete(actions.size) if actions.discrete else gym.spaces.Box(-1, 1, (actions.size,))
        env = wrapped(StandIn(dict(observation=None, action=described(own))), replace(args, obs_keys=RENDER))
    else:
        env = trained_env(run_dir, args)
    with own_random_numbers(args):
        agent = Agent(actions, space, args, torch.device("cpu"))
    load_every_weight(agent, weights)
    return RecurrentPolicy(agent, env)


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of format 1, with its entries under today's paths."""
    if "<parts>" in state:
        return state
    return state | {f"optimizers.{part}": saved for part, saved in state["optimizers"].items()}


def has_images(env: gym.Env) -> bool:
    return chosen_sources(env.observation_space, OLD_KEYS, pixels=True) != [RENDER]


def make_simulator(args: Args, camera_id: int) -> gym.Env:
    return user_env(replace(args, env_kwargs=json.dumps(dict(camera_id=camera_id))) if dm_domain(args.env_id) else args)


class Pixels(Senses):
    """For programs that use this name: the observation if it is an RGB image, and else the rendering."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env, OLD_KEYS, size)

    def frame(self, observation: np.ndarray) -> Any:
        return self.read(self.images[0], observation)


class DmControlPixels(Pixels):
    def __init__(self, env: gym.Env, camera_id: int, args: Args) -> None:
        super().__init__(SmallCamera(env, args.render_size, camera_id, args.cheap_render), args.image_size)


def main(argv: list[str] | None = None) -> None:
    with short_errors():
        flags = parse_flags(sys.argv[1:] if argv is None else argv)
        args = make_args(**flags)
        if args.eval_only:
            evaluate_saved(args)
        else:
            train(args, flags.get("stop_after"))


if __name__ == "__main__":
    main()
