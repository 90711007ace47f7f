"""C51: distributional DQN (Bellemare et al., 2017, https://arxiv.org/abs/1707.06887), with spectral normalisation
(Gogianu et al., 2021, https://arxiv.org/abs/2105.05246), on bsuite (Osband et al., 2020) and Gymnasium.

    python c51_bsuite.py

That scores 0.97 on bsuite's catch/0 in about a minute on one CPU core, and `--env-id bsuite` runs the sweep.
`--preset paper` has the settings of the spectral-norm paper's code. The default preset departs from it in
- its values: rewards are divided by the largest running sum seen, so that one support fits every scale;
- its targets: three steps of reward, and a target network that is copied less often;
- its updates: fewer, and on bsuite ever further apart, at a higher learning rate;
- its input on bsuite: the last two observations.
Both take one power iteration an update, and not one a forward pass, and start every layer from Xavier's weights.
docs/c51_bsuite.md gives the flag and the reason for each, and explains ensembles and spectral normalisation.
"""

import copy
import csv
import ctypes
import gzip
import importlib.metadata
import importlib.util
import io
import json
import math
import os
import platform
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.replay import free_bytes
from common.stack_replay import StackBatch, StackReplay
from common.video import write_video


class UserError(Exception):
    """Something the user can fix. It is shown without a traceback."""


def parse_count(words: list[str]) -> int:
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(Decimal(words[0]))


Count = Annotated[  # an int that may be typed as 1e6
    int, tyro.constructors.PrimitiveConstructorSpec(1, "INT", parse_count, lambda n: type(n) is int, lambda n: [str(n)])
]


@dataclass
class Args:
    """C51 on bsuite or Gymnasium. The defaults shown are the fast preset's, on bsuite."""

    preset: Literal["fast", "paper", "debug"] = "fast"
    """fast learns in minutes on a CPU, paper is the published agent, debug is a smoke test"""
    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = 1
    """the seed of the whole run; -1 draws one"""
    device: str = "auto"
    """auto (CUDA if present), cpu, cuda:N or mps"""
    threads: int = 1
    """torch's CPU threads; 0 leaves the choice to torch"""
    compile: bool = False
    """compile the loss, with CUDA graphs on a GPU"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "solorl"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team"""
    capture_video: bool = False
    """save the first episode of each evaluation as an mp4 file; bsuite draws none"""
    run_dir: str | None = None
    """where the run's files go; a run found there is resumed"""
    work_dir: str = "runs"
    """the folder for new runs, when --run-dir is not given"""
    eval_only: bool = False
    """evaluate the run in --run-dir and change nothing"""
    snapshot: str | None = None
    """with --eval-only: other weights in the run directory, such as best.pt or snapshots/50000.pt"""
    keep_every: Count = 0
    """environment steps between numbered snapshots of the weights; 0 keeps none"""
    checkpoint_seconds: float = 60.0
    """seconds between checkpoints"""

    # Task
    env_id: str = "catch/0"
    """bsuite for the sweep; experiments or ids, as in catch,deep_sea/0-5; or a Gymnasium id with discrete actions"""
    mnist_dir: str | None = None
    """the folder with MNIST's training files, which are downloaded if missing; without it, those ids are skipped"""
    frame_stack: int = 2
    """observations seen at once"""
    random_shift: int = 0
    """shift replayed images by up to this many pixels"""
    sticky_actions: str = "0"
    """the chance that the last action is repeated, or a schedule of step:chance, as in 0:0.1,2e5:0.5; not on bsuite"""
    clip_rewards: bool = False
    """learn from rewards clipped to between -1 and 1"""

    # Schedule, in environment steps of one agent
    total_timesteps: Count = 2_000_000
    """the step budget; a bsuite id stops sooner, after its own number of episodes"""
    learning_starts: Count = 100
    """steps before the first update"""
    train_frequency: Count = 4
    """steps between updates"""
    slow_down_every: Count = 25_000
    """each time this many steps pass, updates get --train-frequency steps further apart; 0 keeps the pace"""
    target_network_frequency: Count = 64
    """steps between copies to the target network; it slows down with the updates"""
    eval_every: Count = 0
    """steps between evaluations, or 0; the last step always has one"""
    log_every: Count = 5_000
    """steps between logs"""
    num_eval_episodes: int = 10
    """episodes per evaluation"""
    probe_size: Count = 256
    """replayed states behind the logged Jacobian norm and feature rank"""

    # Network
    convs: str = ""
    """convolutions for images, as filters x kernel / stride: 32x8/4,64x3"""
    hidden: str = "64,64"
    """the widths of the dense hidden layers"""
    spectral_norm: str | None = None
    """the layers to normalise, as in -2,-3L or full. -1 is the output layer, and L tracks a norm without applying it"""
    lipschitz_k: float = 1.0
    """the norm that a normalised layer gets"""
    leave_smaller: bool = False
    """leave a layer alone while its norm is below --lipschitz-k"""
    divide_by_norm: Literal["nothing", "learning_rate", "gradient"] = "nothing"
    """what the norm of an L layer divides, for that layer's weights"""

    # Learning
    agent: Literal["c51", "dqn"] = "c51"
    """learn a distribution of returns, or only their mean"""
    double_q: bool = False
    """let the online network choose the next action"""
    n_atoms: int = 21
    """points in the distribution's support"""
    v_min: float = -1.0
    """the lowest atom"""
    v_max: float = 1.0
    """the highest atom"""
    adaptive_support: bool = True
    """count values in units of the largest running sum of rewards seen; typing --v-min or --v-max turns it off"""
    gamma: float = 0.99
    """the discount per agent step"""
    n_step: int = 3
    """agent steps of reward in each target"""
    learning_rate: float = 2e-3
    """Adam's learning rate"""
    adam_eps: float = 1e-5
    """Adam's epsilon"""
    batch_size: Count = 32
    """transitions per update and agent"""
    buffer_size: Count = 10_000
    """observations in each agent's replay"""
    priority: Literal["uniform", "loss", "variance", "bald"] = "uniform"
    """what makes a transition likelier to be replayed; variance and bald need an ensemble or dropout"""
    priority_exponent: float = 0.6
    """the power to which priorities are raised"""
    priority_beta_steps: Count = 500_000
    """steps over which the correction for priorities rises from 0.4 to 1"""

    # Exploration
    start_e: float = 1.0
    """the chance of a random action, until --learning-starts"""
    end_e: float = 0.01
    """its last value"""
    exploration_steps: Count = 2_000
    """the step at which it gets there"""
    epsilon_decay: Literal["linear", "geometric"] = "geometric"
    """how it gets there"""
    eval_epsilon: float = 0.0
    """the chance of a random action in evaluation"""
    ensemble_size: int = 1
    """networks per agent"""
    ensemble_policy: Literal["sample", "vote"] = "sample"
    """explore by following one member for an episode, or by majority vote; evaluation always votes"""
    mask_probability: float = 1.0
    """the chance that a member may learn from a given transition"""
    prior_scale: float = 0.0
    """add this much of a fixed random network to each member's output"""
    dropout: float = 0.0
    """the rate of dropout on hidden layers. It stays on while exploring, which is Thompson sampling"""


# fmt: off
PAPER_GAMES = dict(
    n_atoms=51, v_min=-10.0, v_max=10.0, learning_rate=2.5e-4, adam_eps=3.125e-4, epsilon_decay="linear",
    eval_epsilon=0.001, start_e=1.0, end_e=0.01,
)
SUITES: dict[str, dict[str, Any]] = {
    "bsuite": {},
    "gymnasium": dict(total_timesteps=100_000, eval_every=10_000, slow_down_every=0, frame_stack=1),
    "minatar": dict(
        total_timesteps=500_000, eval_every=100_000, slow_down_every=0, convs="16x3", hidden="128", frame_stack=1,
        sticky_actions="0.1", buffer_size=100_000, learning_starts=5_000, exploration_steps=100_000,
        train_frequency=16, target_network_frequency=1_000, learning_rate=1e-3, adam_eps=3.125e-4, eval_epsilon=0.001,
    ),
    "minigrid": dict(
        total_timesteps=200_000, eval_every=20_000, slow_down_every=0, convs="16x3,16x2,16x2", hidden="64",
        buffer_size=100_000, learning_starts=1_000, exploration_steps=50_000, learning_rate=1e-3, adam_eps=1e-4,
        eval_epsilon=0.01, frame_stack=1,
    ),
    "atari": PAPER_GAMES | dict(  # an agent step is four environment steps
        total_timesteps=4_000_000, eval_every=1_000_000, slow_down_every=0, convs="32x8/4,64x4/2,64x3", hidden="512",
        frame_stack=4, clip_rewards=True, adaptive_support=False, buffer_size=100_000, learning_starts=80_000,
        exploration_steps=1_000_000, train_frequency=16, target_network_frequency=8_000, log_every=20_000,
    ),
}
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(adaptive_support=False, n_step=1, slow_down_every=0, train_frequency=1, threads=0),
    "debug": dict(
        total_timesteps=1200, learning_starts=200, train_frequency=2, eval_every=600, log_every=200, hidden="16,16",
        num_eval_episodes=1, batch_size=8, buffer_size=1000, probe_size=32,
    ),
}
PAPER: dict[str, dict[str, Any]] = {
    "bsuite": dict(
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
MAY_BE_ZERO = {
    "seed", "threads", "keep_every", "checkpoint_seconds", "random_shift", "learning_starts", "slow_down_every",
    "eval_every", "gamma", "learning_rate", "start_e", "end_e", "exploration_steps", "eval_epsilon", "prior_scale",
    "dropout",
}
# fmt: on


# ---- Command line: a flag beats the preset, whose values may differ by suite ----


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_flags(argv: list[str]) -> dict[str, Any]:
    """The flags that were typed, and only those."""
    names = {word[2:].split("=")[0].replace("-", "_").removeprefix("no_") for word in argv if word.startswith("--")}
    return {name: value for name, value in vars(tyro.cli(Args, args=argv)).items() if name in names}


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(env_id="deep_sea", ensemble_size=10)`."""
    flags = {name: value for name, value in flags.items() if value is not None}
    stored, eval_only = stored_settings(flags.get("run_dir")), flags.get("eval_only")
    if eval_only and not stored:
        raise UserError("--eval-only needs a --run-dir that holds a run")
    if flags.get("seed", -1) == -1:
        flags["seed"] = stored.get("seed", secrets.randbelow(1_000_000) if "seed" in flags else Args.seed)

    # A command that describes no experiment takes the stored one. Any other must describe it in full.
    if stored and (eval_only or flags.keys() <= MAY_CHANGE | {"seed", "total_timesteps"}):
        if eval_only:
            stored.update(device="auto", compile=False, track=False, capture_video=False)
        return checked(Args(**stored | flags))
    preset, family = flags.get("preset", Args.preset), suite(flags.get("env_id", Args.env_id))
    defaults = SUITES[family] | PRESETS[preset] | (PAPER.get(family, {}) if preset == "paper" else {})
    if flags.keys() & {"v_min", "v_max"} and flags.get("agent") != "dqn":
        defaults["adaptive_support"] = False
    args = checked(Args(**defaults | flags))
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
    }
    return {name for names, idle in conditions.items() if idle for name in names}


def checked(args: Args) -> Args:
    for name, value in vars(args).items():
        if type(value) not in (int, float) or name in ("v_min", "v_max"):
            continue
        if not (0 < value < math.inf or (value == 0 and name in MAY_BE_ZERO)):
            raise UserError(
                f"{flag(name)} must be {'zero or more' if name in MAY_BE_ZERO else 'positive'}, not {value}"
            )
        if name.endswith(("gamma", "_e", "_epsilon", "_probability", "_exponent")) and value > 1:
            raise UserError(f"{flag(name)} must lie between 0 and 1, not {value}")
    on_bsuite, uncertain = suite(args.env_id) == "bsuite", args.ensemble_size > 1 or args.dropout > 0
    problems = {
        "--v-min must be below --v-max": not -math.inf < args.v_min < args.v_max < math.inf,
        "--n-atoms must be at least 2: for one value, use --agent dqn": args.n_atoms < 2,
        "--dropout must be below 1": args.dropout >= 1,
        "--n-step and --frame-stack must be below --buffer-size": max(args.n_step, args.frame_stack) > args.buffer_size,
        "a geometric decay cannot start or end at 0: use --epsilon-decay linear, or set both --start-e and --end-e": (
            args.epsilon_decay == "geometric" and (args.start_e == 0) != (args.end_e == 0)
        ),
        "--snapshot goes with --eval-only": args.snapshot and not args.eval_only,
        "--priority bald needs distributions: use --agent c51": args.priority == "bald" and args.agent == "dqn",
        f"--priority {args.priority} needs --ensemble-size or --dropout": (
            args.priority in ("variance", "bald") and not uncertain
        ),
        "sticky actions would change bsuite's tasks: drop --sticky-actions": (
            any(sticky_schedule(args).values()) and on_bsuite
        ),
        "bsuite draws no frames: drop --capture-video": on_bsuite and args.capture_video,
    }
    for message in (message for message, applies in problems.items() if applies):
        raise UserError(message)
    return args


def sticky_schedule(args: Args) -> dict[int, float]:
    """The chance of a repeated action, by the step from which it holds."""
    with suppress(ValueError):
        entries = [entry.rpartition(":") for entry in args.sticky_actions.split(",")]
        schedule = dict(sorted((parse_count([step or "0"]), float(chance)) for step, _, chance in entries))
        if len(schedule) == len(entries) and min(schedule) == 0 and all(0 <= p <= 1 for p in schedule.values()):
            return schedule
    raise UserError("--sticky-actions takes a chance from 0 to 1, or a schedule from step 0, as in 0:0.1,2e5:0.5")


def sticky_chance(args: Args, step: int) -> float:
    return [chance for start, chance in sticky_schedule(args).items() if start <= step][-1]


def epsilon(args: Args, step: int) -> float:
    progress = min(1, max(0, step - args.learning_starts) / max(1, args.exploration_steps - args.learning_starts))
    if args.epsilon_decay == "geometric":
        return args.start_e ** (1 - progress) * args.end_e**progress
    return args.start_e + progress * (args.end_e - args.start_e)


# ---- Environments ----

TRAIN_STREAM, EVAL_STREAM, AGENT_STREAM = 0, 1, 2
FALLBACK_TIME_LIMIT = 10_000
ATARI_REPEAT = 4
FIRST_SCORED_EPISODE = dict(deep_sea_stochastic=100, mnist=9_001, mnist_noise=9_001, mnist_scale=9_001)


def suite(env_id: str) -> str:
    patterns = dict(minatar="^MinAtar/", minigrid="^MiniGrid-", atari="^ALE/|NoFrameskip", gymnasium=r"-v\d+$|:")
    return next((name for name, pattern in patterns.items() if re.search(pattern, env_id)), "bsuite")


def seed_of(args: Args, env_id: str, *stream: int) -> int:
    """It depends on the id, and not on its place in a stack."""
    return int(np.random.SeedSequence([args.seed, zlib.crc32(env_id.encode()), *stream]).generate_state(1)[0])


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
    if suite(args.env_id) != "bsuite":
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


class BsuiteEnv:
    """One id inside bsuite's recorder, with flat observations. `rows` collects the lines of its CSV file."""

    pixel_range = 1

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
        self.size = math.prod(inner.observation_spec().shape)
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
        return dict(layers=layers, rows=self.rows)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]
        for layer, saved in zip(self.layers, state["layers"], strict=True):
            for name, value in saved.items():
                if isinstance(current := vars(layer)[name], np.random.RandomState):
                    current.set_state(tuple(value))
                elif isinstance(value, list):
                    setattr(layer, name, type(current)(*value) if name == "_state" else np.array(value))
                else:
                    setattr(layer, name, value)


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


def make_env(args: Args, render: bool) -> gym.Env:
    family = suite(args.env_id)
    options: dict[str, Any] = dict(render_mode="rgb_array") if render else {}
    try:
        if family == "minatar":
            from minatar.gym import register_envs

            if "MinAtar/Breakout-v0" not in gym.registry:
                register_envs()
            options |= dict(sticky_action_prob=0.0)
        elif family == "minigrid":
            from minigrid.wrappers import ImgObsWrapper
        elif family == "atari":
            import ale_py
            import cv2  # noqa: F401 (the preprocessing needs it)

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
            options |= dict(frameskip=1, repeat_action_probability=0.0)
    except ImportError as error:
        raise UserError(f'{args.env_id} needs {error.name}: pip install -e ".[{family}]"') from error
    try:
        if render and "rgb_array" not in gym.make(args.env_id).metadata.get("render_modes", ()):
            raise UserError(f"{args.env_id} draws no frames: drop --capture-video")
        env: gym.Env = StickyActions(gym.make(args.env_id, disable_env_checker=True, **options))
        if render:
            env.reset(seed=0)
            env.render()  # a missing graphics package shows only now
    except (gym.error.Error, ImportError, ValueError) as error:
        raise UserError(f"cannot make {args.env_id}: {error}") from error
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise UserError(
            f"C51 needs discrete actions, but {args.env_id} has {env.action_space}: choose another --env-id"
        )
    if family == "atari":  # which has its own limit of 108,000 frames
        no_ops = 0 if any(sticky_schedule(args).values()) else 30
        return gym.wrappers.AtariPreprocessing(env, no_ops, ATARI_REPEAT, grayscale_newaxis=True)
    env = ImgObsWrapper(env) if family == "minigrid" else env
    if not env.observation_space.is_np_flattenable:
        raise UserError(f"{args.env_id} has observations of no fixed size: choose another --env-id")
    return env if env.spec and env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, FALLBACK_TIME_LIMIT)


class GymEnv:
    """A Gymnasium environment with `BsuiteEnv`'s methods. An episode's seed and actions are enough to rebuild it."""

    one_hot, num_episodes = False, math.inf

    def __init__(self, env_id: str, args: Args, stream: int) -> None:
        env: Any = make_env(args, render=args.capture_video and stream == EVAL_STREAM)
        self.env, self.seed, self.episode = env, seed_of(args, env_id, stream), -1
        space = env.observation_space
        self.is_image = len(space.shape or ()) == 3
        self.num_actions, self.size = int(env.action_space.n), gym.spaces.flatdim(space)
        in_bytes = self.is_image and space.dtype == np.uint8
        self.pixel_range = 10 if suite(env_id) == "minigrid" else 255 if in_bytes else 1  # MiniGrid's are small codes

    def observe(self, obs: Any) -> np.ndarray:
        if self.is_image:
            return obs.transpose(2, 0, 1).astype(np.uint8 if obs.itemsize == 1 else np.float32)
        return np.asarray(gym.spaces.flatten(self.env.observation_space, obs), np.float32)

    def reset(self, sticky: float) -> np.ndarray:
        self.episode, self.sticky, self.actions = self.episode + 1, sticky, list[int]()
        self.env.set_wrapper_attr("chance", sticky)
        obs, info = self.env.reset(seed=(self.seed + self.episode) % 2**31)
        self.lives = info.get("lives", 0)
        return self.observe(obs)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool]:
        self.actions.append(action)
        obs, reward, terminated, truncated, info = self.env.step(int(self.env.action_space.start) + action)
        lost_life, self.lives = info.get("lives", 0) < self.lives, info.get("lives", 0)
        return self.observe(obs), reward, terminated or lost_life, terminated or truncated

    def draw(self) -> np.ndarray:
        frame = self.env.render()
        # MinAtar gives ten by ten cells, with colours from 0 to 1.
        return frame if frame.dtype == np.uint8 else (255 * frame).astype(np.uint8).repeat(24, 0).repeat(24, 1)

    def state_dict(self) -> dict[str, Any]:
        return dict(episode=self.episode, sticky=self.sticky, actions=self.actions)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episode = state["episode"] - 1
        self.reset(state["sticky"])
        for action in state["actions"]:
            self.step(action)


class Envs:
    """An environment for each of N agents. Smaller observations are padded with zeros."""

    ARRAYS = ("frames", "lengths", "returns", "episodes")

    def __init__(self, ids: list[str], args: Args, stream: int, sticky: float) -> None:
        kind = BsuiteEnv if suite(args.env_id) == "bsuite" else GymEnv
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
        arrays = {name: torch.tensor(getattr(self, name)) for name in self.ARRAYS}
        return arrays | dict(each=[env.state_dict() for env in self.each], completed=self.completed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name].numpy() for name in self.ARRAYS}, completed=state["completed"])
        for env, saved in zip(self.each, state["each"], strict=True):
            env.load_state_dict(saved)


# ---- Networks ----
# N agents with M ensemble members each make G = N * M independent networks, which run as one. Activations are
# [G, B, ...]. A is the number of actions, and Z the number of atoms, which is 1 for DQN.

Generators = list[np.random.Generator]


def xavier(rngs: Generators, members: int, inputs: list[int], outputs: int, taps: int = 1) -> Tensor:
    """[G, inputs, outputs * taps], each agent's from its own generator. The weights of padding are zero."""
    weights = torch.zeros(len(rngs), members, max(inputs), outputs * taps)
    for weight, rng, size in zip(weights, rngs, inputs, strict=True):
        bound = math.sqrt(6 / ((size + outputs) * taps))
        weight[:, :size] = torch.from_numpy(rng.uniform(-bound, bound, (members, size, outputs * taps)))
    return weights.flatten(0, 1)


def per_network(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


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
        if x.is_floating_point():
            return x.bmm(self.weight)
        # Indices of ones, [G, B, K], pick rows.
        count, rows, _ = self.weight.shape
        offsets = torch.arange(0, count * rows, rows, device=x.device)
        return F.embedding(x + per_network(offsets, x), self.weight.flatten(0, 1)).sum(2)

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


def layer_sizes(text: str, pattern: str, usage: str) -> list[list[int]]:
    matches = [re.fullmatch(pattern, part.strip()) for part in text.split(",") if part.strip()]
    sizes = [[int(number) for number in match.groups("1")] if match else [0] for match in matches]
    if any(0 in numbers for numbers in sizes):
        raise UserError(f"cannot read {text!r}: write it as in {usage}")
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


class Network(nn.Module):
    def __init__(self, envs: Envs, rngs: Generators, args: Args) -> None:
        super().__init__()
        self.members, self.is_image = args.ensemble_size, envs.frames.ndim == 5
        self.pixel_range, self.num_actions = envs.each[0].pixel_range, envs.each[0].num_actions
        if not self.is_image and (args.convs or args.random_shift):
            raise UserError(f"{args.env_id} does not give images: drop --convs and --random-shift")
        layers: list[Any] = []
        inputs = [env.size * args.frame_stack for env in envs.each]  # the only sizes that differ between agents
        shape = (args.frame_stack * envs.frames.shape[2], *envs.frames.shape[3:])
        for filters, kernel, stride in layer_sizes(args.convs, r"(\d+)x(\d+)(?:/(\d+))?", "--convs 32x8/4,64x3"):
            if kernel > min(shape[1:]):
                raise UserError(f"a kernel of {kernel} does not fit on {shape[1]} x {shape[2]} cells: change --convs")
            weight = xavier(rngs, self.members, [filters] * len(rngs), shape[0], taps=kernel**2)
            output_shape = (filters, *((side - kernel) // stride + 1 for side in shape[1:]))
            layers.append(Conv(weight.unflatten(2, (-1, kernel, kernel)), shape, output_shape, args))
            layers[-1].stride, shape, inputs = stride, output_shape, [math.prod(output_shape)] * len(rngs)
        outputs = self.num_actions * (args.n_atoms if args.agent == "c51" else 1)
        for (width,) in [*layer_sizes(args.hidden, r"(\d+)", "--hidden 64,64"), [outputs]]:
            layers.append(Dense(xavier(rngs, self.members, inputs, width), (max(inputs),), (width,), args))
            inputs = [width] * len(rngs)
        self.layers: Any = nn.ModuleList(layers)
        self.in_order = tuple(layers)  # on networks this small, going through a ModuleList costs as much as a layer

    def prepare(self, obs: Tensor) -> Tensor:
        """Stacks of frames, [N, B, K, ...], to the first layer's input, [N, B, ...]."""
        if self.is_image:
            return obs.flatten(2, 3) / self.pixel_range
        if obs.is_floating_point():
            return obs.mT.flatten(2)  # frames vary fastest, which leaves all the padding at the end
        return obs[..., 0] * obs.shape[2] + torch.arange(obs.shape[2], device=obs.device)

    def features(self, x: Tensor, masks: list[Tensor]) -> Tensor:
        """The last hidden layer, [G, B, ...]. There is a dropout mask for each hidden layer, or none at all."""
        x = x.repeat_interleave(self.members, 0) if self.members > 1 else x
        for number, layer in enumerate(self.in_order[:-1]):
            x = layer.forward(x).relu()
            x = x * masks[number] if masks else x
        return x

    def forward(self, x: Tensor, masks: list[Tensor]) -> Tensor:
        """[N, M, B, A, Z]"""
        outputs = self.in_order[-1].forward(self.features(x, masks))
        return outputs.view(x.shape[0], self.members, x.shape[1], self.num_actions, -1)


# ---- C51 ----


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
    values = torch.linalg.svdvals(features)
    return (values.cumsum(-1) - values < 0.99 * values.sum(-1, keepdim=True)).sum(-1)


def shift(images: Tensor, draws: Tensor, most: int) -> Tensor:
    """Moves each stack, [N, B, K, C, H, W], and repeats its border. The draws are [N, B, 2], in [0, 1)."""
    offsets = (draws * (2 * most + 1)).long() - most
    for axis, offset in zip((4, 5), offsets.unbind(-1), strict=True):
        side = images.shape[axis]
        source = (offset[..., None] + torch.arange(side, device=images.device)).clamp(0, side - 1)
        images = images.take_along_dim(source[:, :, None, None].unsqueeze(9 - axis), axis)
    return images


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


class Adam:
    """torch's fused kernel, called directly: on small networks, torch.optim's bookkeeping outlasts the step itself."""

    def __init__(self, weights: Iterable[Tensor], learning_rate: float, beta: float = 0.9, eps: float = 1e-8) -> None:
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.means, self.squares = ([torch.zeros_like(weight) for weight in self.weights] for _ in range(2))
        self.count = self.weights[0].new_zeros(())
        self.options: dict[str, Any] = dict(lr=learning_rate, beta1=beta, beta2=0.999, eps=eps, weight_decay=0.0)
        self.options.update(amsgrad=False, maximize=False)

    @torch.no_grad()
    def step(self, gradients: Iterable[Tensor]) -> None:
        laid_out = [gradient.contiguous() for gradient in gradients]  # the kernel ignores strides
        counts = [self.count.add_(1)] * len(laid_out)
        torch._fused_adam_(self.weights, laid_out, self.means, self.squares, [], counts, **self.options)

    def state_dict(self) -> dict[str, Any]:
        return dict(tensors=[self.count, *self.means, *self.squares])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tensor, saved in zip(self.state_dict()["tensors"], state["tensors"], strict=True):
            tensor.copy_(saved)


DROPOUT_PASSES = 10


class Agent(nn.Module):
    """A stack of agents. They share no weight, statistic or random number, so each learns as it would alone."""

    def __init__(self, ids: list[str], envs: Envs, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.rngs = [np.random.default_rng(seed_of(args, env_id, AGENT_STREAM)) for env_id in ids]
        self.online = Network(envs, self.rngs, args)
        self.prior = Network(envs, self.rngs, args).requires_grad_(False) if args.prior_scale else None
        tracked = {} if args.spectral_norm is None else tracked_layers(args.spectral_norm, len(self.online.layers))
        if args.divide_by_norm != "nothing" and all(tracked.values()):
            raise UserError("--divide-by-norm needs layers that are only tracked, as in --spectral-norm -2L")
        for number, normalise in tracked.items():
            self.online.layers[number].track(normalise)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.atoms = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms), persistent=False)
        self.unit = nn.Buffer(torch.ones(len(ids)))  # the return that a value of 1 stands for
        self.leader = nn.Buffer(torch.zeros(len(ids), dtype=torch.int64))  # the member that acts in this episode
        self.to(device)
        self.optimizer = Adam(self.online.parameters(), args.learning_rate, eps=args.adam_eps)
        self.target_and_online = [list(net.state_dict(keep_vars=True).values()) for net in (self.target, self.online)]
        self.loss_of: Callable[..., tuple[Tensor, Tensor, Tensor]] = Agent.loss
        if args.compile:
            torch.compiler.reset()  # a sweep has more shapes than the compiler will keep
            self.loss_of = torch.compile(Agent.loss, mode="reduce-overhead", fullgraph=True)

    def by_agent(self, tensor: Tensor) -> Tensor:
        return tensor.detach().unflatten(0, (len(self.rngs), -1))

    def select(self, places: list[int]) -> "Agent":
        """A smaller stack, with copies of those agents."""
        other = copy.deepcopy(self)
        for tensor in [*other.state_dict(keep_vars=True).values(), *other.optimizer.means, *other.optimizer.squares]:
            tensor.data = self.by_agent(tensor)[places].flatten(0, 1)
        other.rngs = [other.rngs[place] for place in places]
        if len(places) < len(self.rngs):
            other.loss_of = Agent.loss  # or every agent that leaves would cost a compilation
        return other

    def take_back(self, other: "Agent", places: list[int]) -> None:
        """Copy the weights of a selection into their places."""
        for name, tensor in other.state_dict().items() if places else ():
            self.by_agent(self.state_dict()[name])[places] = other.by_agent(tensor)

    def draw(self, *shape: int) -> Tensor:
        """Random numbers in [0, 1), [N, *shape]."""
        return torch.from_numpy(np.array([rng.random(shape, np.float32) for rng in self.rngs])).to(self.device)

    def dropout_masks(self, batch_size: int) -> list[Tensor]:
        """Convolutions drop whole channels."""
        rate, members = self.args.dropout, self.args.ensemble_size
        shapes = [layer.bias.shape[2:] for layer in self.online.in_order[:-1]] if rate else []
        return [(self.draw(members, batch_size, *shape).flatten(0, 1) >= rate) / (1 - rate) for shape in shapes]

    def outputs(self, network: Network, x: Tensor, masks: list[Tensor]) -> Tensor:
        """Logits, or for DQN values: [N, M, B, A, Z]."""
        outputs = network.forward(x, masks)
        return outputs if self.prior is None else outputs + self.args.prior_scale * self.prior(x, [])

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.atoms if self.args.agent == "c51" else outputs.squeeze(-1)

    def choose_leaders(self, places: list[int]) -> None:
        for place in places:
            self.leader[place] = int(self.rngs[place].integers(self.args.ensemble_size))

    @torch.inference_mode()
    def act(self, frames: np.ndarray, explore: bool, chance: float, rngs: Generators) -> np.ndarray:
        """Stacks of frames, [N, K, ...], to actions, [N], which are random with the given chance."""
        network = self.online
        x = network.prepare(torch.as_tensor(frames[:, None], device=self.device))
        values = self.values(self.outputs(network, x, self.dropout_masks(1) if explore else []))  # [N, M, 1, A]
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
        return actions

    def loss(self, batch: StackBatch, masks: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Also returns each transition's error, [N, M, B], and the outputs for its action, [N, M, B, Z]."""
        args, x, next_x = self.args, self.online.prepare(batch.obs), self.online.prepare(batch.next_obs)
        with torch.no_grad():
            next_outputs = self.outputs(self.target, next_x, [])
            chooser = self.outputs(self.online, next_x, []) if args.double_q else next_outputs
            next_outputs = pick(next_outputs, self.values(chooser).argmax(-1))
            reward, discount = (batch.reward / self.unit[:, None])[:, None, :, None], batch.discount[:, None, :, None]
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
        weights = self.optimizer.weights
        gradients = dict(zip(weights, torch.autograd.grad(loss, weights), strict=True))
        tracked, division = [layer for layer in self.online.in_order if layer.tracked], self.args.divide_by_norm
        divided = [layer for layer in tracked if not layer.normalised]
        for layer in divided if division == "gradient" else ():
            gradients[layer.weight] /= per_network(layer.excess(layer.norm), layer.weight)
        before = {layer: layer.weight.detach().clone() for layer in divided if division == "learning_rate"}
        self.optimizer.step(gradients.values())
        for layer, weight in before.items():  # Adam has one rate for all networks, so part of each step is undone
            layer.weight.data.lerp_(weight, per_network(1 - 1 / layer.excess(layer.norm).clamp(min=1), weight))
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
        args, size = self.args, self.args.batch_size
        batch = replay.sample_each(agents, self.draw(size), beta=min(1, 0.4 + 0.6 * step / args.priority_beta_steps))
        if args.random_shift:
            obs, next_obs = (shift(x, self.draw(size, 2), args.random_shift) for x in (batch.obs, batch.next_obs))
            batch = batch._replace(obs=obs, next_obs=next_obs)
        if args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        loss, errors, outputs = self.loss_of(self, batch, self.dropout_masks(size))
        if args.priority != "uniform":
            replay.prioritise(agents, batch.rows, self.priorities(batch, errors, outputs))
        self.descend(loss)
        if number % max(1, args.target_network_frequency // args.train_frequency) == 0:
            target, online = self.target_and_online
            with torch.no_grad():
                torch._foreach_copy_(target, online)
        return {"losses/loss": loss.detach() / (len(self.rngs) * args.ensemble_size)}

    def probe(self, obs: Tensor) -> dict[str, Tensor]:
        """Diagnostics on replayed states, [N, B, K, ...], as means over the stack."""
        x, layers = self.online.prepare(obs), self.online.layers
        if not x.is_floating_point():
            x = torch.zeros(*x.shape[:2], *layers[0].input_shape, device=x.device).scatter_(2, x, 1.0)
        values = self.values(self.outputs(self.online, x.requires_grad_(), [])).mean(1).amax(-1) * self.unit[:, None]
        slopes = torch.autograd.grad(values.sum(), x)[0].flatten(2).norm(dim=2)  # [N, B]
        with torch.no_grad():
            features = self.online.features(x, []).flatten(2)
        metrics = {f"probes/norm_{n - len(layers)}": layer.norm for n, layer in enumerate(layers) if layer.tracked}
        metrics |= {"losses/q_values": values, "charts/value_unit": self.unit}
        metrics |= {"probes/jacobian_norm": slopes, "probes/jacobian_norm_max": slopes.amax(1)}
        metrics |= {"probes/feature_rank": effective_rank(features.nan_to_num()).float()}
        return {tag: value.detach().mean() for tag, value in metrics.items()}


# ---- Run bookkeeping: the same text in every script ----

FORMAT = 1
MAY_CHANGE = {"run_dir", "work_dir", "eval_only", "snapshot", "device", "threads", "compile", "capture_video"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity", "checkpoint_seconds", "keep_every"}
CHECKPOINTS = ("checkpoint.pt", "checkpoint.previous.pt")


def set_up_torch(args: Args) -> torch.device:
    if args.seed >= 2**63 or args.threads >= 2**15:
        raise UserError("--seed must be below 2 ** 63, and --threads below 2 ** 15")
    name = ("cuda" if torch.cuda.is_available() else "cpu") if args.device == "auto" else args.device
    try:
        (torch.compile(torch.cos) if args.compile else torch.cos)(torch.zeros(1, device=name)).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        fix = " with --compile: install a C++ compiler, or drop that flag" if args.compile else ": use --device cpu"
        raise UserError(f"device {name} does not work here{fix}") from error
    if args.track and not importlib.util.find_spec("wandb"):
        raise UserError("--track needs Weights & Biases: pip install wandb")
    if platform.libc_ver()[0] == "glibc":  # keep freed batches in the heap, instead of faulting them in again
        for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX, M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)
    torch.set_float32_matmul_precision("high" if args.compile and name.startswith("cuda") else "highest")  # TF32
    torch.set_num_threads(args.threads or torch.get_num_threads())
    torch.manual_seed(args.seed)
    return torch.device(name)


def require_finite(**values: Tensor | float) -> None:
    for name, value in values.items():
        if not math.isfinite(value.sum() if isinstance(value, Tensor) else value):
            raise UserError(f"{name} is not finite: check the environment's output, or lower the learning rates")


def stored_settings(run_dir: str | None) -> dict[str, Any]:
    if not run_dir or not (path := Path(run_dir, "args.json")).exists():
        return {}
    with suppress(ValueError, AttributeError):
        if (settings := json.loads(path.read_bytes())).keys() == vars(Args()).keys():
            return settings
    raise UserError(f"{path} is damaged or from another script: restore it, or use another --run-dir")


def check_settings(args: Args, free: set[str]) -> None:
    old, new = stored_settings(args.run_dir), vars(args)
    changed = [name for name in old if name not in MAY_CHANGE | free and old[name] != new[name]]
    if changes := "; ".join(f"{flag(name)} was {old[name]}, not {new[name]}" for name in changed):
        raise UserError(f"{args.run_dir} has other settings ({changes}): match them, or use another --run-dir")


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
            if (state := torch.load(path, map_location="cpu", weights_only=True))["format"] <= FORMAT:
                restore(state)
                return path
        except Exception as error:  # damage can show as nearly any exception
            tqdm.write(f"cannot load {path}: {str(error).partition(chr(10))[0][:200]}")
        else:
            raise UserError(f"{path} has the newer format {state['format']}: update this script")
    raise UserError("no usable checkpoint: restore the files named above, or use another --run-dir")


class Run:
    """The run directory: its lock, logs and checkpoints."""

    def __init__(self, args: Args, learner: Any) -> None:
        self.args, self.learner, self.stop_signal, self.saved_at, self.log_bytes = args, learner, 0, -math.inf, 0
        self.started, self.seconds = time.monotonic(), dict[str, float]()
        name = re.sub("[/:]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}")
        self.dir = Path(args.run_dir or Path(args.work_dir, name))

    @contextmanager
    def open(self) -> Iterator["Run"]:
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
                    self.open_logs(stack)
                    self.safe_point()
                yield self
        except Timeout:
            raise UserError(f"another process is using {self.dir}: stop it, or use another --run-dir") from None
        except OSError as error:
            raise UserError(f"{error}. Fix that, then resume with --run-dir {self.dir}") from error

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
            if load_first_whole(found, self.restore) != found[0]:
                found[0].replace(self.dir / "checkpoint.damaged.pt")  # or it would become the fallback
            print(f"{'already finished' if self.learner.finished else 'resuming'} at step {self.learner.step}")

    def restore(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state, self.dir)
        self.log_bytes, self.started = state["log_bytes"], time.monotonic() - state["elapsed"]
        self.seconds = state["seconds"]

    def open_logs(self, stack: ExitStack) -> None:
        args, step = self.args, self.learner.step
        write_atomically(self.dir / "args.json", json.dumps(vars(args), indent=2).encode())
        self.log_file = stack.enter_context((self.dir / "metrics.jsonl").open("ab"))
        self.log_file.truncate(min(self.log_bytes, self.log_file.tell()))  # drop what came after the checkpoint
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
        self.bar = stack.enter_context(tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None))
        if args.track:
            import wandb

            if not (id_file := self.dir / "wandb_id").exists():
                write_atomically(id_file, secrets.token_hex(8).encode())
            where: dict[str, Any] = dict(project=args.wandb_project_name, entity=args.wandb_entity, dir=self.dir)
            self.wandb = stack.enter_context(
                wandb.init(id=id_file.read_text(), resume="allow", name=self.dir.name, config=vars(args), **where)
            )
            self.wandb.define_metric("*", step_metric="global_step")

    def log(self, values: dict[str, float]) -> None:
        step, seconds = self.learner.step, time.monotonic() - self.started
        values = values | {"charts/SPS": step / seconds} | self.seconds
        self.log_file.write(json.dumps({"step": step, "seconds": round(seconds, 2)} | values).encode() + b"\n")
        self.log_file.flush()
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)
        if self.args.track:
            self.wandb.log(values | {"global_step": step})

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[f"time/{phase}"] = self.seconds.get(f"time/{phase}", 0) + time.monotonic() - start

    def keep_weights(self, name: str) -> None:
        write_atomically(self.dir / name, dict(step=self.learner.step, agent=self.learner.agent.state_dict()))

    def safe_point(self) -> None:
        """Call wherever the learner's state is whole: it saves when that is due, and exits after a signal."""
        self.bar.update(self.learner.step - self.bar.n)
        stop_signal = self.stop_signal
        if stop_signal or self.learner.finished or time.monotonic() - self.saved_at >= self.args.checkpoint_seconds:
            require_finite(**self.learner.agent.state_dict())
            os.fsync(self.log_file.fileno())
            self.writer.flush()
            state = dict(log_bytes=os.fstat(self.log_file.fileno()).st_size, seconds=self.seconds)
            state |= dict(elapsed=time.monotonic() - self.started, **self.learner.state_dict(self.dir))
            write_atomically(self.dir / CHECKPOINTS[0], state, backup=self.dir / CHECKPOINTS[1])
            self.learner.prune(self.dir)
            self.saved_at = time.monotonic()
        if stop_signal:
            tqdm.write(f"saved at step {self.learner.step}: resume with --run-dir {self.dir}")
            sys.exit(128 + stop_signal)


# ---- Training ----

NETWORKS_TOO_LARGE = "the networks do not fit in memory: lower --hidden, --n-atoms or --ensemble-size, or run fewer ids"


def make_agent(ids: list[str], envs: Envs, args: Args, device: torch.device) -> Agent:
    try:
        return Agent(ids, envs, args, device)
    except (RuntimeError, TypeError, MemoryError) as error:
        if not re.search("allocate|overflow", str(error), re.IGNORECASE):
            raise
        raise UserError(NETWORKS_TOO_LARGE) from error


class Stack:
    """The training state of one experiment's agents. Those that have played all their episodes leave `live`."""

    COUNTERS = ("step", "updates", "updates_owed", "loss")

    def __init__(self, name: str, ids: list[str], args: Args, device: torch.device) -> None:
        self.name, self.ids, self.args = name, ids, args
        self.step, self.updates, self.updates_owed, self.loss = 0, 0, 0.0, dict[str, Tensor]()
        self.repeat = ATARI_REPEAT if suite(args.env_id) == "atari" else 1
        self.envs = Envs(ids, args, TRAIN_STREAM, sticky_chance(args, 0))
        self.whole = make_agent(ids, self.envs, args, device)
        if 5 * sum(weight.nbytes for weight in self.whole.parameters()) > free_bytes(device):  # copies, Adam, saving
            raise UserError(NETWORKS_TOO_LARGE)
        self.whole.choose_leaders(list(range(len(ids))))
        self.live, self.agents = copy.deepcopy(self.whole), np.arange(len(ids))
        self.range = ReturnRange(len(ids), args.gamma)
        first, exponent = self.envs.frames[:, -1], args.priority_exponent * (args.priority != "uniform")
        options: dict[str, Any] = dict(stack=args.frame_stack, n_step=args.n_step, gamma=args.gamma, device=device)
        try:
            self.replay = StackReplay(args.buffer_size, torch.tensor(first), args.ensemble_size, exponent, **options)
        except ValueError as error:
            raise UserError(f"{error}. Change --buffer-size.") from error
        self.replay.start_episodes(first)
        widths = sum(math.prod(layer.input_shape) + math.prod(layer.output_shape) for layer in self.live.online.layers)
        for name in ("batch_size", "probe_size"):
            if (needed := 8 * getattr(args, name) * len(ids) * args.ensemble_size * widths) > free_bytes(device):
                raise UserError(f"a batch needs {needed / 1e9:.1f} GB, more than is free: lower {flag(name)}")

    @property
    def done(self) -> bool:
        return self.step >= self.args.total_timesteps or not len(self.agents)

    def keep(self, agents: np.ndarray) -> None:
        self.whole.take_back(self.live, self.agents.tolist())
        self.live, self.agents = self.live.select(np.searchsorted(self.agents, agents).tolist()), agents

    def state_dict(self, folder: Path) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.COUNTERS} | dict(
            agents=self.agents.tolist(),
            optimizer=self.live.optimizer.state_dict(),
            rngs=[rng.bit_generator.state for rng in self.live.rngs],
            envs=self.envs.state_dict(),
            range=[self.range.sums.tolist(), self.range.largest.tolist()],
            replay=self.replay.save(folder / self.name),
            priorities=self.replay.state_dict(),
        )

    def load_state_dict(self, state: dict[str, Any], weights: dict[str, Tensor]) -> None:
        """All but the replay's rows."""
        vars(self).update({name: state[name] for name in self.COUNTERS})
        self.live.load_state_dict(weights)
        self.keep(np.array(state["agents"], np.int64))
        self.live.optimizer.load_state_dict(state["optimizer"])
        for rng, saved in zip(self.live.rngs, state["rngs"], strict=True):
            rng.bit_generator.state = saved
        self.envs.load_state_dict(state["envs"])
        self.range.sums, self.range.largest = map(np.array, state["range"])
        self.replay.load_state_dict(state["priorities"])


class Learner:
    """Works through the stacks. It has all that changes during training, and so all that a checkpoint holds."""

    COUNTERS = ("step", "eval_due", "best_return", "score")

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, self.device, self.plan = args, device, plan_stacks(args)
        self.step, self.eval_due, self.best_return, self.score = 0, False, -math.inf, dict[str, float]()
        for index in reversed(range(len(self.plan))):  # a stack that does not fit should not show hours into a sweep
            self.begin(index)

    def begin(self, index: int) -> None:
        name, ids = list(self.plan.items())[index]
        self.index, self.stack = index, Stack(name, ids, self.args, self.device)

    @property
    def agent(self) -> Agent:
        self.stack.whole.take_back(self.stack.live, self.stack.agents.tolist())
        return self.stack.whole

    @property
    def finished(self) -> bool:
        return self.stack.done and not self.eval_due and self.index == len(self.plan) - 1

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        state = dict(index=self.index, agent=self.agent.state_dict(), stack=self.stack.state_dict(run_dir / "replay"))
        return state | {name: getattr(self, name) for name in self.COUNTERS}

    def prune(self, run_dir: Path) -> None:
        self.stack.replay.prune(run_dir / "replay" / self.stack.name)
        if self.stack.replay.older_chunks:  # both checkpoints are of this stack
            for name in list(self.plan)[: self.index]:
                shutil.rmtree(run_dir / "replay" / name, ignore_errors=True)

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        vars(self).update({name: state[name] for name in self.COUNTERS})
        self.begin(state["index"])
        self.stack.load_state_dict(state["stack"], state["agent"])
        if not self.finished:  # or its replay may have been deleted to free the disk
            self.stack.replay.load(run_dir / "replay" / self.stack.name, state["stack"]["replay"])


def play(agent: Agent, ids: list[str], sticky: float, video: Path | None, each_step: Callable[[], None]) -> list[float]:
    """The returns of greedy episodes, with new environments and random numbers, so that training does not notice."""
    args, frames = agent.args, []
    rngs = [np.random.default_rng(seed_of(args, env_id, EVAL_STREAM)) for env_id in ids]
    with closing(Envs(ids, args, EVAL_STREAM, sticky)) as envs:
        while len(playing := np.flatnonzero(envs.episodes < args.num_eval_episodes)):
            *_, over = envs.step(playing, agent.act(envs.frames, False, args.eval_epsilon, rngs))
            if video and not envs.completed:
                frames.append(envs.each[0].draw())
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
    returns = {
        chance: play(agent, ids, chance, video if args.capture_video and chance == current else None, each_step)
        for chance in sorted(set(sticky_schedule(args).values()))
    }
    summaries: dict[str, Any] = {"": np.mean, "_std": np.std, "_max": np.max}
    score = {f"eval/episodic_return{suffix}": float(summary(returns[current])) for suffix, summary in summaries.items()}
    if len(returns) > 1:
        score |= {f"eval/return_sticky_{chance:g}": float(np.mean(totals)) for chance, totals in returns.items()}
    return score


def score_bsuite(args: Args, run_dir: Path, experiments: list[str]) -> dict[str, float]:
    """The scores of these experiments and their mean, from the CSV files of training."""
    from bsuite.logging import csv_load
    from bsuite.sweep import EPISODES

    if not any((run_dir / "bsuite").glob("*.csv")):
        return {}  # the budget ended before any episode did
    results, _ = csv_load.load_bsuite(str(run_dir / "bsuite"))
    results = results[results.bsuite_env.isin(experiments)]
    if not (scores := {f"score/{row.bsuite_env}": float(row.score) for row in bsuite_scores(results).itertuples()}):
        return {}
    played = results.groupby("bsuite_id").episode.max()
    partial = any(played.get(env_id, 0) < EPISODES[env_id] for env_id in requested_ids(args.env_id))
    summary = dict(score=sum(scores.values()) / len(scores), ids=len(played), partial=partial)
    return scores | {f"bsuite/{name}": float(value) for name, value in summary.items()}


def describe(step: int, score: dict[str, float]) -> str:
    returns = f"return {score['eval/episodic_return']:.1f} +- {score['eval/episodic_return_std']:.1f}"
    if not (names := [tag.removeprefix("score/") for tag in score if tag.startswith("score/")]):
        return f"step {step}: {returns}"
    total = f"bsuite score {score['bsuite/score']:.3f}{' (partial)' if score['bsuite/partial'] else ''}"
    ids = "1 id" if score["bsuite/ids"] == 1 else f"{score['bsuite/ids']:.0f} ids"
    if len(names) == 1:
        return f"step {step}: {returns}, {total} on {ids} of {names[0]}"
    return f"step {step}: {total} on {ids} of {len(names)} experiments"


def evaluate_saved(args: Args) -> dict[str, float]:
    device, run_dir, plan = set_up_torch(args), Path(args.run_dir or ""), plan_stacks(args)
    check_settings(args, free={"seed", "num_eval_episodes"})
    if args.snapshot and not (run_dir / args.snapshot).is_file():
        found = ", ".join(str(path.relative_to(run_dir)) for path in sorted(run_dir.rglob("*.pt")))
        raise UserError(f"{run_dir} has no {args.snapshot}: give --snapshot one of {found}")
    for name, ids in plan.items():
        files = [f"weights/{name}.pt"] if len(plan) > 1 else [args.snapshot] if args.snapshot else CHECKPOINTS
        if len(plan) > 1 and not (run_dir / files[0]).exists():
            raise UserError(f"{name} has not been trained yet: resume with --run-dir {run_dir}")
        with closing(Envs(ids, args, EVAL_STREAM, 0.0)) as envs:
            agent, state = make_agent(ids, envs, args, device), dict[str, Any]()
        path = load_first_whole([run_dir / file for file in files], state.update)
        agent.load_state_dict(state["agent"])
        score = evaluate(agent, ids, state["step"], run_dir / "videos" / f"eval-{state['step']}.mp4")
        print(f"{describe(state['step'], score)}, from {path}")
    return score


def record_evaluation(learner: Learner, run: Run) -> None:
    stack, video = learner.stack, run.dir / "videos" / f"{learner.step}.mp4"
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"):
        score = evaluate(learner.agent, stack.ids, stack.step, video, run.safe_point)
        if stack.done and suite(learner.args.env_id) == "bsuite":
            score |= score_bsuite(learner.args, run.dir, list(learner.plan)[: learner.index + 1])
    learner.score, learner.eval_due = score, False
    run.log(score)
    tqdm.write(describe(learner.step, score))
    if len(learner.plan) > 1 and stack.done:
        tqdm.write(f"{stack.name} scored {score.get(f'score/{stack.name}', math.nan):.3f}")
        run.keep_weights(f"weights/{stack.name}.pt")
    if len(learner.plan) == 1 and score["eval/episodic_return"] > learner.best_return:
        learner.best_return = score["eval/episodic_return"]
        run.keep_weights("best.pt")


def record_training(stack: Stack, run: Run) -> None:
    """The probes take evenly spaced states and no random numbers, so logging does not change training."""
    args, live, completed = stack.args, stack.live, stack.envs.completed
    spaced = torch.arange(args.probe_size, device=live.device).expand(len(stack.agents), -1) / args.probe_size
    tensors = stack.loss | live.probe(stack.replay.sample_each(torch.tensor(stack.agents).to(live.device), spaced).obs)
    values = {tag: value.item() for tag, value in tensors.items()}
    require_finite(**values)
    values |= {"charts/epsilon": epsilon(args, stack.step), "charts/updates": stack.updates}
    values |= {"charts/sticky_probability": sticky_chance(args, stack.step)}
    if completed:
        total, length = np.mean(completed, axis=0).tolist()
        values |= {"charts/episodic_return": total, "charts/episodic_length": length * stack.repeat}
        completed.clear()
    run.log(values)
    if suite(args.env_id) == "bsuite":  # its budget is in episodes, so the bar follows the slowest agent's
        share = max(1, stack.envs.episodes.min()) / stack.envs.each[0].num_episodes
        run.bar.total = run.learner.step - stack.step + min(args.total_timesteps, int(stack.step / share))
        run.bar.set_description(stack.name, refresh=False)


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
    args, live = stack.args, stack.live
    slowness = 1 + stack.step // args.slow_down_every if args.slow_down_every else 1
    stack.updates_owed += stack.repeat / (args.train_frequency * slowness) if stack.step >= args.learning_starts else 0
    while stack.updates_owed >= 1:
        if args.adaptive_support:
            live.unit.copy_(torch.from_numpy(stack.range.largest[stack.agents]))
        stack.loss = live.update(
            stack.replay, torch.from_numpy(stack.agents).to(live.device), stack.step, stack.updates
        )
        stack.updates += 1
        stack.updates_owed -= 1


def train_step(learner: Learner, run: Run) -> None:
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
        if episodes == env.num_episodes:
            stack.keep(stack.agents[stack.agents != index])
    if passed(args.keep_every):
        run.keep_weights(f"snapshots/{learner.step}.pt")
    learner.eval_due = passed(args.eval_every) or stack.done


def announce(learner: Learner) -> None:
    args, stack = learner.args, learner.stack
    parameters = sum(parameter.numel() for parameter in stack.whole.online.parameters()) // len(stack.ids)
    print(f"{args.agent} on {args.env_id}, preset {args.preset}, seed {args.seed}, device {learner.device}")
    print(f"agents: {sum(map(len, learner.plan.values()))}, with {parameters:,} parameters each in the first stack")
    print(f"replay: {args.buffer_size:,} observations an agent, {stack.replay.nbytes / 1e9:.2f} GB for that stack")
    if args.capture_video:  # a missing renderer should not show only at the first evaluation
        make_env(args, render=True).close()
    if args.learning_starts >= args.total_timesteps:
        print("note: the budget ends before --learning-starts, so nothing will be learned")


def train(args: Args) -> dict[str, float]:
    """Train, or resume, and return the last evaluation, with the bsuite scores."""
    learner = Learner(args, set_up_torch(args))
    announce(learner)
    with Run(args, learner).open() as run:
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


def main(argv: list[str] | None = None) -> None:
    try:
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        (evaluate_saved if args.eval_only else train)(args)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
