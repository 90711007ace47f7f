"""C51: distributional DQN (Bellemare et al., 2017, https://arxiv.org/abs/1707.06887), with spectral normalisation
(Gogianu et al., 2021, https://arxiv.org/abs/2105.05246), on bsuite (Osband et al., 2020) and Gymnasium.

    python c51_bsuite.py --env-id catch/0

Top to bottom:
- Settings: `Args` and the presets. A new field is a new flag.
- Networks, and C51's formulas. The ids of a bsuite experiment train at once, as a stack of independent agents.
- Agent: `act`, `loss` and `update`. A network, optimiser or counter that is an attribute of it is saved.
- Training: `collect`, `learn`, `train` and `evaluate`.
- Environments: the wrappers and `make_env`.
- Below the ruled line, the command line, the run directory, bsuite's files and `load_policy`.

docs/c51_bsuite.md has the scores, and where the presets depart from the papers.
"""

import copy
import csv
import gzip
import math
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache, partial, reduce
from operator import getitem
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from common.replay import send
from common.stack_replay import StackBatch, StackReplay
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
    """C51 on bsuite or Gymnasium."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Count = 1  # the seed of the whole run; -1 draws one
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
    obs_keys: str = field(default="", metadata=dict(before="rgb-or-render"))
    """what to observe, joined by commas: keys of a Dict (a.b if nested), and `render` for the rendered frame. The
    default is all of the observation"""
    encoder_type: Literal["auto", "pixel", "state"] = field(default="auto", metadata=dict(before="state"))
    """auto sees an image in the observation as one; pixel sees the rendering if there is none; state sees numbers"""
    image_size: Annotated[int, "[1, 2048]"] = 48  # the side to which cameras and renderings are scaled; not on Atari
    mnist_dir: str | None = None
    """the folder with MNIST's training files, which are downloaded if missing; without it, those ids are skipped"""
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
    n_atoms: Annotated[int, "[1, 1e8]"] = 31  # points in the distribution's support
    v_min: float = -1.0  # the lowest atom
    v_max: float = 3.0  # the highest atom; above 1, it leaves room for the novelty bonus
    adaptive_support: bool = True
    """count values in units of the largest running sum of rewards seen; typing --v-min or --v-max turns it off"""
    gamma: Share = 0.99  # the discount per agent step
    n_step: Annotated[int, "[1, 1e6]"] = 3  # agent steps of reward in each target
    learning_rate: Weight = 2e-3  # Adam's learning rate
    decay_updates: Count = field(default=2_000, metadata=dict(before=0))
    """after n updates, the rate is divided by the square root of 1 + n / this; 0 keeps the rate"""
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
    novelty_bonus: Weight = field(default=10.0, metadata=dict(before=0.0))
    """what an untried action is worth, on the support's scale: leave it room with --v-max. It falls with the square
    of the number of tries, and until it has faded --n-step counts as 1. An ensemble, priors or dropout default to 0"""
    ensemble_size: Annotated[int, "[1, 1e6]"] = 1  # networks per agent
    ensemble_policy: Literal["sample", "vote"] = "sample"
    """explore by following one member for an episode, or by majority vote; evaluation always votes"""
    mask_probability: Annotated[float, "(0, 1]"] = 1.0  # the chance that a member may learn from a given transition
    prior_scale: Weight = 0.0  # add this much of a fixed random network to each member's output
    dropout: Annotated[float, "[0, 1)"] = 0.0
    """the rate of dropout on hidden layers. It stays on while exploring, which is Thompson sampling"""

    @property
    def action_repeat(self) -> int:
        """For `Policy`. Atari's skip is part of its environment."""
        return 1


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


# ---- Networks ----
# N agents with M ensemble members each make G = N * M independent networks, which run as one. Activations are
# [G, B, ...]. A is the number of actions, and Z the number of atoms, which is 1 for DQN.
# `Dense` and `Conv` have weights for each network. torch's own layers have one set, and so need a stack of one agent.

Generators = list[np.random.Generator]
CAMERA_CONVS = "16x4/2,32x3/2,32x3/2"


def xavier(rngs: Generators, members: int, inputs: list[int], outputs: int, taps: int = 1) -> Tensor:
    """[G, inputs, outputs * taps], each agent's from its own generator. The weights of padding are zero."""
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


class Layer(nn.Module):
    """An affine map that can track its spectral norm, which is the most that it stretches any input."""

    def __init__(self, weight: Tensor, input_shape: tuple[int, ...], output_shape: tuple[int, ...], args: Args) -> None:
        super().__init__()
        self.args, self.input_shape, self.output_shape = args, input_shape, output_shape
        self.tracked = self.normalised = False
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(len(weight), 1, output_shape[0], *[1] * len(output_shape[1:])))

    def product(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def transposed_product(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def track(self, normalise: bool) -> None:
        self.tracked, self.normalised, count = True, normalise, len(self.weight)
        self.top_input = nn.Buffer(torch.zeros(count, 1, *self.input_shape))
        self.top_output = nn.Buffer(torch.ones(count, 1, *self.output_shape))
        self.norm = nn.Buffer(torch.ones(count))
        for _ in range(100):
            self.power_iteration()

    @torch.no_grad()
    def power_iteration(self) -> None:
        self.top_input.copy_(F.normalize(self.transposed_product(self.top_output).flatten(1)).view_as(self.top_input))
        stretched = self.product(self.top_input)
        self.norm.copy_(stretched.flatten(1).norm(dim=1).clamp(min=1e-12))
        self.top_output.copy_(stretched / per_network(self.norm, stretched))

    def excess(self, norm: Tensor) -> Tensor:
        return (norm / self.args.lipschitz_k).clamp(min=1.0 if self.args.leave_smaller else 1e-12)


class Dense(Layer):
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


class Conv(Layer):
    """Its norm is that of the whole operator on an image, not of the reshaped kernel, and takes no gradient."""

    stride = 1

    def grouped(self, convolve: Callable[..., Tensor], images: Tensor) -> Tensor:
        """Each network is a group of channels."""
        count = len(images)
        images = convolve(images.transpose(0, 1).flatten(1, 2), self.weight.flatten(0, 1), groups=count)
        return images.unflatten(1, (count, -1)).transpose(0, 1)

    def product(self, x: Tensor) -> Tensor:
        return self.grouped(partial(F.conv2d, stride=self.stride), x)

    def transposed_product(self, y: Tensor) -> Tensor:
        unseen = [(side - self.weight.shape[-1]) % self.stride for side in self.input_shape[1:]]
        return self.grouped(partial(F.conv_transpose2d, stride=self.stride, output_padding=unseen), y)

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x)
        return (y / per_network(self.excess(self.norm), y) if self.normalised else y) + self.bias


class Network(nn.Module):
    def __init__(self, envs: "Envs", rngs: Generators, args: Args) -> None:
        super().__init__()
        task = envs.each[0]
        self.members, self.pixel_range, self.num_actions = args.ensemble_size, task.pixel_range, task.num_actions
        self.frame_size, self.is_image = task.frame_size, len(task.grid) == 3
        convs = args.convs if args.convs != "auto" else CAMERA_CONVS if self.frame_size else ""
        if not self.is_image and (convs or args.random_shift):
            raise UserError(f"{args.env_id} does not give images: drop --convs and --random-shift")
        layers: list[Any] = []
        inputs = [env.size * args.frame_stack for env in envs.each]  # the only sizes that differ between agents
        self.image_shape = shape = (args.frame_stack * task.grid[0], *task.grid[1:])
        self.num_beside = inputs[0] - math.prod(shape) if convs else 0  # numbers that go round the convolutions
        for filters, kernel, stride in layer_sizes(convs, r"(\d+)x(\d+)(?:/(\d+))?", "--convs 32x8/4,64x3"):
            if kernel > min(shape[1:]):
                raise UserError(f"a kernel of {kernel} does not fit on {shape[1]} x {shape[2]} cells: change --convs")
            weight = xavier(rngs, self.members, [filters] * len(rngs), shape[0], taps=kernel**2)
            output_shape = (filters, *((side - kernel) // stride + 1 for side in shape[1:]))
            layers.append(Conv(weight.unflatten(2, (-1, kernel, kernel)), shape, output_shape, args))
            layers[-1].stride, shape = stride, output_shape
            inputs = [math.prod(shape) + self.num_beside] * len(rngs)
        self.num_convs = len(layers)
        outputs = self.num_actions * (args.n_atoms if args.agent == "c51" else 1)
        for (width,) in [*layer_sizes(args.hidden, r"(\d+)", "--hidden 64,64"), [outputs]]:
            layers.append(Dense(xavier(rngs, self.members, inputs, width), (max(inputs),), (width,), args))
            inputs = [width] * len(rngs)
        self.layers: Any = nn.ModuleList(layers)
        self.in_order = tuple(layers)  # on networks this small, going through a ModuleList costs as much as a layer

    def unpack(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Stacks of images, [N, B, K, C, H, W], and any vectors that were stored beside them, [N, B, K, D]."""
        images, vectors = split(obs.flatten(0, 1), self.frame_size)
        return (obs, None) if vectors is None else (images[None], vectors[None])  # such a stack has one agent

    def prepare(self, obs: Tensor, vectors: Tensor | None = None) -> Tensor:
        """Stacks of frames, [N, B, K, ...], to the network's input, [N, B, ...]. With vectors beside, it is flat."""
        if self.is_image:
            obs, vectors = self.unpack(obs) if vectors is None else (obs, vectors)
            images = obs.flatten(2, 3) / self.pixel_range
            return images if vectors is None else torch.cat([images.flatten(2), vectors.flatten(2)], 2)
        if obs.is_floating_point():
            return obs.mT.flatten(2)  # frames vary fastest, which leaves all the padding at the end
        return obs[..., 0] * obs.shape[2] + torch.arange(obs.shape[2], device=obs.device)

    def features(self, x: Tensor, masks: list[Tensor]) -> Tensor:
        """The last hidden layer, [G, B, ...]. There is a dropout mask for each hidden layer, or none at all."""
        x = x.repeat_interleave(self.members, 0) if self.members > 1 else x
        if self.num_beside:
            x, vectors = x[..., : -self.num_beside].unflatten(2, self.image_shape), x[..., -self.num_beside :]
        for number, layer in enumerate(self.in_order[:-1]):
            x = layer.forward(x).relu()
            x = x * masks[number] if masks else x
            if self.num_beside and number == self.num_convs - 1:
                x = torch.cat([x.flatten(2), vectors], 2)
        return x

    def forward(self, x: Tensor, masks: list[Tensor]) -> Tensor:
        """[N, M, B, A, Z]"""
        outputs = self.in_order[-1].forward(self.features(x, masks))
        return outputs.view(x.shape[0], self.members, x.shape[1], self.num_actions, -1)


class Novelty(nn.Module):
    """How little each action has been tried, from 0 to 1: about 1 / (1 + tries) ** 2.

    Tries are counted for each input that is not zero, so it soon vanishes unless the inputs are sparse.
    """

    NEGLIGIBLE = 1e-3

    def __init__(self, count: int, inputs: int, num_actions: int) -> None:
        super().__init__()
        self.squares = nn.Buffer(torch.full((count, inputs, num_actions), 1e-6))  # of each input, summed over the tries
        self.peak = nn.Buffer(torch.zeros(count))  # the highest novelty in the last batch

    def forward(self, x: Tensor) -> Tensor:
        """The network's input, [N, B, ...], to [N, 1, B, A]."""
        x = x.flatten(2)
        active: Any = x.shape[2]
        if x.is_floating_point():
            x, active = x.square(), x.count_nonzero(2)[..., None].clamp(min=1)
        rarity = matrix_product(x, 1 / self.squares) / active  # the mean of 1 / tries
        return (rarity / (1 + rarity)).square()[:, None]

    def record(self, x: Tensor, actions: Tensor) -> None:
        """One try for each agent: [N, 1, ...] and [N]."""
        x, chosen = x.flatten(1)[..., None], F.one_hot(actions, self.squares.shape[2])[:, None].float()
        if x.is_floating_point():
            self.squares.addcmul_(x.square(), chosen)
        else:
            self.squares.scatter_add_(1, *torch.broadcast_tensors(x, chosen))


# ---- C51's formulas, and those of its variants ----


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
    """For each agent, the largest sum of rewards over any stretch of an episode so far, of either sign.

    Older rewards decay by gamma. That stands in for the largest return, and needs no wait for the episode's end.
    """

    SIGNS = np.array([[1.0], [-1.0]])

    def __init__(self, count: int, gamma: float) -> None:
        self.gamma, self.sums, self.largest = gamma, np.zeros((2, count)), np.full(count, 1e-12)

    def observe(self, reward: np.ndarray, ended: np.ndarray) -> None:
        self.sums = np.maximum(0, self.gamma * self.sums + self.SIGNS * reward)
        self.largest = np.maximum(self.largest, np.maximum(*self.sums))
        self.sums *= ~ended


# ---- Agent ----

DROPOUT_PASSES = 10


class QuickAdam(torch.optim.Adam):
    """torch's Adam, without the checks that add a sixth to so small an update. Any optimiser can take its place."""

    def __init__(self, weights: Iterable[Tensor], lr: float, eps: float) -> None:
        super().__init__(weights, lr, eps=eps, fused=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states = [self.state[weight] for weight in weights]
        if not (states and all(states)) or len(self.param_groups) > 1:  # torch makes the state at a weight's first step
            return super().step()
        means, squares, counts = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        options = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
        options["beta1"], options["beta2"] = group["betas"]
        torch._foreach_add_(counts, 1)
        torch._fused_adam_(weights, [weight.grad for weight in weights], means, squares, [], counts, **options)


class Agent(nn.Module):
    """A stack of agents. They share no weight, statistic or random number, so each learns as it would alone."""

    NOT_SAVED = ("tracked", "target_and_online")  # other names for layers and weights

    def __init__(self, ids: list[str], envs: "Envs", args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.rngs = [np.random.default_rng(seed_of(args, env_id, AGENT_STREAM)) for env_id in ids]
        self.online = Network(envs, self.rngs, args)
        self.prior = Network(envs, self.rngs, args).requires_grad_(False) if args.prior_scale else None
        inputs = max(env.size for env in envs.each) * args.frame_stack
        self.novelty = Novelty(len(ids), inputs, self.online.num_actions) if args.novelty_bonus else None
        tracked = {} if args.spectral_norm is None else tracked_layers(args.spectral_norm, len(self.online.layers))
        if args.divide_by_norm != "nothing" and all(tracked.values()):
            raise UserError("--divide-by-norm needs layers that are only tracked, as in --spectral-norm -2L")
        for number, normalise in tracked.items():
            self.online.layers[number].track(normalise)
        self.tracked = {number - len(self.online.layers): self.online.layers[number] for number in sorted(tracked)}
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.atoms = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms), persistent=False)
        self.unit = nn.Buffer(torch.ones(len(ids)))  # the return that a value of 1 stands for
        self.leader = nn.Buffer(torch.zeros(len(ids), dtype=torch.int64))  # the member that acts in this episode
        self.to(device)  # networks go above this line, and their optimisers below

        self.optimizer = QuickAdam(self.online.parameters(), args.learning_rate, args.adam_eps)
        self.target_and_online = [list(net.state_dict(keep_vars=True).values()) for net in (self.target, self.online)]
        self.loss_of: Callable[..., tuple[Tensor, Tensor, Tensor]] = Agent.loss
        if args.compile:
            torch.compiler.reset()  # a sweep has more shapes than the compiler will keep
            self.loss_of = torch.compile(Agent.loss, mode="reduce-overhead", fullgraph=True)

    def draw(self, *shape: int, device: torch.device | None = None) -> Tensor:
        """Random numbers in [0, 1), [N, *shape]."""
        draws = torch.from_numpy(np.array([rng.random(shape, np.float32) for rng in self.rngs]))
        return send(draws, device or self.device)

    def dropout_masks(self, batch_size: int) -> list[Tensor]:
        """Convolutions drop whole channels."""
        rate, members = self.args.dropout, self.args.ensemble_size
        biases = [layer.bias for layer in self.online.in_order[:-1]] if rate else []
        shapes = [bias.shape[2:] or bias.shape for bias in biases]  # that of an nn.Linear has no G and no B
        return [(self.draw(members, batch_size, *shape).flatten(0, 1) >= rate) / (1 - rate) for shape in shapes]

    def outputs(self, network: Network, x: Tensor, masks: list[Tensor]) -> Tensor:
        """Logits, or for DQN values: [N, M, B, A, Z]."""
        outputs = network.forward(x, masks)
        return outputs if self.prior is None else outputs + self.args.prior_scale * self.prior(x, [])

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.atoms if self.args.agent == "c51" else outputs.squeeze(-1)

    def choose_leaders(self, places: list[int]) -> None:
        for place in places:
            self.leader[place].fill_(int(self.rngs[place].integers(self.args.ensemble_size)))

    @torch.inference_mode()
    def act(self, frames: np.ndarray, explore: bool, chance: float, rngs: Generators) -> np.ndarray:
        """Stacks of frames, [N, K, ...], to actions, [N], which are random with the given chance."""
        network = self.online
        x = network.prepare(send(torch.as_tensor(frames[:, None]), self.device))
        values = self.values(self.outputs(network, x, self.dropout_masks(1) if explore else []))  # [N, M, 1, A]
        if explore and self.novelty:
            values += self.args.novelty_bonus * self.novelty(x)
        if network.members == 1:
            best = values.argmax(3)
        elif explore and self.args.ensemble_policy == "sample":
            best = values.argmax(3).gather(1, self.leader[:, None, None])
        else:
            best = vote(values[:, :, 0])
        actions = best.numpy(force=True).ravel()
        for place, rng in enumerate(rngs):
            if rng.random() < chance:
                actions[place] = rng.integers(network.num_actions)
        if explore and self.novelty:
            self.novelty.record(x, send(torch.from_numpy(actions), self.device))
        return actions

    def augmented(self, obs: Tensor, draws: Tensor) -> Tensor:
        """Shifts the images in replayed stacks, [N, B, K, ...], and leaves any vectors beside them as they are."""
        images, vectors = self.online.unpack(obs)
        images = shift(images, draws, self.args.random_shift)
        return images if vectors is None else torch.cat([images.flatten(3), vectors.view(torch.uint8)], 3)

    def loss(self, batch: StackBatch, masks: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Also returns each transition's error, [N, M, B], and the outputs for its action, [N, M, B, Z]."""
        args, x, next_x = self.args, self.online.prepare(batch.obs), self.online.prepare(batch.next_obs)
        with torch.no_grad():
            next_outputs = self.outputs(self.target, next_x, [])
            chooser = self.outputs(self.online, next_x, []) if args.double_q else next_outputs
            reward, discount = (batch.reward / self.unit[:, None])[:, None, :, None], batch.discount[:, None, :, None]
            next_values = self.values(chooser)
            if self.novelty:  # the bonus is part of the next action's value, so it draws the agent from afar
                self.novelty.peak.copy_((novelty := self.novelty(next_x)).amax((1, 2, 3)))
                next_values = next_values + (bonus := args.novelty_bonus * novelty)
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
        weights = [
            weight for group in self.optimizer.param_groups for weight in group["params"] if weight.requires_grad
        ]
        loss.backward(inputs=weights)
        tracked, before = self.tracked.values(), {}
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
    def priorities(self, batch: StackBatch, errors: Tensor, outputs: Tensor) -> Tensor:
        """[N, B]"""
        if self.args.priority == "loss":
            return errors.mean(1)
        if self.args.dropout:
            x, size = self.online.prepare(batch.obs), batch.action.shape[1]
            passes = [self.outputs(self.online, x, self.dropout_masks(size)) for _ in range(DROPOUT_PASSES)]
            outputs = pick(torch.cat(passes, dim=1), batch.action[:, None])
        return bald(outputs.softmax(-1)) if self.args.priority == "bald" else self.values(outputs).var(1)

    def update(self, replay: StackReplay, agents: Tensor, step: int, number: int) -> dict[str, Tensor]:
        """One step for every agent. Whatever is put into `metrics` is logged."""
        args, size = self.args, self.args.batch_size
        beta = min(1, 0.4 + 0.6 * step / args.priority_beta_steps)
        # A longer return follows old actions, which passed by what is now worth trying.
        one_step = self.novelty.peak > Novelty.NEGLIGIBLE if self.novelty else None
        batch = replay.sample_each(agents, self.draw(size, device=replay.device), beta, one_step)
        if args.random_shift:
            obs, next_obs = (self.augmented(x, self.draw(size, 2)) for x in (batch.obs, batch.next_obs))
            batch = batch._replace(obs=obs, next_obs=next_obs)
        if args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        loss, errors, outputs = self.loss_of(self, batch, self.dropout_masks(size))
        if args.priority != "uniform":
            replay.prioritise(agents, batch.rows, self.priorities(batch, errors, outputs))
        self.descend(loss)
        for group in self.optimizer.param_groups if args.decay_updates else ():
            group["lr"] *= math.sqrt(1 - 1 / (args.decay_updates + number + 1))
        metrics = dict(loss=loss.detach() / (len(self.rngs) * args.ensemble_size))
        metrics |= {} if one_step is None else dict(one_step_share=one_step.float().mean())
        if number % max(1, args.target_network_frequency // args.train_frequency) == 0:
            target, online = self.target_and_online
            with torch.no_grad():
                torch._foreach_copy_(target, online)
        # Cloned, because the next replay of a CUDA graph overwrites its outputs.
        return {f"losses/{name}": value.detach().clone() for name, value in metrics.items()}

    def probe(self, obs: Tensor) -> dict[str, Tensor]:
        """Diagnostics on replayed states, [N, B, K, ...], as means over the stack."""
        x, layers = self.online.prepare(obs), self.online.layers
        if not x.is_floating_point():
            x = torch.zeros(*x.shape[:2], *layers[0].input_shape, device=x.device).scatter_(2, x, 1.0)
        values = self.values(self.outputs(self.online, x.requires_grad_(), [])).mean(1).amax(-1) * self.unit[:, None]
        slopes = torch.autograd.grad(values.sum(), x)[0].flatten(2).norm(dim=2)  # [N, B]
        with torch.no_grad():
            features = self.online.features(x, []).flatten(2)
        metrics = {f"probes/norm_{number}": layer.norm for number, layer in self.tracked.items()}
        metrics |= {"losses/q_values": values, "charts/value_unit": self.unit}
        metrics |= {"probes/jacobian_norm": slopes, "probes/jacobian_norm_max": slopes.amax(1)}
        metrics |= {"probes/feature_rank": effective_rank(features.nan_to_num()).float()}
        return {tag: value.detach().mean() for tag, value in metrics.items()}

    def by_agent(self, tensor: Tensor) -> Tensor:
        return tensor.detach().unflatten(0, (len(self.rngs), -1))

    def keep(self, places: list[int]) -> None:
        """Leave only those agents' rows in every weight, buffer and optimiser."""
        tensors = {*self.state_dict(keep_vars=True).values()}
        for part in State(self).parts.values():
            if isinstance(part, torch.optim.Optimizer):
                tensors |= {moment for moment in leaves(part.state) if isinstance(moment, Tensor) and moment.ndim}
        for tensor in tensors:
            tensor.grad, tensor.data = None, self.by_agent(tensor)[places].flatten(0, 1)
        self.rngs = [self.rngs[place] for place in places]
        self.loss_of = Agent.loss  # or every agent that leaves would cost a compilation

    def select(self, places: list[int]) -> "Agent":
        """Another stack, with copies of those agents."""
        other = copy.deepcopy(self)
        other.keep(places)
        return other

    def take_back(self, other: "Agent", places: list[int]) -> None:
        """Copy the weights of a selection into their places."""
        own = self.state_dict()
        for name, tensor in other.state_dict().items():
            self.by_agent(own[name])[places] = other.by_agent(tensor)


# ---- Training ----

TRAIN_STREAM, EVAL_STREAM, AGENT_STREAM = 0, 1, 2


class Stack:
    """The training state of one experiment. A checkpoint holds every attribute of it, and of what it holds."""

    NOT_SAVED = ("name", "ids", "repeat", "rows_alone", "at_last_exit")  # the last comes back through `keep`

    def __init__(self, name: str, ids: list[str], args: Args, device: torch.device) -> None:
        self.name, self.ids, self.args = name, ids, args
        self.step, self.updates, self.updates_owed, self.loss = 0, 0, 0.0, dict[str, Tensor]()
        self.repeat = ATARI_REPEAT if suite_of(args) == "atari" else 1
        self.envs = Envs(ids, args, TRAIN_STREAM, sticky_chance(args, 0))
        # The agents that still have episodes to play, and their places in `ids`.
        self.live, self.agents = make_agent(ids, self.envs, args, device), np.arange(len(ids))
        self.live.choose_leaders(self.agents.tolist())
        self.at_last_exit: dict[str, Tensor] = {}  # the weights of all the agents, from when one last left
        self.rows_alone = rows_of_one_agent(ids[0], args, device) if len(ids) > 1 else {}
        refuse_shared(self)
        self.range = ReturnRange(len(ids), args.gamma)
        self.replay = make_replay(name, self.envs.frames[:, -1], args, device)

    @property
    def done(self) -> bool:
        return self.step >= self.args.total_timesteps or not len(self.agents)

    @property
    def whole(self) -> Agent:
        """All the agents, to evaluate or to save. Once some have left, it is a copy."""
        if len(self.live.rngs) == len(self.ids):
            return self.live
        whole = self.live.select([0] * len(self.ids))
        whole.load_state_dict(self.at_last_exit)
        if len(self.agents):
            whole.take_back(self.live, self.agents.tolist())
        return whole

    def keep(self, agents: np.ndarray) -> None:
        """Let the other agents leave. When none is left, `live` still has one, which no longer trains."""
        if len(self.ids) > 1 and len(agents) < len(self.agents):
            refuse_shared(self)
            self.at_last_exit = {name: tensor.clone() for name, tensor in self.whole.state_dict().items()}
            self.live.keep(np.searchsorted(self.agents, agents).tolist() or [0])
        self.agents = agents

    def state_dict(self, folder: Path) -> dict[str, Any]:
        """For a stack without a learner."""
        return State(Contents(self)).save(folder) | dict(live_agents=self.agents.tolist())

    def load_state_dict(self, state: dict[str, Any], weights: dict[str, Tensor]) -> None:
        """All but the replay's rows, into a new stack."""
        load_every_weight(self.live, weights)
        self.keep(np.array(state["live_agents"], np.int64))
        State(Contents(self)).load(state, Path())


class Learner:
    """Works through the stacks, one at a time. Its attributes are saved too."""

    NOT_SAVED = ("plan", "stack")  # which is saved through `current`

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.device, self.plan = args, device, plan_stacks(args)
        self.step, self.eval_due, self.best_return, self.score = 0, False, -math.inf, dict[str, float]()
        self.mnist_checksum = mnist_checksum(self.plan, args)
        for index in reversed(range(len(self.plan))):  # a stack that does not fit should not show hours into a sweep
            self.begin(index)

    def begin(self, index: int) -> None:
        if "stack" in vars(self):  # two replays may not fit side by side
            self.stack.envs.close()
            del self.stack, self.current
            torch.cuda.empty_cache()
        name, ids = list(self.plan.items())[index]
        self.stack: Stack = Stack(name, ids, self.args, self.device)
        self.current: Contents = Contents(self.stack)
        self.index = index

    @property
    def agent(self) -> Agent:
        return self.stack.whole

    @property
    def finished(self) -> bool:
        return self.stack.done and not self.eval_due and self.index == len(self.plan) - 1

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        refuse_shared(self.stack)  # an attribute may be first set during training
        state = State(self).save(run_dir / "replay")
        return state | dict(agent=self.agent.state_dict(), live_agents=self.stack.agents.tolist())

    def prune(self, run_dir: Path) -> None:
        State(self).prune(run_dir / "replay")
        if self.stack.replay.older_chunks:  # both checkpoints are of this stack
            for name in list(self.plan)[: self.index]:
                shutil.rmtree(run_dir / "replay" / name, ignore_errors=True)

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        if state.get("mnist_checksum", self.mnist_checksum) != self.mnist_checksum:
            raise UserError(f"{self.args.mnist_dir} has other digits than this run had: give --mnist-dir the same ones")
        self.begin(state["index"])  # afresh, since a damaged checkpoint may have been half loaded
        load_every_weight(self.stack.live, state["agent"])
        self.stack.keep(np.array(state["live_agents"] if "<parts>" in state else state["stack"]["agents"], np.int64))
        State(self).load(upgraded(state, self), run_dir / "replay")
        stack, envs = self.stack, self.stack.envs
        if not (self.finished or envs.each[0].repeated):
            print(NOT_EXACT)
            envs.restart([0], sticky_chance(self.args, stack.step))
            envs.completed.pop()  # it was abandoned, so its return is no result
            stack.replay.start_episodes(envs.frames[:, -1])


def collect(stack: Stack) -> list[int]:
    """Every live agent acts once, and stores what happened. Returns those whose episode ended."""
    args, envs, live, agents = stack.args, stack.envs, stack.live, stack.agents
    actions, mask = np.zeros(len(stack.ids), np.int64), np.ones((len(stack.ids), args.ensemble_size), bool)
    actions[agents] = live.act(envs.frames[agents], True, epsilon(args, stack.step), live.rngs)
    reward, terminal, over = envs.step(agents, actions)
    reward = reward.clip(-1, 1) if args.clip_rewards else reward
    stack.range.observe(reward, terminal)  # values reach past a time limit, so the sums do too
    stack.step += stack.repeat
    if args.mask_probability < 1:
        mask[agents] = [rng.random(args.ensemble_size) < args.mask_probability for rng in live.rngs]

    ended = np.flatnonzero(over).tolist()
    sticky = sticky_chance(args, stack.step) if ended else 0.0
    timed_out = [index for index in ended if not terminal[index]]  # only in Gymnasium, whose stack is one agent
    envs.restart([index for index in ended if terminal[index]], sticky)
    stack.replay.add_steps(
        action=actions, reward=reward, terminated=terminal, obs=envs.frames[:, -1], history=envs.lengths, mask=mask
    )
    if timed_out:
        envs.restart(timed_out, sticky)
        stack.replay.start_episodes(envs.frames[:, -1])
    if ended and args.ensemble_size > 1:
        live.choose_leaders(np.searchsorted(agents, ended).tolist())
    return ended


def learn(stack: Stack) -> None:
    """Make the updates that are due, which may be none."""
    args, live = stack.args, stack.live
    period = 25 * stack.envs.each[0].num_episodes if args.slow_down_every is None else args.slow_down_every
    slowness = 1 + stack.step // period if period else 1
    stack.updates_owed += stack.repeat / (args.train_frequency * slowness) if stack.step >= args.learning_starts else 0
    while stack.updates_owed >= 1:
        if args.adaptive_support:
            live.unit.copy_(send(torch.from_numpy(stack.range.largest[stack.agents]).float(), live.device))
        stack.loss |= live.update(stack.replay, torch.from_numpy(stack.agents), stack.step, stack.updates)
        stack.updates += 1
        stack.updates_owed -= 1


def train_step(learner: Learner, run: "Run") -> None:
    """Act once, learn from replay, and let go of the agents that have played all their episodes."""
    args, stack = learner.args, learner.stack
    with run.timing("collect"):
        ended = collect(stack)
    with run.timing("update"):
        learn(stack)
    learner.step += stack.repeat

    def passed(interval: int) -> bool:
        return interval > 0 and stack.step % interval < stack.repeat

    if passed(args.log_every):
        record_training(stack, run)
    for index in ended:
        env, episodes = stack.envs.each[index], stack.envs.episodes[index]
        if isinstance(env, BsuiteEnv) and env.rows[-1]["episode"] == episodes:
            write_bsuite_csv(run.dir / "bsuite", stack.ids[index], env.rows)
        if episodes == env.num_episodes or (args.stop_when_solved and is_solved(stack.ids[index], env.rows[-1])):
            stack.keep(stack.agents[stack.agents != index])
    if passed(args.keep_every):
        run.keep_weights(f"snapshots/{learner.step}.pt")
    learner.eval_due = passed(args.eval_every) or stack.done


def train(args: Args) -> dict[str, float]:
    """Train, or resume, and return the last evaluation, with the bsuite scores."""
    learner = Learner(args, set_up_torch(args))
    announce(learner)
    with Run(args, learner).open() as run:
        record_task(learner.stack, run)
        while not learner.finished:
            if learner.eval_due:
                record_evaluation(learner, run)
            elif learner.stack.done:
                learner.begin(learner.index + 1)
            else:
                train_step(learner, run)
            run.safe_point()
    learner.stack.envs.close()
    print(f"{describe(learner.step, learner.score)}, files in {run.dir}")
    return learner.score


def play(
    agent: Agent,
    ids: list[str],
    sticky: float,
    video: Path | None,
    each_step: Callable[[], None],
    successes: list[bool | None] | None = None,
) -> list[float]:
    """The returns of greedy episodes, with new environments and random numbers, so that training does not notice.

    Whether each episode succeeded is added to `successes`.
    """
    args, frames, agent = agent.args, [], copy.copy(agent)  # the same weights, and generators of its own
    agent.rngs = [np.random.default_rng(seed_of(args, env_id, EVAL_STREAM)) for env_id in ids]
    with own_random_numbers(args), closing(Envs(ids, args, EVAL_STREAM, sticky)) as envs:
        while len(playing := np.flatnonzero(envs.episodes < args.num_eval_episodes)):
            *_, over = envs.step(playing, agent.act(envs.frames, False, args.eval_epsilon, agent.rngs))
            if video and not envs.completed:
                frames.append(envs.each[0].draw())
            if successes is not None:
                successes += [envs.each[index].succeeded for index in np.flatnonzero(over)]
            envs.restart(np.flatnonzero(over).tolist(), sticky)
            each_step()
    try:
        if video:
            write_video(video, frames, fps=envs.each[0].env.metadata.get("render_fps", 15))
    except OSError:
        each_step()  # Ctrl-C stops ffmpeg too, and the run must still save
        raise
    return [total for total, _ in envs.completed]


def evaluate(
    agent: Agent, ids: list[str], step: int, video: Path, each_step: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Plays at every sticky chance in the schedule. The one that holds at this step gives the main score."""
    args, current = agent.args, sticky_chance(agent.args, step)
    returns, successes = {}, list[bool | None]()
    for chance in sorted(set(sticky_schedule(args).values())):
        if chance == current:
            returns[chance] = play(agent, ids, chance, video if args.capture_video else None, each_step, successes)
        else:
            returns[chance] = play(agent, ids, chance, None, each_step)
    score = summarise(returns[current], successes)
    if len(returns) > 1:
        score |= {f"eval/return_sticky_{chance:g}": float(np.mean(totals)) for chance, totals in returns.items()}
    return score


def evaluation_seed(args: Args, number: int) -> int:
    """Of a Gymnasium episode."""
    return (seed_of(args, args.env_id, EVAL_STREAM) + number) % 2**31


def record_evaluation(learner: Learner, run: "Run") -> None:
    stack, video = learner.stack, run.dir / "videos" / f"{learner.step}.mp4"
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"):
        score = evaluate(learner.agent, stack.ids, stack.step, video, run.safe_point)
        if stack.done and suite(learner.args.env_id) == "bsuite":
            score |= score_bsuite(learner.args, run.dir, list(learner.plan)[: learner.index + 1])
        if has_pictures(stack.envs.each[0]):
            show_observations(stack, run)
    learner.score, learner.eval_due = score, False
    run.log(score)
    tqdm.write(describe(learner.step, score))
    if len(learner.plan) > 1 and stack.done:
        tqdm.write(f"{stack.name} scored {score.get(f'score/{stack.name}', math.nan):.3f}")
        run.keep_weights(f"weights/{stack.name}.pt")
    if len(learner.plan) == 1 and score["eval/episodic_return"] > learner.best_return:
        learner.best_return = score["eval/episodic_return"]
        run.keep_weights("best.pt")


def record_training(stack: Stack, run: "Run") -> None:
    """The probes take evenly spaced states and no random numbers, so logging does not change training."""
    args, live, completed = stack.args, stack.live, stack.envs.completed
    spaced = torch.arange(args.probe_size).expand(len(stack.agents), -1) / args.probe_size
    tensors = stack.loss | live.probe(stack.replay.sample_each(torch.from_numpy(stack.agents), spaced).obs)
    values = {tag: value.item() for tag, value in tensors.items()}
    require_finite(**values)
    values |= {"charts/epsilon": epsilon(args, stack.step), "charts/updates": stack.updates}
    values |= {"charts/sticky_probability": sticky_chance(args, stack.step)}
    if completed:
        total, length = np.mean(completed, axis=0).tolist()
        values |= {"charts/episodic_return": total, "charts/episodic_length": length * stack.repeat}
        completed.clear()
    run.log(values)
    if suite_of(args) == "bsuite":  # its budget is in episodes, so the bar follows the slowest agent's
        share = max(1, stack.envs.episodes.min()) / stack.envs.each[0].num_episodes
        run.bar.total = run.learner.step - stack.step + min(args.total_timesteps, int(stack.step / share))
        run.bar.set_description(stack.name, refresh=False)


# ---- Environments ----

VIDEO_SIZE = 240
FALLBACK_TIME_LIMIT = 10_000
MOST_COMBINATIONS = 4096
ATARI_REPEAT = 4


def suite(env_id: str) -> str:
    patterns = dict(
        minatar="(^|:)MinAtar/",
        minigrid="(^|:)(MiniGrid|BabyAI)-",
        atari="(^|:)ALE/|NoFrameskip",
        gymnasium=r"-v\d+$|:",
    )
    return next((name for name, pattern in patterns.items() if re.search(pattern, env_id)), "bsuite")


def suite_of(args: Args) -> str:
    """Runs from before --obs-keys took `ale_py:ALE/...` for any other Gymnasium id, and their networks expect that."""
    return "gymnasium" if args.obs_keys == OLD_KEYS and ":ALE/" in args.env_id else suite(args.env_id)


def seed_of(args: Args, env_id: str, *stream: int) -> int:
    """It depends on the id, and not on its place in a stack or on the module that registers it."""
    env_id = env_id if args.obs_keys == OLD_KEYS else env_id.rpartition(":")[2]
    return int(np.random.SeedSequence([args.seed, zlib.crc32(env_id.encode()), *stream]).generate_state(1)[0])


def sticky_chance(args: Args, step: int) -> float:
    return [chance for start, chance in sticky_schedule(args).items() if start <= step][-1]


class BsuiteEnv:
    """One id inside bsuite's recorder, with flat observations. `rows` collects the lines of its CSV file."""

    NOT_SAVED = ("env", "layers")
    pixel_range, frame_size, succeeded, repeated = 1, 0, None, True

    def __init__(self, env_id: str, args: Args, stream: int) -> None:
        from bsuite import bsuite, sweep
        from bsuite.utils import datasets, wrappers

        with mock.patch.object(datasets, "load_mnist", lambda: (read_mnist(args.mnist_dir), None)):
            inner = bsuite.load(env_id.split("/")[0], sweep.SETTINGS[env_id])
        self.env, self.rows = wrappers.Logging(inner, logger=self), list[dict[str, float]]()
        self.layers = [self.env, inner, *([inner.raw_env] if hasattr(inner, "raw_env") else [])]
        for depth, layer in enumerate(self.layers):  # most ids have no seed, and some loaders take none
            if "_rng" in vars(layer):
                layer._rng.seed(seed_of(args, env_id, stream, depth))
        self.num_actions, self.num_episodes = inner.action_spec().num_values, sweep.EPISODES[env_id]
        self.args, self.size = args, math.prod(inner.observation_spec().shape)
        self.grid = (self.size,)
        # Passing a one-hot grid of up to 2,500 cells as its index gives the same sums, in a fraction of the time.
        self.one_hot = env_id.startswith("deep_sea")

    def write(self, row: dict[str, Any]) -> None:
        self.rows.append({name: np.asarray(value).item() for name, value in row.items()})

    def observe(self, obs: np.ndarray) -> np.ndarray:
        return obs.ravel().argmax(0, keepdims=True) if self.one_hot else obs.ravel()

    def reset(self, sticky: float) -> np.ndarray:
        return self.observe(self.env.reset().observation)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool]:
        """Returns the observation, the reward, whether the value ends here, and whether the episode does."""
        _, reward, discount, obs = self.env.step(action)
        return self.observe(obs), reward, not discount, not discount

    def state_dict(self) -> dict[str, Any]:
        """bsuite seeds an environment only once, so its generators and counters are saved."""
        layers = [dict[str, Any]() for _ in self.layers]
        for layer, saved in zip(self.layers, layers, strict=True):
            for name, value in vars(layer).items():
                if isinstance(value, np.random.RandomState):
                    saved[name] = [np.asarray(part).tolist() for part in value.get_state()]
                elif name in ("_state", "_context") or isinstance(value, int | float | np.generic):
                    saved[name] = np.asarray(value).tolist()
        return saved_attributes(self) | dict(layers=layers)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state_of(self).load(state, Path())
        for layer, saved in zip(self.layers, state["layers"], strict=True):
            for name, value in saved.items():
                if isinstance(current := vars(layer)[name], np.random.RandomState):
                    current.set_state(tuple(value))
                elif isinstance(value, list):
                    setattr(layer, name, type(current)(*value) if name == "_state" else np.array(value))
                else:
                    setattr(layer, name, value)


class StickyActions(gym.Wrapper):
    """Gymnasium's own wrapper draws from the environment's generator, which MinAtar and Atari do not seed."""

    chance = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.rng, self.last_action = np.random.default_rng([seed or 0, 1]), None
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.last_action is None or self.rng.random() >= self.chance:
            self.last_action = action
        return self.env.step(self.last_action)


class Choices(gym.ActionWrapper):
    """Numbers the actions from 0. Each combination of several axes or buttons is one choice."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space: Any = env.action_space
        if isinstance(space, gym.spaces.Discrete):
            self.counts = [int(space.n)]
        elif isinstance(space, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
            self.counts = np.ravel(getattr(space, "nvec", np.full(space.shape, 2))).tolist()
        else:
            raise UserError(f"C51 needs discrete actions, not {space}: rad_sac.py and dreamer.py take a Box")
        if (count := math.prod(self.counts)) > MOST_COMBINATIONS and len(self.counts) > 1:
            fix = "wrap the environment so that it offers only the useful ones"
            raise UserError(f"{space} has {count:,} combinations, and C51 takes {MOST_COMBINATIONS:,} at most: {fix}")
        self.action_space = gym.spaces.Discrete(count)

    def action(self, action: Any) -> Any:
        space: Any = self.env.action_space
        if isinstance(space, gym.spaces.Discrete):
            return int(space.start) + int(action)
        digits = np.reshape(np.unravel_index(action, self.counts), space.shape)
        return (digits + getattr(space, "start", 0)).astype(space.dtype)


def make_env(args: Args, render: bool) -> gym.Env:
    return wrapped(user_env(replace(args, capture_video=render)), args)


def user_env(args: Args) -> gym.Env:
    """As a trained policy expects it: with its own observations and actions, sticky, and for Atari preprocessed."""
    family, options = suite_of(args), dict[str, float]()
    try:
        if family == "minatar":
            from minatar.gym import register_envs

            if "MinAtar/Breakout-v0" not in gym.registry:
                register_envs()
            options = dict(sticky_action_prob=0.0)
        elif family == "minigrid":
            import minigrid.wrappers  # noqa: F401 (to name the extra, if it is missing)
        elif family == "atari":
            import ale_py
            import cv2  # noqa: F401 (the preprocessing needs it)

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
            options = dict(frameskip=1, repeat_action_probability=0.0)
    except ImportError as error:
        raise UserError(f'{args.env_id} needs {error.name}: pip install -e ".[{family}]"') from error
    with suppress(ValueError, TypeError):  # `open_env` explains what is not JSON
        args = replace(args, env_kwargs=json.dumps(options | json.loads(args.env_kwargs)))
    env = StickyActions(open_env(args, args.image_size * asks_for_pixels(args), cheap=True))
    env.chance = sticky_chance(args, args.total_timesteps)
    if family != "atari":
        return env
    if env.get_wrapper_attr("_frameskip") != 1 or len(env.observation_space.shape or ()) < 2 or asks_for_render(args):
        raise UserError("Atari's preprocessing skips frames and reads the screen: change --env-kwargs or --obs-keys")
    no_ops = 0 if any(sticky_schedule(args).values()) else 30
    return Checked(gym.wrappers.AtariPreprocessing(env, no_ops, ATARI_REPEAT, grayscale_newaxis=True))


def asks_for_render(args: Args) -> bool:
    return RENDER in args.obs_keys.replace(",", " ").split()


def asks_for_pixels(args: Args) -> bool:
    return args.encoder_type == "pixel" or (args.encoder_type == "auto" and asks_for_render(args))


def has_camera(space: gym.Space, keys: str) -> bool:
    """A grid with a side of under 16 is more likely a board."""
    parts: Any = [parts_of(space)[name][1] for name in chosen_sources(space, keys, pixels=False)]
    return any(is_image(part) and sorted(part.shape)[-2] >= 16 for part in parts)


def wrapped(env: gym.Env, args: Args) -> gym.Env:
    """A trained policy applies the observation and action wrappers that are listed here."""
    env, space = Choices(env), env.observation_space
    if suite_of(args) == "atari":
        return Grid(env, "observation", args)
    if asks_for_pixels(args) or (args.encoder_type == "auto" and has_camera(space, args.obs_keys)):
        return Senses(env, args.obs_keys, args.image_size)
    if parts_of(space).keys() == {"image", "direction", "mission"} and args.obs_keys in ("", "image", OLD_KEYS):
        return Grid(env, "image", args, pixel_range=10)  # MiniGrid's view, of small codes
    return Grid(env, "observation", args) if len(space.shape or ()) == 3 else Senses(env, args.obs_keys, 0)


class GymEnv:
    """A Gymnasium environment with `BsuiteEnv`'s methods. An episode's seed and actions are enough to rebuild it."""

    NOT_SAVED = ("env", "repeated")
    one_hot, num_episodes, repeated = False, math.inf, True

    def __init__(self, env_id: str, args: Args, stream: int, env: Any = None) -> None:
        env = env or make_env(args, render=args.capture_video and stream == EVAL_STREAM)
        self.env, self.args, self.seed, self.episode = env, args, seed_of(args, env_id, stream), -1
        senses, shape = layer_of(env, Senses), env.observation_space.shape
        self.num_actions, self.frame_size = int(env.action_space.n), senses.size
        self.grid = (3, senses.size, senses.size) if senses.size and len(shape) == 1 else shape  # less any vectors
        self.size = math.prod(self.grid) + (math.prod(shape) - math.prod(self.grid)) // 4  # which take 4 bytes a number
        self.pixel_range = 255 if senses.size else getattr(senses, "pixel_range", 1)
        self.is_image, self.is_atari = len(self.grid) == 3, hasattr(env.unwrapped, "ale")

    def observe(self, obs: Any) -> np.ndarray:
        self.checksum: int = zlib.crc32(obs.tobytes(), self.checksum)  # tells whether a resume repeated the episode
        return obs

    def reset(self, sticky: float) -> np.ndarray:
        self.episode, self.sticky, self.actions = self.episode + 1, sticky, list[int]()
        layer_of(self.env, StickyActions).chance = sticky
        obs, info = self.env.reset(seed=(self.seed + self.episode) % 2**31)
        self.lives, self.checksum, self.succeeded = info["lives"] if self.is_atari else 0, 0, None
        return self.observe(obs)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool]:
        self.actions.append(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        lives, self.succeeded = info["lives"] if self.is_atari else 0, info.get("succeeded")
        lost_life, self.lives = lives < self.lives, lives
        self.checksum = zlib.crc32(np.float64(reward).tobytes(), self.checksum)
        return self.observe(obs), reward, terminated or lost_life, terminated or truncated

    def draw(self) -> np.ndarray:
        frame = self.env.render()
        scale = max(1, VIDEO_SIZE // max(frame.shape))  # MinAtar gives ten by ten cells
        return frame.repeat(scale, 0).repeat(scale, 1)

    def state_dict(self) -> dict[str, Any]:
        return saved_attributes(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episode = state["episode"] - 1
        self.reset(state["sticky"])
        ended = any(self.step(action)[3] for action in state["actions"])
        self.repeated = not ended and self.checksum == state.get("checksum", self.checksum)
        state_of(self).load(state, Path())


class Envs:
    """An environment for each of N agents. Smaller observations are padded with zeros. Every attribute is saved."""

    NOT_SAVED = ()

    def __init__(self, ids: list[str], args: Args, stream: int, sticky: float) -> None:
        self.args, kind = args, BsuiteEnv if suite_of(args) == "bsuite" else GymEnv
        self.each: list[Any] = [kind(env_id, args, stream) for env_id in ids]
        first = [env.reset(sticky) for env in self.each]
        largest = max(first, key=len)
        self.frames = np.zeros((len(ids), args.frame_stack, *largest.shape), largest.dtype)  # oldest first
        for index, obs in enumerate(first):
            self.frames[index, :, : len(obs)] = obs
        self.lengths, self.episodes = np.zeros((2, len(ids)), np.int32)
        self.returns = np.zeros(len(ids))
        self.completed: list[tuple[float, int]] = []  # the return and length of each episode that has ended

    def step(self, agents: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Steps those agents' environments. The actions and the results are [N]: rewards, terminals and ends."""
        outcomes = [(0.0, False, False)] * len(self.each)
        self.frames[:, :-1] = self.frames[:, 1:]
        newest, chosen = self.frames[:, -1], actions.tolist()
        for index in agents.tolist():
            obs, *outcomes[index] = self.each[index].step(chosen[index])
            newest[index, : len(obs)] = obs
        reward, terminal, over = np.array(outcomes).T
        self.returns += reward
        self.lengths += 1
        return reward, terminal > 0, over > 0

    def restart(self, agents: list[int], sticky: float) -> None:
        for index in agents:
            self.completed.append((float(self.returns[index]), int(self.lengths[index])))
            obs = self.each[index].reset(sticky)
            self.frames[index, :, : len(obs)] = obs
            self.returns[index] = self.lengths[index] = 0
            self.episodes[index] += 1

    def close(self) -> None:
        for env in self.each:
            env.env.close()

    def state_dict(self) -> dict[str, Any]:
        return saved_attributes(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "each" in state:  # format 1
            state = {name: value.numpy() if isinstance(value, Tensor) else value for name, value in state.items()}
            state |= {f"each.{place}": saved for place, saved in enumerate(state["each"])}
        state_of(self).load(state, Path())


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


class Grid(Senses):
    """Observes a board, or Atari's screen, cell for cell and with its own values: [C, H, W]."""

    def __init__(self, env: gym.Env, key: str, args: Args, pixel_range: int = 0) -> None:
        super().__init__(env, key, 0)
        space: Any = self.parts[key][1]
        (first, middle, last), is_old = space.shape, args.obs_keys == OLD_KEYS
        channels_first = not is_old and (first < min(middle, last) or first != middle == last)
        self.axes = (0, 1, 2) if channels_first else (2, 0, 1)
        in_bytes = space.dtype == np.uint8 and (is_old or np.max(getattr(space, "high", 0)) == 255)
        self.pixel_range = pixel_range or (255 if in_bytes else 1)
        dtype: Any = np.float32 if space.dtype.itemsize > 1 else np.int8 if space.dtype == np.int8 else np.uint8
        dtype = np.uint8 if is_old and dtype == np.int8 else dtype
        self.observation_space = gym.Space([space.shape[axis] for axis in self.axes], dtype)
        self.fix = "play the script's user_env(policy.args)" if suite_of(args) == "atari" else "make them agree"

    def observation(self, observation: Any) -> np.ndarray:
        (name,) = self.vectors
        path, space = self.parts[name]
        if not path and np.shape(observation) != space.shape:
            raise UserError(f"{name} has the shape {np.shape(observation)}, and not {space.shape}: {self.fix}")
        return self.read(name, observation).transpose(self.axes).astype(self.observation_space.dtype)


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


# ---- This script's command line: a flag beats a stored run, which beats the preset and the suite's defaults ----

Flags = Args


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(env_id="deep_sea", ensemble_size=10)`."""
    flags, stored = typed_and_stored(flags)
    preset, family = flags.get("preset", Args.preset), suite(flags.get("env_id", Args.env_id))
    defaults = SUITES[family] | PRESETS[preset] | dict(fast=FAST, paper=PAPER).get(preset, {}).get(family, {})
    if flags.keys() & {"v_min", "v_max"} and flags.get("agent") != "dqn":
        defaults["adaptive_support"] = False
    if flags.get("ensemble_size", 1) > 1 or flags.get("prior_scale") or flags.get("dropout"):
        defaults["novelty_bonus"] = 0.0  # or they would get the credit for what it finds
    args = checked(Args(**(stored or defaults) | flags))
    if unused := flags.keys() & without_effect(args):
        print(f"note: {', '.join(map(flag, sorted(unused)))}: no effect with these settings")
    return args


def without_effect(args: Args) -> set[str]:
    only_tracked = all(part.strip().endswith("L") for part in (args.spectral_norm or "L").split(","))
    conditions = {
        ("n_atoms", "v_min", "v_max"): args.agent == "dqn",
        ("lipschitz_k", "leave_smaller"): only_tracked and args.divide_by_norm == "nothing",
        ("priority_exponent", "priority_beta_steps"): args.priority == "uniform",
        ("ensemble_policy",): args.ensemble_size == 1,
        ("image_size",): args.encoder_type == "state" or suite_of(args) in ("bsuite", "atari"),
    }
    return {name for names, idle in conditions.items() if idle for name in names}


def checked(args: Args) -> Args:
    check_bounds(args)
    on_bsuite, uncertain = suite_of(args) == "bsuite", args.ensemble_size > 1 or args.dropout > 0
    problems = {
        "--v-min must be below --v-max": not -math.inf < args.v_min < args.v_max < math.inf,
        "--n-atoms must be at least 2: for one value, use --agent dqn": args.n_atoms < 2,
        "--n-step and --frame-stack must be below --buffer-size": max(args.n_step, args.frame_stack) > args.buffer_size,
        "a geometric decay cannot start or end at 0: use --epsilon-decay linear, or set both --start-e and --end-e": (
            args.epsilon_decay == "geometric" and (args.start_e == 0) != (args.end_e == 0)
        ),
        "--priority bald needs distributions: use --agent c51": args.priority == "bald" and args.agent == "dqn",
        f"--priority {args.priority} needs --ensemble-size or --dropout": (
            args.priority in ("variance", "bald") and not uncertain
        ),
        "sticky actions would change bsuite's tasks: drop --sticky-actions": (
            any(sticky_schedule(args).values()) and on_bsuite
        ),
        "only bsuite's ids count as solved: drop --stop-when-solved": args.stop_when_solved and not on_bsuite,
        "bsuite draws no frames: drop --capture-video": on_bsuite and args.capture_video,
        "bsuite's tasks are fixed: drop --env-kwargs, --max-episode-steps, --obs-keys and --encoder-type": on_bsuite
        and (
            (args.env_kwargs, args.max_episode_steps) != ("{}", 0)
            or args.obs_keys not in ("", OLD_KEYS)
            or args.encoder_type == "pixel"
        ),
    }
    if found := [message for message, applies in problems.items() if applies]:
        raise UserError(found[0])
    return args


def sticky_schedule(args: Args) -> dict[int, float]:
    """The chance of a repeated action, by the step from which it holds."""
    with suppress(ValueError):
        entries = [entry.rpartition(":") for entry in args.sticky_actions.split(",")]
        schedule = dict(sorted((parse_count([step or "0"]), float(chance)) for step, _, chance in entries))
        if len(schedule) == len(entries) and min(schedule) == 0 and all(0 <= p <= 1 for p in schedule.values()):
            return schedule
    raise UserError("--sticky-actions takes a chance from 0 to 1, or a schedule from step 0, as in 0:0.1,2e5:0.5")


def layer_sizes(text: str, pattern: str, usage: str) -> list[list[int]]:
    matches = [re.fullmatch(pattern, part.strip()) for part in text.split(",") if part.strip()]
    sizes = [[int(number) for number in match.groups("1")] if match else [0] for match in matches]
    if any(0 in numbers for numbers in sizes):
        raise UserError(f"cannot read {text!r}: write it as in {usage}")
    if any(max(numbers) > 10**9 for numbers in sizes):
        raise UserError(f"{text!r} is too large: lower {usage.split()[0]}")
    return sizes


def tracked_layers(spec: str, count: int) -> dict[int, bool]:
    """Whether each layer that --spectral-norm names is normalised. An empty string tracks them all."""
    if spec in ("full", "fullL", ""):
        return dict.fromkeys(range(count), spec == "full")
    layers: dict[int, bool] = {}
    for part in spec.split(","):
        match = re.fullmatch(r"(-?\d+)(L?)", part.strip())
        if not match or not -count <= int(match[1]) < count or int(match[1]) % count in layers:
            raise UserError(f"--spectral-norm cannot take {part!r}: name each layer once, from -{count} to -1, or full")
        layers[int(match[1]) % count] = not match[2]
    return layers


# ---- bsuite's ids, data, files and scores ----

FIRST_SCORED_EPISODE = dict(deep_sea_stochastic=100, mnist=9_001, mnist_noise=9_001, mnist_scale=9_001)
MOST_BAD_EPISODES = dict(deep_sea=0.9, deep_sea_stochastic=0.8)  # as a share, in bsuite's `find_solution`


def is_solved(env_id: str, row: Any) -> bool:
    """By a line of its CSV file. A deep sea is scored by the first line that solves it, whatever follows."""
    name = env_id.split("/")[0]
    is_scored = name in MOST_BAD_EPISODES and row["episode"] >= FIRST_SCORED_EPISODE.get(name, 0)
    return is_scored and row["total_bad_episodes"] / row["episode"] < MOST_BAD_EPISODES[name]


def settled_ids(results: Any) -> set[str]:
    """Those whose score is final, from the data frame that bsuite's loader gives."""
    from bsuite.sweep import EPISODES

    rows = ((row["bsuite_id"], row) for row in results.to_dict("records"))
    return {env_id for env_id, row in rows if row["episode"] >= EPISODES[env_id] or is_solved(env_id, row)}


def requested_ids(env_id: str) -> list[str]:
    """The bsuite ids that --env-id names, in bsuite's order."""
    from bsuite.sweep import SWEEP

    wanted = set()
    for part in map(str.strip, env_id.split(",")):
        ids = [name for name in SWEEP if part in ("bsuite", name, name.split("/")[0])]
        if span := re.fullmatch(r"(\w+)/(\d{1,3})-(\d{1,3})", part):
            ids = [f"{span[1]}/{number}" for number in range(int(span[2]), int(span[3]) + 1)]
        if not ids or not set(ids) <= set(SWEEP):
            known = {"bsuite", *SWEEP, *(name.split("/")[0] for name in SWEEP), *gym.registry}
            choices = ", ".join(get_close_matches(part, known)) or "catch/0, catch, bsuite or CartPole-v1"
            raise UserError(f"unknown task {part!r}: try {choices}")
        wanted.update(ids)
    return [name for name in SWEEP if name in wanted]


def plan_stacks(args: Args) -> dict[str, list[str]]:
    """The ids that train together, by experiment. A Gymnasium environment is a stack of one."""
    if suite_of(args) != "bsuite":
        return {"gymnasium": [args.env_id]}
    plan: dict[str, list[str]] = {}
    ids = requested_ids(args.env_id)
    skipped = [name for name in ids if name.startswith("mnist") and not args.mnist_dir]
    for name in (name for name in ids if name not in skipped):
        plan.setdefault(name.split("/")[0], []).append(name)
    fix = "give --mnist-dir a folder that has its files, or that they may be downloaded to"
    if not plan:
        raise UserError(f"{args.env_id} needs MNIST: {fix}")
    if skipped:
        print(f"note: skipping {len(skipped)} MNIST ids, so the score will be partial. To run them, {fix}")
    if any(name.startswith("mnist") for name in plan):
        read_mnist(args.mnist_dir)  # a bad file should not show hours into a sweep
    if len(plan) > 1 and (args.keep_every or args.snapshot):
        raise UserError("snapshots hold one experiment: drop --keep-every and --snapshot, or run one at a time")
    if len(plan) > 1 and stored_settings(args.run_dir):
        check_settings(args, free={"seed", "num_eval_episodes"} if args.eval_only else set())  # it cannot be extended
    return plan


@cache
def read_mnist(folder: str) -> tuple[np.ndarray, np.ndarray]:
    """The training images and labels as bsuite reads them, from idx files that may have been unpacked or renamed."""
    from bsuite.utils import datasets

    def find(kind: str) -> list[Path]:
        return sorted(path for path in Path(folder).expanduser().rglob(f"train-{kind}?idx*") if path.is_file())

    try:
        if not (find("images") and find("labels")):
            datasets.load_mnist(str(Path(folder).expanduser()))
        contents = [find(kind)[0].read_bytes() for kind in ("images", "labels")]
        images, labels = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data for data in contents)
        count = int.from_bytes(images[4:8])
        return np.frombuffer(images[16:], np.int8).reshape(count, 28, 28), np.frombuffer(labels, np.uint8, count, 8)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(
            f"cannot read or download MNIST ({error}): put whole train-images and train-labels idx files in {folder}"
        ) from error


def mnist_checksum(experiments: Iterable[str], args: Args) -> list[int]:
    is_used = args.mnist_dir and any(name.startswith("mnist") for name in experiments)
    return [zlib.crc32(array.tobytes()) for array in read_mnist(args.mnist_dir)] if is_used else []


def write_bsuite_csv(folder: Path, env_id: str, rows: list[dict[str, float]]) -> None:
    from bsuite.logging.csv_logging import BSUITE_PREFIX, SAFE_SEPARATOR

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    write_atomically(folder / f"{BSUITE_PREFIX}{env_id.replace('/', SAFE_SEPARATOR)}.csv", text.getvalue().encode())


def bsuite_scores(results: Any) -> Any:
    """bsuite's own table of scores, a row per experiment, from the data frame that its loader gives."""
    import pandas as pd
    from bsuite.experiments import summary_analysis

    # It cannot score a run that was cut off before the episodes that count.
    last_episode = results.groupby("bsuite_env").episode.transform("max")
    results = results[(last_episode >= results.bsuite_env.map(FIRST_SCORED_EPISODE).fillna(0)).to_numpy()]
    # Its deep_sea analysis calls a method that pandas 2 removed.
    with mock.patch.object(pd.Series, "append", lambda first, second: pd.concat([first, second]), create=True):
        return summary_analysis.bsuite_score(results)


def score_bsuite(args: Args, run_dir: Path, experiments: list[str]) -> dict[str, float]:
    """The scores of these experiments and their mean, from the CSV files of training."""
    from bsuite.logging import csv_load

    if not any((run_dir / "bsuite").glob("*.csv")):
        return {}  # the budget ended before any episode did
    results, _ = csv_load.load_bsuite(str(run_dir / "bsuite"))
    results = results[results.bsuite_env.isin(experiments)]
    if not (scores := {f"score/{row.bsuite_env}": float(row.score) for row in bsuite_scores(results).itertuples()}):
        return {}
    partial = not settled_ids(results).issuperset(requested_ids(args.env_id))
    summary = dict(score=sum(scores.values()) / len(scores), ids=results.bsuite_id.nunique(), partial=partial)
    return scores | {f"bsuite/{name}": float(value) for name, value in summary.items()}


# ---- This script's runs: starting, evaluating, and reading those of earlier releases ----


def describe(step: int, score: dict[str, float]) -> str:
    returns = f"return {score['eval/episodic_return']:.1f} +- {score['eval/episodic_return_std']:.1f}"
    if not (names := [tag.removeprefix("score/") for tag in score if tag.startswith("score/")]):
        success = f", success {score['eval/success_rate']:.0%}" if "eval/success_rate" in score else ""
        return f"step {step}: {returns}{success}"
    total = f"bsuite score {score['bsuite/score']:.3f}{' (partial)' if score['bsuite/partial'] else ''}"
    ids = "1 id" if score["bsuite/ids"] == 1 else f"{score['bsuite/ids']:.0f} ids"
    if len(names) == 1:
        return f"step {step}: {returns}, {total} on {ids} of {names[0]}"
    return f"step {step}: {total} on {ids} of {len(names)} experiments"


def make_agent(ids: list[str], envs: Envs, args: Args, device: torch.device) -> Agent:
    return Agent(ids, envs, args, device)


def make_replay(name: str, first: np.ndarray, args: Args, device: torch.device) -> StackReplay:
    exponent = args.priority_exponent * (args.priority != "uniform")
    options: dict[str, Any] = dict(stack=args.frame_stack, n_step=args.n_step, gamma=args.gamma, device=device)
    options["replay_device"] = args.replay_device
    try:
        replay = StackReplay(args.buffer_size, torch.tensor(first), args.ensemble_size, exponent, **options)
    except ValueError as error:
        raise UserError(f"{error}. Change --buffer-size.") from error
    replay.folder = name
    replay.start_episodes(first)
    return replay


class Contents:
    """A stack's attributes without its methods, since `State` does not look into what has a `state_dict`."""

    NOT_SAVED = Stack.NOT_SAVED
    finished = True  # so that `Stack.load_state_dict` leaves the replay's rows alone

    def __init__(self, stack: Stack) -> None:
        self.__dict__ = vars(stack)


def state_of(owner: Any) -> State:
    """The attributes of an object whose own `state_dict` would keep `State` from looking into it."""
    contents = type("Attributes", (), dict(NOT_SAVED=owner.NOT_SAVED, finished=True))()
    contents.__dict__ = vars(owner)
    return State(contents)


def saved_attributes(owner: Any) -> dict[str, Any]:
    return state_of(owner).save(Path()) | {"<generators>": {}}  # the global ones are the learner's to save


def rows_of_one_agent(env_id: str, args: Args, device: torch.device) -> dict[str, int]:
    """The first dimension of each weight and buffer in a stack of one. What is per agent grows with the stack."""
    with own_random_numbers(args), closing(Envs([env_id], args, TRAIN_STREAM, 0.0)) as envs:
        weights = make_agent([env_id], envs, args, device).state_dict()
    return {name: len(tensor) for name, tensor in weights.items() if tensor.ndim}


def refuse_shared(stack: Stack) -> None:
    """Stops at whatever several agents would share, or that `Agent.keep` could not split when one of them leaves."""
    if len(stack.ids) == 1:
        return
    agent, state, fixes = stack.live, State(stack.live), {}
    for name, tensor in agent.state_dict().items():
        if tensor.shape[:1] != (len(agent.rngs) * stack.rows_alone.get(name, 0),):
            fixes[name] = "use this script's Dense or Conv for a layer, and give any other weight a row for each agent"
    for path, part in state.parts.items():
        if isinstance(part, nn.Module) and part.state_dict():
            fixes[path] = "keep networks in an nn.ModuleList or an nn.ModuleDict"
    for path, (holder, key) in state.data.items():
        if any(getattr(leaf, "ndim", 0) or getattr(leaf, "requires_grad", False) for leaf in leaves(holder[key])):
            fixes[path] = "make it an nn.Buffer with a row for each agent, or for a constant one that is not persistent"
    for prefix, holder in state.holders.items():  # a closure would go on using the rows from before an agent left
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if value is not agent.loss_of and captures_state(value):
                fixes[f"{prefix}{key}"] = "make it a method"
    if fixes:
        name, fix = next(iter(fixes.items()))
        raise UserError(
            f"the {len(stack.ids)} agents of {stack.name} would share {name}: {fix}. Or run one id at a time"
        )


def captures_state(value: Any) -> bool:
    """Whether it is a closure or a partial that holds more than plain values and settings."""
    held = [cell.cell_contents for cell in value.__closure__ or ()] if inspect.isfunction(value) else []
    held += [value.args, value.keywords] if isinstance(value, partial) else []
    return any(not isinstance(leaf, (*PLAIN, Args)) for leaf in leaves(held))


def announce(learner: Learner) -> None:
    args, stack = learner.args, learner.stack
    parameters = sum(parameter.numel() for parameter in stack.live.online.parameters()) // len(stack.ids)
    print(f"{args.agent} on {args.env_id}, preset {args.preset}, seed {args.seed}, device {learner.device}")
    print(f"agents: {sum(map(len, learner.plan.values()))}, with {parameters:,} parameters each in the first stack")
    print(f"replay: {args.buffer_size:,} observations an agent, {stack.replay.nbytes / 1e9:.2f} GB for that stack")
    if args.novelty_bonus or suite_of(args) == "bsuite":  # it is easily taken for the effect of another idea
        print(f"explores with --novelty-bonus {args.novelty_bonus:g}")
    networks = len(stack.ids) * args.ensemble_size
    shared = [name for name, weight in stack.live.online.named_parameters() if weight.shape[:1] != (networks,)]
    if shared and args.ensemble_size > 1:
        print(f"note: the ensemble's members share {shared[0]}. Dense and Conv have weights for each")
    if suite_of(args) == "atari":
        print("sees the screen: 84 x 84 and grey, 0 to 255")
    elif suite_of(args) != "bsuite":
        announce_senses(task := stack.envs.each[0].env)
        if layer_of(task, Grid):
            print("as a grid with channels, rows and columns of", task.observation_space.shape)
    if args.capture_video:  # a missing renderer should not show only at the first evaluation
        make_env(args, render=True).close()
    if args.learning_starts >= args.total_timesteps:
        print("note: the budget ends before --learning-starts, so nothing will be learned")


def is_single(env_id: str) -> bool:
    return suite(env_id) != "bsuite" or len(requested_ids(env_id)) == 1


def spaces_of_task(task: Any, run_dir: Path) -> bytes:
    """`spaces_of`, also for a bsuite id."""
    if isinstance(task, GymEnv):
        return spaces_of(task.env, run_dir)
    observation, action = gym.spaces.Box(-np.inf, np.inf, task.grid), gym.spaces.Discrete(task.num_actions)
    return spaces_of(Checked(StandIn(dict(observation=described(observation), action=described(action)))), run_dir)


def has_pictures(task: Any) -> bool:
    return task.pixel_range == 255 and task.grid[0] in (1, 3)


def record_task(stack: Stack, run: Run) -> None:
    """What a trained policy needs to know of it, and a picture of the agent's first observation."""
    if run.learner.finished or not is_single(stack.args.env_id):
        return
    task, picture = stack.envs.each[0], run.dir / "observation.png"
    write_atomically(run.dir / "spaces.json", spaces_of_task(task, run.dir))
    if has_pictures(task) and not picture.exists():
        image = stack.live.online.unpack(torch.tensor(stack.envs.frames[None]))[0][0, 0, -1]
        write_picture(picture, image.expand(3, -1, -1).permute(1, 2, 0).numpy())


def show_observations(stack: Stack, run: Run) -> None:
    live = stack.live
    with own_random_numbers(stack.args):
        draws = torch.rand(1, 8, 3, device=live.device)
    obs = stack.replay.sample_each(torch.tensor([0]), draws[..., 0]).obs
    images = live.online.unpack(live.augmented(obs, draws[..., 1:]))[0][0, :, -1]
    run.show("agent/augmented_observations", images.expand(-1, 3, -1, -1))


def evaluate_saved(args: Args) -> dict[str, float]:
    device, run_dir, plan = set_up_torch(args), Path(args.run_dir or ""), plan_stacks(args)
    # The agents of a stack, and the files of a sweep, belong to their ids.
    single = is_single(args.env_id) and is_single(stored_settings(args.run_dir).get("env_id", args.env_id))
    task_settings = {"env_id", "env_kwargs", "max_episode_steps"} if single else set()
    check_settings(args, free={"seed", "num_eval_episodes"} | task_settings)
    note_changed_script(run_dir)
    for name, ids in plan.items():
        source = run_dir / "weights" / f"{name}.pt" if len(plan) > 1 else run_dir
        if not source.exists():
            raise UserError(f"{name} has not been trained yet: resume with --run-dir {run_dir}")
        with closing(Envs(ids, args, EVAL_STREAM, 0.0)) as envs:
            spaces_of_task(envs.each[0], run_dir)
            agent, (state, path) = make_agent(ids, envs, args, device), load_saved(source, args.snapshot)
        load_every_weight(agent, state["agent"])
        score = evaluate(agent, ids, state["step"], run_dir / "videos" / f"eval-{state['step']}.mp4")
        append_evaluation(args, path, state["step"], score)
        print(f"{describe(state['step'], score)}, from {path}")
    return score


class Greedy(nn.Module):
    """The part of one agent that decides, for exporting."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, frames: Tensor, vectors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Stacks, [1, K, ...], to the number of the best action, [1], and each action's expected return, [1, A]."""
        agent = self.agent
        x = agent.online.prepare(frames[None], None if vectors is None else vectors[None])
        values = agent.values(agent.outputs(agent.online, x, []))[:, :, 0]  # [1, M, A]
        return vote(values), values.mean(1) * agent.unit


class GreedyPolicy(Policy):
    """Takes a random action with the chance `args.eval_epsilon`, as evaluation does."""

    def __init__(self, agent: Agent, env: gym.Env, env_id: str) -> None:
        self.num_actions, self.first_seed = agent.online.num_actions, seed_of(agent.args, env_id, EVAL_STREAM)
        self.rng = np.random.default_rng(self.first_seed)
        super().__init__(Greedy(agent), env, agent.args, agent.args.frame_stack)
        self.rng = np.random.default_rng(self.first_seed)  # its trial decision has drawn from the first

    def reset(self, seed: int | None = None) -> None:
        """An evaluation has one generator for all its episodes, so only the first one's seed restarts it."""
        super().reset(seed)
        if seed == evaluation_seed(self.args, 0):
            self.rng = np.random.default_rng(self.first_seed)

    def infer(self, *inputs: Tensor) -> np.ndarray:
        self.inputs, best = inputs, self.network(*inputs)[0].item()
        return np.asarray(self.rng.integers(self.num_actions) if self.rng.random() < self.args.eval_epsilon else best)


def load_policy(source: str | Path) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/your-environment.md shows its use."""
    run_dir, args, weights = trained_run(source)
    if not is_single(args.env_id):
        raise UserError(f"{run_dir} has an agent for each id of {args.env_id}: for a policy, train one id alone")
    with own_random_numbers(args):
        if suite_of(args) == "bsuite":
            env_id, path = requested_ids(args.env_id)[0], run_dir / "spaces.json"
            spaces = path.read_bytes() if path.exists() else spaces_of_task(BsuiteEnv(env_id, args, 0), run_dir)
            env: Any = wrapped(StandIn(json.loads(spaces)), args)
        else:
            env_id, env = args.env_id, trained_env(run_dir, args)
        envs: Any = SimpleNamespace(each=[GymEnv(env_id, args, EVAL_STREAM, env)])  # a network needs only its sizes
        agent = make_agent([env_id], envs, args, torch.device("cpu"))
    load_every_weight(agent, weights)
    return GreedyPolicy(agent, env, env_id)


def upgraded(state: dict[str, Any], learner: Learner) -> dict[str, Any]:
    """A checkpoint of format 1, with its entries under today's paths. The stack already has its weights."""
    if "<parts>" in state:
        return state
    old, live = state["stack"], learner.stack.live
    new = {name: old[name] for name in ("step", "updates", "updates_owed", "loss", "envs")}
    new |= {"range.sums": np.array(old["range"][0]), "range.largest": np.array(old["range"][1])}
    new |= {"replay": old["priorities"], "replay files": old["replay"], "live": live.state_dict()}
    if old["agents"]:
        new |= {"live.optimizer": upgraded_adam(old["optimizer"], live.optimizer)}
        new |= {f"live.rngs.{place}": saved for place, saved in enumerate(old["rngs"])}
    else:  # all had left, and their optimiser and generators with them
        new |= {"live.optimizer": live.optimizer.state_dict(), "live.rngs.0": live.rngs[0].bit_generator.state}
    return state | {f"current.{path}": value for path, value in new.items()}


def main(argv: list[str] | None = None) -> None:
    with short_errors():
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        (evaluate_saved if args.eval_only else train)(args)


if __name__ == "__main__":
    main()
