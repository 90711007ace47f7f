"""One policy for many bodies and tasks, by behaviour cloning (Furuta et al., 2022, https://arxiv.org/abs/2211.14296).

    python bc_transformer.py

That records experts on 27 pairs of arm and task, and clones them, in about three minutes on one CPU core. Three seeds
end at a normalised distance of 0.001 on arms that they never saw, where 0 is solved and random actions give 0.9.
`--preset paper` has the published network and settings. The default preset departs from it in
- its size: a narrow network, smaller batches, less data and far fewer updates;
- its pace: a higher learning rate after a warm-up, normalised features, and a moving average of the weights;
- its tokens: no table of positions, so that it runs on bodies larger than any in training.
Both use their own bodies, scripted experts and features. docs/bc_transformer.md gives the flag and the reason for each.
"""

import copy
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import inspect
import io
import json
import math
import os
import platform
import re
import secrets
import signal
import subprocess
import sys
import time
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache, cached_property, partial
from itertools import chain, product
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.episodes import find_archives
from common.replay import free_bytes
from common.video import choose_renderer, write_video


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
    """Clone experts on many pairs of a body and a task into one policy. The defaults shown are the fast preset's."""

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
    """save each evaluation as an mp4 file, with a grid of the bodies"""
    run_dir: str | None = None
    """where the run's files go; a run found there is resumed"""
    work_dir: str = "runs"
    """the folder for new runs, when --run-dir is not given"""
    eval_only: bool = False
    """evaluate the run in --run-dir and change nothing"""
    snapshot: str | None = None
    """with --eval-only: other weights in the run directory, such as best.pt or snapshots/5000.pt"""
    keep_every: Count = 0
    """updates between numbered snapshots of the weights; 0 keeps none"""
    checkpoint_seconds: float = 60.0
    """seconds between checkpoints"""

    # Bodies, tasks and data
    env_id: str = "arms"
    """what to train on: arms, ants, arms+ants, or pairs of a body and a task, as in arm4/reach,ant5-missing/touch"""
    test_pairs: str | None = None
    """pairs or suites that are only evaluated, with commas between; by default, those that --env-id holds out"""
    data_dir: str | None = None
    """your own .npz files instead; each is a pair, named by its path in this folder, and --env-id only names the run"""
    cache_dir: str | None = None
    """where the built-in experts' recordings are kept; by default $SOLORL_CACHE, or else ~/.cache/solorl"""
    transitions: Count = 4_000
    """the most rows to train on from each pair"""
    expert_noise: float = 0.4
    """the deviation of noise on the actions that are executed while recording; the labels stay clean"""
    min_expert_success: float = 0.8
    """refuse a pair whose recorded episodes succeed less often than this"""

    # Evaluation
    eval_every: Count = 1_000
    """updates between evaluations, or 0; the last update always has one"""
    num_eval_episodes: Count = 32
    """episodes on each pair, from the starts and goals of recorded episodes that training leaves out"""
    policy_average: Count = 200
    """evaluate the weights averaged over about this many updates; 1 takes the newest"""

    # Network. A checkpoint carries these settings with it.
    network: Literal["transformer", "mlp"] = "transformer"
    """a transformer over the tokens, or an MLP on all of them side by side"""
    goals: Literal["v1", "v2"] = "v2"
    """v1 writes a goal into the token of the limb that must reach it, and v2 gives it a token of its own"""
    clock_hz: float = 2.0
    """the frequency of the clock in every token, which gaits follow; the built-in ants need 2"""
    normalize: bool = True
    """standardise each feature by its mean and deviation in the data"""
    width: Count = 48
    """the width of a token inside the transformer"""
    num_layers: Count = 3
    """the transformer's layers"""
    num_heads: Count = 2
    """attention heads in each"""
    feedforward_width: Count = 96
    """the width of each one's hidden layer"""
    position_table: bool = False
    """add a learned vector for each token's place in the sequence"""
    mlp_width: Count = 512
    """the width of the MLP's two hidden layers"""
    max_tokens: Count = 16
    """the places in the position table, or in the MLP's input"""

    # Training
    total_timesteps: Count = 3_000
    """the number of updates"""
    init_from: str | None = None
    """fine-tune this checkpoint, or this run directory's, with its network and its normaliser"""
    batch_size: Count = 128
    """rows in an update, over all of torchrun's processes"""
    learning_rate: float = 3e-3
    """Adam's learning rate"""
    warmup: Count = 200
    """updates over which it rises from zero"""
    grad_clip: float = 0.1
    """the bound on each element of the gradient"""
    log_every: Count = 250
    """updates between logs of the loss, and between checks that torchrun's replicas agree"""


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        threads=0, transitions=11_748, eval_every=10_000, num_eval_episodes=128, policy_average=1, normalize=False,
        width=256, feedforward_width=512, position_table=True, mlp_width=1024, total_timesteps=100_000,
        batch_size=256, learning_rate=3e-4, warmup=0,
    ),
    "debug": dict(
        env_id="arm2/reach,arm4/twister", test_pairs="arm3/reach", transitions=200, eval_every=100, num_eval_episodes=2,
        policy_average=10, width=16, num_layers=1, feedforward_width=16, mlp_width=16, total_timesteps=200,
        batch_size=16, warmup=10, log_every=25,
    ),
}
MAY_BE_ZERO = {
    "seed", "threads", "keep_every", "checkpoint_seconds", "expert_noise", "min_expert_success", "eval_every",
    "clock_hz", "learning_rate", "warmup",
}
TRANSFORMER_DESIGN = ("width", "num_layers", "num_heads", "feedforward_width", "position_table")
DESIGN = ("network", "goals", "clock_hz", "normalize", "mlp_width", "max_tokens", *TRANSFORMER_DESIGN)
# fmt: on


def each_pair(bodies: str, tasks: str) -> list[str]:
    return ["/".join(names) for names in product(bodies.split(), tasks.split())]


ARM_TASKS, ANT_TASKS = "reach elbow twister", "reach touch"
SUITES = {  # pairs to train on, and pairs to hold out
    "arms": (
        each_pair("arm2 arm3 arm4 arm6 arm7 arm3-size arm4-missing arm4-mass arm6-size", ARM_TASKS),
        each_pair("arm5 arm8 arm5-mass arm5-size arm6-missing", ARM_TASKS)
        + each_pair("arm4 arm6 arm7 arm5 arm8 arm6-missing", "twister-wrist"),
    ),
    "ants": (
        [*each_pair("ant2 ant3 ant4 ant6 ant3-missing ant3-mass ant4-size", ANT_TASKS), "ant6-mass/touch"],
        [*each_pair("ant5 ant5-missing ant6-size", ANT_TASKS), "ant6-mass/reach"],
    ),
}
SUITES["arms+ants"] = (SUITES["arms"][0] + SUITES["ants"][0], SUITES["arms"][1] + SUITES["ants"][1])


# ---- Command line: a flag beats the preset ----


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_flags(argv: list[str]) -> dict[str, Any]:
    """The flags that were typed, and only those."""
    names = {word[2:].split("=")[0].replace("-", "_").removeprefix("no_") for word in argv if word.startswith("--")}
    return {name: value for name, value in vars(tyro.cli(Args, args=argv)).items() if name in names}


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(env_id="ants", goals="v1")`."""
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
            if flags.get("data_dir", stored["data_dir"]) != stored["data_dir"]:
                stored["test_pairs"] = None
        return checked(Args(**stored | flags))
    defaults = dict(PRESETS[flags.get("preset", Args.preset)])
    if flags.keys() & {"env_id", "data_dir"}:
        defaults |= dict(test_pairs=None, env_id=Path(flags.get("data_dir", "")).resolve().name)
    if "init_from" in flags:
        source = stored or vars(load_agent(flags["init_from"]).args)  # a resumed run no longer needs the file
        defaults |= {name: source[name] for name in DESIGN}
        for name in (name for name in DESIGN if flags.get(name, source[name]) != source[name]):
            raise UserError(f"--init-from brings a network with {flag(name)} {source[name]}: drop that flag")
    args = checked(Args(**defaults | flags))
    if unused := flags.keys() & without_effect(args):
        print(f"note: {', '.join(map(flag, sorted(unused)))}: no effect with these settings")
    return args


def without_effect(args: Args) -> set[str]:
    conditions = {
        TRANSFORMER_DESIGN: args.network == "mlp",
        ("mlp_width",): args.network != "mlp",
        ("max_tokens",): not limits_tokens(args),
        ("cache_dir", "expert_noise"): args.data_dir,
    }
    return {name for names, idle in conditions.items() if idle for name in names}


def limits_tokens(args: Args) -> bool:
    return args.network == "mlp" or args.position_table


def checked(args: Args) -> Args:
    for name, value in vars(args).items():
        if type(value) in (int, float) and not (0 < value < math.inf or (value == 0 and name in MAY_BE_ZERO)):
            raise UserError(
                f"{flag(name)} must be {'zero or more' if name in MAY_BE_ZERO else 'positive'}, not {value}"
            )
    problems = {
        "--min-expert-success is a fraction: give at most 1": args.min_expert_success > 1,
        "--width must be a multiple of --num-heads": args.width % args.num_heads,
        "--snapshot goes with --eval-only": args.snapshot and not args.eval_only,
        "--batch-size must be a multiple of the number of processes": args.batch_size % process_count(),
        "--eval-only takes one process: start it without torchrun": args.eval_only and process_count() > 1,
    }
    for message in (message for message, applies in problems.items() if applies):
        raise UserError(message)
    return args


# ---- Any MuJoCo model, as tokens ----
# N states of a model with A actuators and G goals give L tokens of F features each. A state is time, qpos, qvel and
# act, joined. An action has an entry between -1 and 1 for each actuator.

GOAL_SLOTS = 3
BLOCKS = {  # the features of a token: its limb's, its actuator's, a flag for each goal slot, and goals'
    "v1": (27, 27, GOAL_SLOTS, 10 * GOAL_SLOTS),
    "v2": (27, 27, GOAL_SLOTS, 10),
}
FEATURES = {version: sum(sizes) for version, sizes in BLOCKS.items()}
Arrays = dict[str, np.ndarray]


class Scene(NamedTuple):
    """N states as a policy finds them."""

    data: Arrays  # fields of MjData, [N, ...]
    sites: np.ndarray  # [N, G, 3]: where the points are that must reach the goals
    errors: np.ndarray  # [N, G, 3]: from there to the goals, along the axes that count

    @property
    def distances(self) -> np.ndarray:
        return np.linalg.norm(self.errors, axis=-1)


class Robot:
    """A model, and the sites on it that have goals. It keeps no state between calls."""

    FIELDS = (
        *("time", "xpos", "xipos", "xmat", "cvel", "subtree_com", "xanchor", "xaxis", "site_xpos", "site_xmat"),
        *("actuator_length", "actuator_velocity", "act"),
    )

    def __init__(
        self, model: Any, goal_sites: Sequence[str] = (), goal_axes: Any = 1, goal_origins: Sequence[str] = ()
    ) -> None:
        import mujoco

        if isinstance(goal_sites, str) or isinstance(goal_origins, str):
            raise UserError("goal_sites and goal_origins are lists: put brackets around the name")
        if not model.nu:
            raise UserError("the model has no actuators: add some to its XML")
        if not model.nu == model.nactuator == model.nout:
            raise UserError("the model has an actuator with several inputs or outputs: use one for each")
        if len(goal_sites) > GOAL_SLOTS:
            raise UserError(f"there are {len(goal_sites)} goals: give at most {GOAL_SLOTS}")
        sites = [model.site(number).name for number in range(model.nsite)]
        for name in (*goal_sites, *filter(None, goal_origins)):
            if name not in sites:
                raise UserError(f"the model has no site '{name}' for a goal: add it, or name one of {sites}")
            if model.body_mocapid[model.body_rootid[model.site(name).bodyid[0]]] >= 0:
                raise UserError(f"site '{name}' is on a mocap body, whose pose no state holds: give it joints instead")
        axes = np.asarray(goal_axes)
        if axes.shape not in ((), (3,), (len(goal_sites), 3)) or not np.isin(axes, (0, 1)).all():
            raise UserError("goal_axes must be 0 or 1 for the x, y and z of each goal: mend it")
        if not np.broadcast_to(axes, (len(goal_sites), 3)).any(1).all():
            raise UserError("a goal has no axis that counts: put a 1 in each row of goal_axes")
        self.mujoco, self.model, self.scratch = mujoco, model, mujoco.MjData(model)
        self.sites = np.array([sites.index(name) for name in goal_sites], int)
        self.origins = {goal: sites.index(name) for goal, name in enumerate(goal_origins) if name}
        self.axes, self.state_sizes = axes.astype(bool), np.cumsum([1, model.nq, model.nv])
        ranges = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, [-1.0, 1.0])
        self.ctrl_middle, self.ctrl_reach = ranges.mean(1), np.ptp(ranges, axis=1) / 2

    def to_ctrl(self, action: np.ndarray) -> np.ndarray:
        return self.ctrl_middle + self.ctrl_reach * action.clip(-1, 1)

    def visit(self, states: np.ndarray) -> Iterator[Any]:
        data = self.scratch
        for clock, qpos, qvel, act in zip(*np.split(states, self.state_sizes, axis=1), strict=True):
            data.time, data.qpos, data.qvel, data.act = clock[0], qpos, qvel, act
            data.qacc_warmstart = 0  # or a result would depend on the state before it
            yield data

    def step(self, states: np.ndarray, actions: np.ndarray, substeps: int) -> np.ndarray:
        after = np.empty_like(states)
        for row, (data, ctrl) in enumerate(zip(self.visit(states), self.to_ctrl(actions), strict=True)):
            data.ctrl = ctrl
            self.mujoco.mj_step(self.model, data, substeps)
            after[row] = state_of(data)
        return after

    def observe(self, states: np.ndarray, goals: np.ndarray) -> Scene:
        """Goals are [N, G, 3]. All else follows from the states, as positions are a substep old after `mj_step`."""
        found = {name: np.empty((len(states), *np.shape(getattr(self.scratch, name)))) for name in self.FIELDS}
        for row, data in enumerate(self.visit(states)):
            self.mujoco.mj_fwdPosition(self.model, data)
            self.mujoco.mj_fwdVelocity(self.model, data)
            for name, column in found.items():
                column[row] = getattr(data, name)
        sites = found["site_xpos"][:, self.sites]
        errors = goals - sites
        for goal, origin in self.origins.items():
            errors[:, goal] += found["site_xpos"][:, origin]
        return Scene(found, sites, errors * self.axes)


def state_of(data: Any) -> np.ndarray:
    return np.concatenate([[data.time], data.qpos, data.qvel, data.act])


class Mount(NamedTuple):
    """Where an actuator acts."""

    body: int
    place: int  # an index into the joints, the sites and the bodies, joined
    kind: int  # 0 for a joint, 1 for a tendon, 2 for any other transmission
    limits: Sequence[float] = (0, 0)  # of its length over its gear; equal if it has none
    turns: bool = False


def mount(robot: Robot, actuator: int) -> Mount:
    model, types, target = robot.model, robot.mujoco.mjtTrn, robot.model.actuator_trnid[actuator, 0]
    transmission = types(model.actuator_trntype[actuator])
    if transmission in (types.mjTRN_JOINT, types.mjTRN_JOINTINPARENT):
        turns = model.jnt_type[target] == robot.mujoco.mjtJoint.mjJNT_HINGE
        return Mount(model.jnt_bodyid[target], target, 0, model.jnt_range[target] * model.jnt_limited[target], turns)
    if transmission == types.mjTRN_BODY:
        return Mount(target, model.njnt + model.nsite + target, 2)
    if transmission != types.mjTRN_TENDON:
        return Mount(model.site_bodyid[target], model.njnt + target, 2)
    path = model.tendon_adr[target] + np.arange(model.tendon_num[target])
    limits = model.tendon_range[target] * model.tendon_limited[target]
    if model.wrap_type[path[0]] == robot.mujoco.mjtWrap.mjWRAP_JOINT:
        joint = model.wrap_objid[path[np.abs(model.wrap_prm[path]).argmax()]]
        return Mount(model.jnt_bodyid[joint], joint, 1, limits)
    # A muscle may be written from either end, and it moves the body that is further from the root.
    site = max(model.wrap_objid[path[[-1, 0]]], key=lambda site: model.site_bodyid[site])
    return Mount(model.site_bodyid[site], model.njnt + site, 1, limits)


def join(shape: tuple[int, ...], *parts: Any) -> np.ndarray:
    """Concatenate features, [..., size], after broadcasting each to the shape."""
    return np.concatenate([np.broadcast_to(part, (*shape, np.shape(part)[-1])) for part in parts], -1, dtype=np.float32)


def shrink(vectors: np.ndarray, softness: float) -> np.ndarray:
    """Long vectors to about unit length, and short ones toward zero."""
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + softness)


class Tokenizer:
    """A token for each actuator, in `ctrl` order; then for each other limb, each object and, in v2, each goal."""

    def __init__(self, robot: Robot, args: Args) -> None:
        model, self.robot, self.args = robot.model, robot, args
        mounts = [mount(robot, actuator) for actuator in range(model.nu)]
        hosts, self.places, self.kinds, self.limits, self.turns = map(np.array, zip(*mounts, strict=True))
        self.root = model.body_rootid[hosts].min()
        limbs = np.isin(model.body_rootid, model.body_rootid[hosts])
        shown = limbs | (model.body_treeid >= 0)  # scenery cannot move, and gets no token
        shown[model.site_bodyid[robot.sites]] = True
        shown[hosts] = False
        self.bodies = np.concatenate([hosts, np.flatnonzero(shown)])
        self.length = len(self.bodies) + len(robot.sites) * (args.goals == "v2")
        if limits_tokens(args) and self.length > args.max_tokens:
            raise UserError(f"the model has {self.length} tokens: train with a --max-tokens of at least that")

        robot.mujoco.mj_kinematics(model, rest := robot.mujoco.MjData(model))
        extents = np.linalg.norm(rest.geom_xpos - rest.xpos[self.root], axis=1) + model.geom_rbound
        self.scale = extents[limbs[model.geom_bodyid]].max(initial=0) or 1.0  # the unit of length
        depths, sizes = np.zeros(model.nbody), np.zeros((model.nbody, 3))
        for body in range(1, model.nbody):
            depths[body] = depths[model.body_parentid[body]] + 1
        np.maximum.at(sizes, model.geom_bodyid, model.geom_size)
        self.depths = depths[:, None] / depths[limbs].max()  # [bodies, 1]
        inertias = np.log(np.column_stack([model.body_mass, model.body_inertia]) + 1e-8) / 4
        self.body_constants = np.column_stack([self.depths, sizes / self.scale, inertias, limbs])

    def limb_features(self, data: Arrays) -> np.ndarray:
        """[N, tokens without goals, 27]"""
        bodies, origin = self.bodies, data["xpos"][:, self.root, None]
        # `cvel` lists the angular part first, and its linear part is that of the whole tree's centre of mass.
        position, (spin, drift) = data["xipos"][:, bodies], np.split(data["cvel"][:, bodies], 2, axis=-1)
        velocity = drift + np.cross(spin, position - data["subtree_com"][:, self.robot.model.body_rootid[bodies]])
        phase = 2 * np.pi * self.args.clock_hz * data["time"][:, None, None]
        return join(
            position.shape[:2],
            (position - origin) / self.scale,
            (velocity / self.scale).clip(-10, 10),
            spin,
            data["xmat"][:, bodies][..., [0, 3, 6, 1, 4, 7]],  # two columns, which never jump as angles do
            self.body_constants[bodies],
            origin[..., 2:] / self.scale,
            np.sin(phase),
            np.cos(phase),
        )

    def actuator_features(self, data: Arrays) -> np.ndarray:
        """[N, A, 27]"""
        model, (low, high) = self.robot.model, self.limits.T
        size = np.linalg.norm(model.actuator_gear, axis=1).clip(1e-8)
        gear, limited = np.where(model.actuator_gear[:, 0] < 0, -size, size), high > low
        length = data["actuator_length"] / gear
        scaled = np.where(limited, (2 * length - low - high) / (high - low + ~limited), length * ~self.turns)
        activation = np.pad(data["act"], ((0, 0), (0, 1)))[:, model.actuator_actadr]  # -1 stands for none
        speed = data["actuator_velocity"] / gear
        anchors = np.concatenate([data["xanchor"], data["site_xpos"], data["xipos"]], axis=1)
        axes = np.concatenate([data["xaxis"], data["site_xmat"][..., 2::3], data["xmat"][..., 2::3]], axis=1)
        strength = np.log1p(np.abs(size * model.actuator_gainprm[:, 0]) * self.robot.ctrl_reach) / 4
        is_servo = model.actuator_biastype > 0
        return join(
            length.shape,
            np.stack([scaled, np.sin(length) * self.turns, np.cos(length) * self.turns, speed, activation], axis=-1),
            (anchors[:, self.places] - data["xpos"][:, self.root, None]) / self.scale,
            axes[:, self.places],
            model.actuator_gear / size[:, None],
            np.eye(3)[self.kinds],
            np.column_stack([limited, high - low, strength, is_servo, self.robot.ctrl_middle, self.robot.ctrl_reach]),
            np.ones(1),
        )

    def __call__(self, scene: Scene) -> np.ndarray:
        """[N, L, F]"""
        data, count, hosts = scene.data, len(self.bodies), self.robot.model.site_bodyid[self.robot.sites]
        tokens = np.zeros((len(scene.sites), self.length, FEATURES[self.args.goals]), np.float32)
        limbs, actuators, flags, targets = np.split(tokens, np.cumsum(BLOCKS[self.args.goals][:-1]), axis=-1)  # views
        limbs[:, :count] = self.limb_features(data)
        actuators[:, : self.robot.model.nu] = self.actuator_features(data)
        sites, errors = (scene.sites - data["xpos"][:, self.root, None]) / self.scale, scene.errors / self.scale
        heading = shrink(errors, 0.1)  # nearly as clear beside a goal as far from it
        goals = join(sites.shape[:2], sites + errors, sites, heading, self.depths[hosts])  # [N, G, 10]
        for slot, host in enumerate(hosts):
            concerned = np.flatnonzero(self.bodies == host)
            flags[:, concerned, slot] = 1
            if self.args.goals == "v1":
                targets[:, concerned, slot::GOAL_SLOTS] = goals[:, slot, None]
            else:
                flags[:, count + slot, slot], targets[:, count + slot] = 1, goals[:, slot]
        return tokens


# ---- Built-in bodies, their tasks and their experts ----

VARIANTS = ("missing", "mass", "size")
WORLD = """<mujoco><option timestep="0.01" integrator="implicitfast"/>{defaults}
<worldbody><light pos="0 0 4" castshadow="false"/>
<geom type="plane" size="9 9 1" rgba=".8 .8 .8 1" friction="0.1" contype="1" conaffinity="1"/>{bodies}</worldbody>
<actuator>{actuators}</actuator></mujoco>"""


class Family:
    """A body with some number of limbs, and a task for it. Subclasses write its XML, its starts and its expert."""

    sizes: range
    tasks: ClassVar[dict[str, tuple[str, ...]]]  # the sites that have goals
    radius: float  # a goal is reached from this near
    horizon: int
    substeps = 5

    def __init__(self, size: int, variant: str | None, task: str) -> None:
        self.size, self.lacks_a_limb, self.task = size, variant == "missing", task
        self.masses = np.resize([0.5, 1, 3] if variant == "mass" else 1, size)
        self.lengths = np.resize([0.8, 1, 1.25] if variant == "size" else 1, size)

    def xml(self) -> str:
        raise NotImplementedError

    def draw(self, robot: Robot, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Starting states, [count, S], and goals, [count, G, 3]."""
        raise NotImplementedError

    def expert(self, robot: Robot, scene: Scene) -> np.ndarray:
        """[N, A]"""
        raise NotImplementedError


def at_rest(robot: Robot, qpos: np.ndarray) -> np.ndarray:
    return np.pad(qpos, ((0, 0), (1, robot.model.nv)))


def cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The vertical part of the cross product."""
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


class Arm(Family):
    """A metre of links in a plane, with a motor at each hinge. The missing one leaves the second link welded."""

    sizes, radius, horizon = range(2, 9), 0.05, 120
    tasks: ClassVar = {
        "reach": ("tip",),
        "elbow": ("elbow",),
        "twister": ("tip", "elbow"),
        "twister-wrist": ("tip", "wrist"),
    }

    def xml(self) -> str:
        lengths, chain, motors = self.lengths / self.lengths.sum(), "", ""
        ends = dict(tip=self.size - 1, wrist=self.size - 2, elbow=self.size // 2 - 1)
        for link, (length, mass) in enumerate(zip(lengths, self.masses / self.size, strict=True)):
            chain += f'<body pos="{lengths[link - 1]} 0 0">' if link else '<body pos="0 0 0.1">'
            chain += f'<geom fromto="0 0 0 {length} 0 0" mass="{mass}"/>'
            chain += "".join(f'<site name="{name}" pos="{length} 0 0"/>' for name in ends if ends[name] == link)
            if not (self.lacks_a_limb and link == 1):
                chain += f'<joint name="hinge{link}"/>'
                motors += f'<motor joint="hinge{link}" gear="24" ctrlrange="-1 1"/>'
        defaults = """<default><joint damping="8" armature="0.05"/>
            <geom type="capsule" size="0.03" rgba=".9 .5 .1 1" contype="0" conaffinity="0"/></default>"""
        return WORLD.format(defaults=defaults, bodies=chain + "</body>" * self.size, actuators=motors)

    def draw(self, robot: Robot, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The goals are where the sites would be in another pose, so that all can be reached at once."""
        bounds = np.array([np.pi] + [2.0] * (robot.model.nq - 1))
        starts, ends = (at_rest(robot, rng.uniform(-bounds, bounds, (count, len(bounds)))) for _ in range(2))
        return starts, robot.observe(ends, np.zeros(3)).sites

    def expert(self, robot: Robot, scene: Scene) -> np.ndarray:
        """Jacobian transpose: each hinge turns the nearest site beyond it toward that site's goal."""
        links_between = robot.model.site_bodyid[robot.sites] - robot.model.jnt_bodyid[:, None]  # [A, G]
        served = np.where(links_between < 0, np.inf, links_between).argmin(1)
        levers = scene.sites[:, served] - scene.data["xanchor"]
        torques = cross(shrink(levers, 0.2), shrink(scene.errors[:, served], 0.1))
        return np.tanh(5 / math.sqrt(self.size) * torques) * (links_between >= 0).any(1)


class Ant(Family):
    """A torso with evenly spaced legs, and servos at the hips and knees. The missing limb is the last lower leg."""

    sizes, radius, horizon = range(2, 7), 0.3, 250
    tasks: ClassVar = {"reach": ("foot0",), "touch": ("torso",)}

    def xml(self) -> str:
        torso = '<body pos="0 0 0.06"><freejoint/><geom type="cylinder" size="0.15 0.06" mass="2" conaffinity="2"/>'
        torso, servos = torso + '<site name="torso"/>', ""
        for leg, (thigh, mass) in enumerate(zip(0.25 * self.lengths, 0.1 * self.masses, strict=True)):
            torso += f"""<body euler="0 0 {360 * leg / self.size}"><joint name="hip{leg}" range="-40 40"/>
                <geom fromto="0 0 0 {thigh} 0 0" mass="{mass}"/>"""
            servos += f'<position joint="hip{leg}"/>'
            if not (self.lacks_a_limb and leg == self.size - 1):
                torso += f"""<body pos="{thigh} 0 0"><joint name="knee{leg}" axis="0 1 0" range="-10 30"/>
                    <geom fromto="0 0 0 0.25 0 0" mass="{mass}" friction="1.5"/>
                    <site name="foot{leg}" pos="0.25 0 0"/></body>"""
                servos += f'<position joint="knee{leg}" kp="6" kv="0.2"/>'
            torso += "</body>"
        ball = """<body pos="0 0 0.12"><site name="ball"/>
            <joint type="slide" axis="1 0 0" damping="50"/><joint type="slide" axis="0 1 0" damping="50"/>
            <geom type="sphere" size="0.1" mass="5" rgba=".2 .4 .9 1" contype="2"/></body>"""
        defaults = """<default><joint armature="0.01"/><position kp="20" kv="0.8" inheritrange="1"/>
            <geom type="capsule" size="0.03" rgba=".9 .5 .1 1" friction="0.1" conaffinity="0"/></default>"""
        return WORLD.format(
            defaults=defaults, bodies=torso + "</body>" + ball * (self.task == "touch"), actuators=servos
        )

    def draw(self, robot: Robot, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """It faces any way, and the goal or the ball lies in a ring around it."""
        qpos, (yaw, bearing) = np.tile(robot.model.qpos0, (count, 1)), rng.uniform(0, 2 * np.pi, (2, count))
        qpos[:, 3], qpos[:, 6] = np.cos(yaw / 2), np.sin(yaw / 2)
        goals = np.zeros((count, 1, 3))
        place = qpos[:, -2:] if self.task == "touch" else goals[:, 0, :2]
        place[:] = (np.sqrt(rng.uniform(1.5**2, 2.5**2, count)) * np.stack([np.cos(bearing), np.sin(bearing)])).T
        return at_rest(robot, qpos), goals

    def expert(self, robot: Robot, scene: Scene) -> np.ndarray:
        """It rows with all legs at once. Each strokes as far as its sweep lies along the way to the goal."""
        joints = robot.model.actuator_trnid[:, 0]
        is_knee = robot.model.jnt_axis[joints, 1] == 1
        outward = scene.data["xmat"][:, robot.model.jnt_bodyid[joints]][..., [0, 3]]  # [N, A, 2]
        heading = shrink(scene.errors[..., :2], 0.05)
        strokes, ahead = cross(outward, heading), (outward * heading).sum(-1)
        phase = 2 * np.pi * Args.clock_hz * scene.data["time"][:, None]
        # It also turns: to swing the site toward the goal and, if it is lopsided, to set its legs across the way.
        swing = cross(scene.sites - scene.data["xpos"][:, 1:2], heading)
        turn = 4 * swing - 3 * (strokes * ahead)[:, is_knee].mean(1, keepdims=True)
        return 0.9 * np.where(is_knee, np.sin(phase), np.tanh(2 * strokes + turn) * np.cos(phase))


def family_of(pair: str) -> Family:
    families: dict[str, type[Family]] = {"arm": Arm, "ant": Ant}
    if not (match := re.fullmatch(rf"(arm|ant)([1-9]\d*)(?:-({'|'.join(VARIANTS)}))?/(.*)", pair)):
        raise UserError(
            f"unknown pair '{pair}': give a suite ({', '.join(SUITES)}), or pairs such as arm4/reach or "
            f"ant5-missing/touch, whose variants are {', '.join(VARIANTS)}"
        )
    family, size, variant, task = families[match[1]], int(match[2]), match[3], match[4]
    if size not in (sizes := family.sizes[variant == "missing" :]) or task not in family.tasks:
        raise UserError(f"no pair {pair}: its size must be {sizes[0]} to {sizes[-1]}, its task in {[*family.tasks]}")
    return family(size, variant, task)


# ---- Episodes, and the files that hold them ----

TRAIN_STREAM, EVAL_STREAM, RANDOM_STREAM = 0, 1, 2
MEASURES = ("normalized_distance", "success_rate", "episodic_return", "episodic_length")
ROWS = ("time", "qpos", "qvel", "act", "ctrl", "goals")  # the arrays of a file that have a row for each state
KEYS = re.compile("|".join([*ROWS, "xml", "assets/.+", "goal_(sites|radii|axes|origins)", "horizon"]))
Policy = Callable[[Scene], np.ndarray]
Hook = Callable[[], None]


class Episode(NamedTuple):
    """T steps take T + 1 rows."""

    states: np.ndarray  # [T + 1, S]
    actions: np.ndarray  # [T + 1, A]: what to do in each state
    goals: np.ndarray  # [T + 1, G, 3]
    distances: np.ndarray  # [T + 1, G]

    @classmethod
    def joined(cls, episodes: Sequence["Episode"]) -> "Episode":
        return cls(*map(np.concatenate, zip(*episodes, strict=True)))

    def fingerprint(self) -> bytes:
        """Without the distances, whose last digits depend on MuJoCo's build."""
        return hashlib.sha256(self.states.tobytes() + self.actions.tobytes() + self.goals.tobytes()).digest()


def body_of(pair: str) -> str:
    return pair.rpartition("/")[0] or pair


def task_of(pair: str) -> str:
    return pair.rpartition("/")[2]


def split_of(pair: str, trained: list[str]) -> str:
    if pair in trained:
        return "seen"
    if body_of(pair) in map(body_of, trained):
        return "new_task"
    return "new_body" if task_of(pair) in map(task_of, trained) else "new_both"


@dataclass
class Pair:
    """A body with a task."""

    name: str
    robot: Robot
    radii: np.ndarray  # [G]; an episode succeeds, and ends, when every goal is this near
    substeps: int
    horizon: int
    tests: list[Episode] = field(default_factory=list)  # never trained on
    lessons: list[Episode] = field(default_factory=list)

    def play(
        self,
        states: np.ndarray,
        goals: np.ndarray,
        policy: Policy,
        disturb: Callable[[np.ndarray], np.ndarray] = lambda actions: actions,
    ) -> list[Episode]:
        """An episode from each state, all at once."""
        live, rows = np.arange(len(states)), defaultdict(list)
        while len(live):
            scene = self.robot.observe(states, goals[live])
            actions, distances = policy(scene), scene.distances
            for number, *row in zip(live, states, actions, goals[live], distances, strict=True):
                rows[number].append(row)
            solved = (distances <= self.radii).all(1) & bool(len(self.radii))
            going = ~solved & (len(rows[live[0]]) <= self.horizon)
            live, states = live[going], self.robot.step(states[going], disturb(actions[going]), self.substeps)
        return [Episode(*map(np.stack, zip(*episode, strict=True))) for episode in rows.values()]

    def attempt(self, policy: Policy) -> list[Episode]:
        """The tests, from their own starts and goals. With no goal to score, only the first, for the video."""
        tests = self.tests if len(self.radii) else self.tests[:1]
        starts, goals = np.stack([test.states[0] for test in tests]), np.stack([test.goals[0] for test in tests])
        return self.play(starts, goals, policy)

    def outcomes(self, episodes: Sequence[Episode]) -> Arrays:
        """[episodes] for each measure. The reward is minus the mean distance from the goals."""
        usual_gap = np.mean([episode.distances[0] for episode in episodes], axis=0).sum() - self.radii.sum()
        rows = []
        for episode in episodes:
            gaps = (episode.distances[: self.horizon + 1] - self.radii).clip(0).sum(1)
            end = len(gaps) - 1 if gaps.all() else gaps.argmin()
            total = -episode.distances[1 : end + 1].mean(1).sum()
            rows.append((gaps[end] / max(usual_gap, self.radii.sum()), not gaps[end], total, end))
        return dict(zip(MEASURES, np.array(rows).T, strict=True))

    @cached_property
    def references(self) -> dict[str, Arrays]:
        """The outcomes of the tests as they were recorded, and under random actions."""
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), RANDOM_STREAM])
        played = self.attempt(lambda scene: rng.uniform(-1, 1, (len(scene.sites), self.robot.model.nu)))
        return dict(expert=self.outcomes(self.tests), random=self.outcomes(played))


def record(name: str, transitions: int, args: Args) -> bytes:
    """A built-in expert's file: the tests without noise, then enough noisy episodes to train on."""
    import mujoco

    family = family_of(name)
    xml, sites = family.xml(), family.tasks[family.task]
    task: dict[str, Any] = dict(goal_sites=sites, goal_axes=[[1, 1, 0]] * len(sites))
    task["goal_origins"] = ["ball" if family.task == "touch" else ""] * len(sites)
    robot = Robot(mujoco.MjModel.from_xml_string(xml), **task)
    pair = Pair(name, robot, np.full(len(sites), family.radius), family.substeps, family.horizon)
    expert, seed = partial(family.expert, robot), zlib.crc32(name.encode())
    rng = np.random.default_rng([seed, EVAL_STREAM])
    episodes = pair.play(*family.draw(robot, args.num_eval_episodes, rng), expert)
    rng = np.random.default_rng([seed, TRAIN_STREAM])
    while transitions > 0:
        noisy = pair.play(*family.draw(robot, 16, rng), expert, lambda actions: rng.normal(actions, args.expert_noise))
        episodes, transitions = episodes + noisy, transitions - sum(len(episode.states) for episode in noisy)
    rows = Episode.joined(episodes)
    clock, qpos, qvel, _ = np.split(rows.states, robot.state_sizes, axis=1)
    arrays: dict[str, Any] = dict(xml=xml, time=clock[:, 0], qpos=qpos, qvel=qvel, ctrl=robot.to_ctrl(rows.actions))
    np.savez(content := io.BytesIO(), **arrays, **task, goals=rows.goals, goal_radii=pair.radii, horizon=pair.horizon)
    return content.getvalue()


@cache
def recipe_of(family: Any) -> str:
    """All the code that a recording depends on, so that a copy of this script with other experts gets its own."""
    parts: list[Any] = [family, Family, Robot, Pair.play, record, shrink, cross, at_rest]
    return str([*map(inspect.getsource, parts), WORLD, Args.clock_hz, importlib.metadata.version("mujoco")])


def recording(name: str, transitions: int, args: Args) -> Path:
    """The cached file."""
    family: Any = type(family_of(name))
    recipe = [recipe_of(family), args.num_eval_episodes, args.expert_noise]
    folder = Path(args.cache_dir or os.environ.get("SOLORL_CACHE") or "~/.cache/solorl", "experts").expanduser()
    path = folder / f"{name}-{transitions}-{zlib.crc32(str(recipe).encode()):08x}.npz"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):  # seeds that start together record it once
                if not path.exists():
                    write_atomically(path, record(name, transitions, args))
    except OSError as error:
        raise UserError(f"cannot cache the experts' data ({error}): use another --cache-dir") from error
    return path


def checked_array(arrays: Arrays, key: str, *shape: int, default: Any = None) -> np.ndarray:
    """Finite numbers of this shape, in which -1 is any size."""
    if key not in arrays and default is None and all(shape):
        raise UserError(f"it has no {key}: add that array")
    array = arrays[key] if key in arrays else np.full(shape, default or 0)
    sizes = [size for size in shape if size != 1]  # axes of one entry may be left out, or added
    if array.dtype.kind not in "biuf" or (sizes != [-1] and [*np.squeeze(array).shape] != sizes):
        raise UserError(f"{key} is {array.dtype} {array.shape}: it must be numbers of shape {shape}")
    if not (finite := np.isfinite(array := array.reshape(shape))).all():
        raise UserError(f"{key} is not finite in row {np.argwhere(~np.atleast_1d(finite))[0, 0]}: mend or remove it")
    return array.astype(float)


def texts(arrays: Arrays, key: str) -> list[str]:
    if (array := arrays.get(key, np.array([]))).size and array.dtype.kind not in "SU":
        raise UserError(f"{key} is {array.dtype}: it must be text")
    words = (word.decode(errors="replace") if isinstance(word, bytes) else word for word in array.ravel().tolist())
    return [word.removeprefix("\ufeff") for word in words]


def parse_pair(name: str, arrays: Arrays) -> tuple[Pair, list[Episode]]:
    import mujoco

    if not (xml := "\n".join(texts(arrays, "xml"))):
        raise UserError("it has no xml: add the text of the model")
    assets = {
        key.removeprefix("assets/"): "\n".join(texts(arrays, key)).encode()
        if array.dtype.kind == "U"
        else array.tobytes()
        for key, array in arrays.items()
        if key.startswith("assets/")
    }
    try:
        model = mujoco.MjModel.from_xml_string(xml, assets)
    except ValueError as error:
        raise UserError(f"its xml does not compile ({' '.join(str(error).split())}): mend it") from error
    if len(grid := np.shape(arrays.get("time", ()))) == 2:  # stacked episodes, [E, T, ...]
        arrays = {
            key: array.reshape(math.prod(grid), *array.shape[2:]) if key in ROWS and array.shape[:2] == grid else array
            for key, array in arrays.items()
        }
    column, sites, origins = partial(checked_array, arrays), texts(arrays, "goal_sites"), texts(arrays, "goal_origins")
    if (origins and len(origins) != len(sites)) or ("goals" in arrays and not sites):
        raise UserError("goals, goal_sites and goal_origins must have an entry for each goal: mend them")
    robot = Robot(model, sites, column("goal_axes", len(sites), 3, default=1), origins)
    rows = len(clock := column("time", -1))
    actions = (column("ctrl", rows, model.nu) - robot.ctrl_middle) / robot.ctrl_reach
    for number in np.flatnonzero((np.abs(actions) > 1).any(0) & ~model.actuator_ctrllimited.astype(bool)):
        raise UserError(f"ctrl is beyond -1 to 1 for actuator {number}, which has no ctrlrange: give it one")
    parts = (column(key, rows, size) for key, size in dict(qpos=model.nq, qvel=model.nv, act=model.na).items())
    states, goals = np.column_stack([clock, *parts]), column("goals", rows, len(sites), 3)

    continues = np.diff(clock) > 0
    if not continues.any():
        raise UserError("time never rises: it must do so within each episode, and start again for the next")
    substeps = np.diff(clock)[continues] / model.opt.timestep
    if not np.allclose(substeps, max(1, round(substeps[0])), atol=0.1):
        raise UserError(f"time must rise evenly, by a multiple of the model's timestep, {model.opt.timestep}: mend it")
    if np.diff(goals, axis=0)[continues].any():
        raise UserError("goals change within an episode: hold them still, or use goal_origins for moving ones")
    episodes = [
        Episode(
            states[span], actions[span].clip(-1, 1), goals[span], robot.observe(states[span], goals[span]).distances
        )
        for span in np.split(np.arange(rows), np.flatnonzero(~continues) + 1)
    ]
    horizon = column("horizon", default=max(len(episode.states) for episode in episodes) - 1)
    if horizon < 1 or ((radii := column("goal_radii", len(sites))) <= 0).any():
        raise UserError("horizon and goal_radii must be positive: mend them")
    return Pair(name, robot, radii, round(substeps[0]), int(horizon)), episodes


def read_arrays(path: Path) -> Arrays:
    """Only the keys of the format: others may hold anything."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for key in filter(KEYS.fullmatch, (name.removesuffix(".npy") for name in archive.namelist())):
                with archive.open(f"{key}.npy") as member:
                    arrays[key] = np.lib.format.read_array(member, allow_pickle=False)
    except Exception as error:  # damage can show as nearly any exception
        if "allow_pickle" in str(error):
            raise UserError(f"{key} holds Python objects: save a plain array of numbers or text") from error
        raise UserError(f"it is damaged ({error}): replace or remove it") from error
    return arrays


def read_pair(name: str, path: Path, trains: bool, args: Args) -> Pair:
    try:
        pair, episodes = parse_pair(name, read_arrays(path))
        Tokenizer(pair.robot, args)
        if trains and len(episodes) < 2:
            raise UserError("training needs two episodes or more, as one is kept for tests: start time again for each")
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    # The boundary in a user's file depends on no flag, so that no later evaluation can cross it.
    reserved = math.ceil(len(episodes) / 5) if args.data_dir else args.num_eval_episodes
    pair.tests, pair.lessons = episodes[:reserved][: args.num_eval_episodes], episodes[reserved:] if trains else []
    # A built-in expert may pass on its tests alone, since its lessons are played with noise.
    samples = [episodes] if args.data_dir else [episodes, pair.tests]
    success = max(pair.outcomes(sample)["success_rate"].mean() for sample in samples) if len(pair.radii) else None
    period, verdict = pair.substeps * pair.robot.model.opt.timestep, f"expert success {success or 0:.0%}"
    print(f"{name}: {len(episodes)} episodes, steps of {period:g} s, {'no goals' if success is None else verdict}")
    if trains and success is not None and success < args.min_expert_success:
        raise UserError(
            f"the expert of {name} succeeds in {success:.0%} of its episodes: mend it, end each episode with the state "
            "after its last step, or lower --min-expert-success"
        )
    if args.data_dir:
        for doubt in doubts(pair, period, args):
            print(f"note: {name}: {doubt}")
    return pair


def doubts(pair: Pair, period: float, args: Args) -> Iterator[str]:
    """What is allowed in a user's file, but may be a mistake."""
    if period >= 1:
        yield "its steps are very long. Check that time is in seconds, and not a count of steps"
    if (rows := sum(len(lesson.states) for lesson in pair.lessons)) > args.transitions:
        yield f"training on the first {args.transitions:,} of {rows:,} rows. Raise --transitions to use all"
    lessons = {lesson.fingerprint() for lesson in pair.lessons}
    if repeats := sum(test.fingerprint() in lessons for test in pair.tests):
        yield f"{repeats} of its test episodes are repeated in training, which flatters its score"


def pair_names(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


def load_pairs(args: Args) -> list[Pair]:
    """Those that are only evaluated have no lessons."""
    seen, unseen = SUITES.get(args.env_id, (pair_names(args.env_id), []))
    if args.test_pairs is not None or args.data_dir:
        unseen = pair_names(args.test_pairs or "")
    if args.data_dir:
        try:
            paths = find_archives(folder := Path(args.data_dir))
        except ValueError as error:
            raise UserError(str(error)) from error
        files = {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}
        for name in (name for name in unseen if name not in files):
            raise UserError(f"{folder} has no pair {name}: give --test-pairs some of {', '.join(files)}")
        seen = [name for name in files if name not in unseen]
    else:
        unseen = [pair for name in unseen for pair in (chain(*SUITES[name]) if name in SUITES else [name])]
        for name in (name for name in unseen if name in seen and not args.eval_only):
            raise UserError(f"{name} is both trained on and held out: take it out of --env-id or --test-pairs")
        rows = {name: args.transitions * (name in seen and not args.eval_only) for name in seen + unseen}
        files = {name: recording(name, count, args) for name, count in rows.items()}
    if not (seen or args.eval_only):
        raise UserError("no pair is left to train on: name one in --env-id, or hold fewer out with --test-pairs")
    pairs = [read_pair(name, path, name in seen and not args.eval_only, args) for name, path in files.items()]
    sources = {
        episode.fingerprint(): pair.name for pair in pairs if pair.lessons for episode in pair.tests + pair.lessons
    }
    for pair in (pair for pair in pairs if not pair.lessons):
        for source in filter(None, (sources.get(test.fingerprint()) for test in pair.tests)):
            raise UserError(f"{pair.name} is held out, but shares episodes with {source}: remove them from one")
    return pairs


class Batch(NamedTuple):
    tokens: Tensor  # [B, L, F]; padding may hold anything
    real: Tensor  # [B, L]; false for padding
    actions: Tensor  # [B, L]
    acts: Tensor  # [B, L]; true for the actuators' tokens


class Dataset:
    """All rows, without padding, from those with the fewest tokens to those with the most."""

    GROUPS = 2

    def __init__(self, tokens: Tensor, actions: Tensor, sizes: list[tuple[int, int]], batch_size: int) -> None:
        """The tokens of all rows, [N, F], and an action for each, [N]. A row's sizes are its tokens and actuators."""
        self.tokens, self.actions, self.rows, self.batch_size = tokens, actions, len(sizes), batch_size
        self.lengths, self.actuators = torch.tensor(sizes, device=tokens.device).T
        self.starts, self.host_lengths = self.lengths.cumsum(0) - self.lengths, [length for length, _ in sizes]

    def sample(self, rank: int = 0, processes: int = 1) -> list[Batch]:
        """Uniform rows, in groups that are each padded only to their own longest.

        Row i of a batch comes from the i-th equal slice of the data, so the groups have the same shapes every time.
        """
        device, size, batches = self.tokens.device, self.batch_size, []
        draws = torch.arange(size, device=device) * self.rows + torch.randint(self.rows, (size,), device=device)
        last = rank - processes
        for rows in (draws // size)[rank::processes, None].chunk(self.GROUPS):
            last += len(rows) * processes
            places = torch.arange(self.host_lengths[((last + 1) * self.rows - 1) // size], device=device)
            index = (self.starts[rows] + places).clamp(max=len(self.tokens) - 1)
            real, acts = places < self.lengths[rows], places < self.actuators[rows]
            batches.append(Batch(self.tokens[index], real, self.actions[index], acts))
        return batches


def tokenize_lessons(pairs: list[Pair], args: Args, device: torch.device) -> Dataset:
    tokenizers = [Tokenizer(pair.robot, args) for pair in pairs]
    counts = [min(args.transitions, sum(len(lesson.states) for lesson in pair.lessons)) for pair in pairs]
    total = sum(count * tokenizer.length for count, tokenizer in zip(counts, tokenizers, strict=True))
    require_memory(total * (FEATURES[args.goals] + 1), "--transitions", device)
    tokens, labels, sizes, end = torch.empty(total, FEATURES[args.goals]), torch.zeros(total), [], 0
    for pair, tokenizer, count in sorted(zip(pairs, tokenizers, counts, strict=True), key=lambda x: x[1].length):
        states, actions, goals, _ = Episode.joined(pair.lessons)
        for rows in np.array_split(np.arange(count), math.ceil(count / 1024)):  # bounds the memory in between
            span = slice(end, end := end + len(rows) * tokenizer.length)
            tokens[span] = torch.from_numpy(tokenizer(pair.robot.observe(states[rows], goals[rows]))).flatten(0, 1)
            labels[span].view(len(rows), -1)[:, : actions.shape[1]] = torch.from_numpy(actions[rows])
        sizes += [(tokenizer.length, actions.shape[1])] * count
    return Dataset(tokens.to(device), labels.to(device), sizes, args.batch_size)


def require_memory(floats: float, flags: str, device: torch.device) -> None:
    if device.type != "meta" and (needed := 4 * floats) > (free := free_bytes(device)):
        raise UserError(f"these settings need {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free: lower {flags}")


# ---- Networks ----
# Both take tokens, [B, L, F], that are zero where `real`, [B, L], is false, and give a number for each, [B, L].


class Layer(nn.Module):
    """Self-attention and a feed-forward layer, each followed by its norm."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.heads, width, hidden = args.num_heads, args.width, args.feedforward_width
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.attention_norm, self.feedforward_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # [B, H, L, D]
        # Only keys are masked, and every row has a real one, so no softmax is empty.
        # On sequences this short, the plain formula is quicker than torch's fused attention.
        logits = (query @ key.mT / math.sqrt(key.shape[-1])).where(real[:, None, None], -math.inf)
        x = self.attention_norm(x + self.merge((logits.softmax(-1) @ value).transpose(1, 2).flatten(2)))
        return self.feedforward_norm(x + self.narrow(self.widen(x).relu()))


class Transformer(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.embed = nn.Linear(FEATURES[args.goals], args.width)
        self.positions = nn.Parameter(torch.randn(args.max_tokens, args.width)) if args.position_table else None
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.num_layers))
        self.head = nn.Linear(args.width + FEATURES[args.goals], 1)

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        x = self.embed(tokens)
        if self.positions is not None:
            x = x + F.pad(self.positions, (0, 0, 0, x.shape[1] - len(self.positions)))
        for layer in self.layers:
            x = layer(x, real)
        return self.head(torch.cat([x, tokens], dim=-1)).squeeze(-1)


class MLP(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.places, inputs, width = args.max_tokens, args.max_tokens * FEATURES[args.goals], args.mlp_width
        self.layers = nn.Sequential(
            nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, self.places)
        )

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        spare = self.places - tokens.shape[1]
        return F.pad(self.layers(F.pad(tokens, (0, 0, 0, spare)).flatten(1)), (0, -spare))


def cloning_loss(predicted: Tensor, batch: Batch) -> Tensor:
    """[B]: half the squared error, averaged over each row's actuators."""
    return (predicted - batch.actions).where(batch.acts, 0).square().sum(1) / (2 * batch.acts.sum(1))


# ---- The policy ----


def as_tensor(value: Any) -> Tensor:
    """As JSON, so that it travels with the weights."""
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def from_tensor(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))


class Agent(nn.Module):
    """Its state holds the settings of the network, the normaliser, the weights, and the pairs that they have seen."""

    design: Tensor
    trained_pairs: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, self.network = args, (MLP if args.network == "mlp" else Transformer)(args)
        self.average = copy.deepcopy(self.network).requires_grad_(False)
        self.register_buffer("design", as_tensor({name: getattr(args, name) for name in DESIGN}))
        self.register_buffer("trained_pairs", as_tensor([]))
        self.register_buffer("mean", torch.zeros(FEATURES[args.goals]))
        self.register_buffer("deviation", torch.ones(FEATURES[args.goals]))

    def restore(self, state: dict[str, Tensor]) -> None:
        self.trained_pairs = torch.empty_like(state["trained_pairs"], device=self.mean.device)  # of any length
        self.load_state_dict(state)

    def fit_normalizer(self, tokens: Tensor) -> None:
        """The floor keeps a feature that hardly varies in the data from swamping the others on a new body."""
        self.mean, self.deviation = tokens.mean(0), tokens.std(0, correction=0).clamp(min=0.3)

    def predict(self, network: nn.Module, tokens: Tensor, real: Tensor) -> Tensor:
        return network(((tokens - self.mean) / self.deviation).where(real[..., None], 0), real).tanh()

    def forward(self, batches: list[Batch]) -> Tensor:
        """The loss."""
        losses = [cloning_loss(self.predict(self.network, batch.tokens, batch.real), batch) for batch in batches]
        return torch.cat(losses).mean()

    @torch.inference_mode()
    def act(self, tokenizer: Tokenizer, scene: Scene) -> np.ndarray:
        """[N, A]"""
        tokens = torch.from_numpy(tokenizer(scene)).to(self.mean.device)
        actions = self.predict(self.average, tokens, tokens.new_ones(tokens.shape[:2], dtype=torch.bool))
        return actions[:, : tokenizer.robot.model.nu].numpy(force=True)


def load_agent(path: str | Path) -> Agent:
    """From any file of weights that a run wrote, or from its directory."""
    state, paths = dict[str, Any](), [Path(path, name) for name in CHECKPOINTS] if Path(path).is_dir() else [Path(path)]
    try:
        load_first_whole([file for file in paths if file.exists()], state.update)
        with torch.random.fork_rng(devices=[]):
            agent = Agent(Args(**from_tensor(state["agent"]["design"])))
        agent.restore(state["agent"])
    except (UserError, KeyError, TypeError, RuntimeError) as error:
        if "newer format" in str(error):
            raise
        raise UserError(f"{path} holds no weights of this script: give a run directory, or its best.pt") from error
    return agent


def load_policy(path: str | Path, model: Any, **task: Any) -> Callable[..., np.ndarray]:
    """A function from an MjData and goals, [G, 3], to `ctrl`. The task has the arguments of `Robot`."""
    agent, robot = load_agent(path), Robot(model, **task)
    tokenizer = Tokenizer(robot, agent.args)

    def policy(data: Any, goals: Any = ()) -> np.ndarray:
        if np.size(goals) != 3 * len(robot.sites):
            raise UserError(f"give x, y and z for each of the {len(robot.sites)} goal_sites, not {np.shape(goals)}")
        scene = robot.observe(state_of(data)[None], np.reshape(goals, (1, len(robot.sites), 3)))
        return robot.to_ctrl(agent.act(tokenizer, scene)[0])

    return policy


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


# ---- Several processes, under torchrun ----
# The first owns the run directory and evaluates. The others only take their share of each update.


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


class Team:
    def __init__(self, device: torch.device) -> None:
        self.size, self.rank = process_count(), int(os.environ.get("RANK", "0")) if process_count() > 1 else 0
        self.device = device
        if self.size > 1 and device.type == "cuda":
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
                raise UserError("there are more processes than GPUs: lower --nproc-per-node, or use --device cpu")
            torch.cuda.set_device(self.device)

    @contextmanager
    def assembled(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.size > 1:
                dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")
                stack.callback(dist.destroy_process_group)
            if self.rank:
                stack.enter_context(redirect_stdout(io.StringIO()))
            yield

    def share(self, value: Any = None) -> Any:
        """The first process's value, in all of them."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def mean(self, value: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(value := value / self.size)
        return value

    def require_agreement(self, network: nn.Module) -> None:
        if self.size > 1:
            weights = nn.utils.parameters_to_vector(network.parameters()).detach()
            dist.all_reduce(extremes := torch.stack([weights, -weights]), dist.ReduceOp.MAX)
            if (gap := extremes.sum(0).max()) > 0:
                raise UserError(f"the replicas' weights differ by {gap:.1e}: give all the same device type, and resume")


# ---- Training ----

MAY_CHANGE |= {"cache_dir"}
SPLITS = ("seen", "new_body", "new_task", "new_both")
POLICIES = ("eval", "expert", "random")  # as tags begin; the first is the learner


class Learner:
    """All that changes during training, and so all that a checkpoint holds."""

    RECORDS = ("step", "eval_due", "score", "best")

    def __init__(self, args: Args, team: Team, pairs: list[Pair], dataset: Dataset) -> None:
        self.args, self.team, self.pairs, self.dataset = args, team, pairs, dataset
        self.checksums = {pair.name: Episode.joined(pair.tests + pair.lessons).fingerprint() for pair in pairs}
        self.step, self.eval_due, self.score, self.best = 0, bool(args.init_from), dict[str, float](), -math.inf
        self.agent = Agent(args)
        if args.init_from and not (args.run_dir and any(Path(args.run_dir, name).exists() for name in CHECKPOINTS)):
            self.agent.restore(load_agent(args.init_from).state_dict())
            self.agent.network.load_state_dict(self.agent.average.state_dict())
        elif args.normalize:
            self.agent.fit_normalizer(self.dataset.tokens)
        trained = from_tensor(self.agent.trained_pairs) + [pair.name for pair in pairs if pair.lessons]
        self.agent.trained_pairs = as_tensor(trained)
        self.agent.to(team.device)
        self.weights = list(self.agent.network.parameters())
        self.optimizer = torch.optim.Adam(self.weights, args.learning_rate, fused=team.device.type != "meta")
        self.loss: Any = self.agent
        if team.size > 1:
            self.loss = nn.parallel.DistributedDataParallel(self.agent, broadcast_buffers=False)
        if args.compile:
            self.loss = torch.compile(self.loss, mode="reduce-overhead", fullgraph=team.size == 1)

    def update(self) -> Tensor:
        args, self.step = self.args, self.step + 1
        if args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        (loss := self.loss(self.dataset.sample(self.team.rank, self.team.size))).backward()
        nn.utils.clip_grad_value_(self.weights, args.grad_clip, foreach=self.team.device.type != "meta")
        self.optimizer.param_groups[0]["lr"] = args.learning_rate * min(1, self.step / max(1, args.warmup))
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            rate = max(1 / args.policy_average, 10 / (self.step + 9))  # a young average soon forgets its start
            torch._foreach_lerp_(list(self.agent.average.parameters()), list[Tensor](self.weights), rate)
        if self.log_due:
            self.team.require_agreement(self.agent.network)
            return self.team.mean(loss.detach())
        return loss.detach()

    @property
    def log_due(self) -> bool:
        return self.step % self.args.log_every == 0 or self.step == self.args.total_timesteps

    @property
    def finished(self) -> bool:
        return self.step >= self.args.total_timesteps and not self.eval_due

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.RECORDS} | dict(
            agent=self.agent.state_dict(),
            optimizer=self.optimizer.state_dict(),
            checksums=self.checksums,
            rng=torch.get_rng_state(),
            cuda_rng=torch.cuda.get_rng_state(self.team.device) if self.team.device.type == "cuda" else None,
        )

    def prune(self, run_dir: Path) -> None:
        """The checkpoint has no other files."""

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        for name, _ in sorted(state["checksums"].items() ^ self.checksums.items()):
            raise ValueError(f"{name} in {self.args.data_dir or 'the cache'} has changed since the run began")
        vars(self).update({name: state[name] for name in self.RECORDS})
        self.agent.restore(state["agent"])
        self.optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
        if self.team.device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(state["cuda_rng"], self.team.device)


def make_learner(args: Args, team: Team) -> Learner:
    width = args.mlp_width if args.network == "mlp" else args.num_layers * (args.width + args.feedforward_width)
    require_memory(args.batch_size * 100 * width + 8 * width**2, "--batch-size or the widths", team.device)
    pairs = load_pairs(args)
    return Learner(args, team, pairs, tokenize_lessons([pair for pair in pairs if pair.lessons], args, team.device))


def examine(agent: Agent, pair: Pair, each_step: Hook) -> tuple[dict[str, Arrays], Episode]:
    """Each policy's outcomes on the pair's tests, and an episode of the learner's to show."""
    tokenizer = Tokenizer(pair.robot, agent.args)

    def learned(scene: Scene) -> np.ndarray:
        each_step()
        return agent.act(tokenizer, scene)

    errors = [np.square(learned(pair.robot.observe(test.states, test.goals)) - test.actions) for test in pair.tests]
    played, imitation = pair.attempt(learned), dict(action_error=np.concatenate(errors))
    if not len(pair.radii):  # without goals, there is no reward to score it by
        return dict(eval=imitation), played[0]
    return dict(eval=pair.outcomes(played) | imitation) | pair.references, played[0]


def evaluate(agent: Agent, pairs: list[Pair], video: Path | None, each_step: Hook = lambda: None) -> dict[str, float]:
    """Scores by pair, and their means over each split and over each family's seen bodies."""
    means, returns, shown = defaultdict(list), [], {}
    for pair in pairs:
        outcomes, episode = examine(agent, pair, each_step)
        shown[body_of(pair.name)], split = (pair, episode), split_of(pair.name, from_tensor(agent.trained_pairs))
        groups = [f"_pairs/{pair.name}", f"_{split}"]
        if split == "seen":
            groups[1:] = ["", f"_seen_{re.split(r'[0-9/]', pair.name)[0]}"]
            returns += [*outcomes["eval"].get("episodic_return", [])]
        for policy, group in product(outcomes, groups):
            for measure, values in outcomes[policy].items():
                means[f"{policy}{group}/{measure}"].append(values.mean())
    if returns:
        means |= {"eval/episodic_return_std": [np.std(returns)], "eval/episodic_return_max": [max(returns)]}
    try:
        if video:
            write_video(video, grid([film(pair, episode, each_step) for pair, episode in shown.values()]), fps=20)
    except OSError:
        each_step()  # Ctrl-C stops ffmpeg too, and the run must still save
        raise
    return {tag: float(np.mean(values)) for tag, values in means.items()}


def film(pair: Pair, episode: Episode, each_step: Hook) -> list[np.ndarray]:
    """The episode's frames, with its goals in green and the pair's name."""
    robot, mujoco, frames = pair.robot, pair.robot.mujoco, []
    scene = robot.observe(episode.states, episode.goals)
    targets = scene.sites + scene.errors  # [T + 1, G, 3]
    points = np.concatenate([scene.data["xipos"][:, 1:], targets], axis=1).reshape(-1, 3)
    camera = mujoco.MjvCamera()
    camera.lookat, camera.elevation = (points.min(0) + points.max(0)) / 2, -60
    camera.distance = 1.2 * np.linalg.norm(np.ptp(points, axis=0)) + 0.6
    robot.model.vis.quality.offsamples = robot.model.vis.quality.shadowsize = 0  # they cost more than the rest
    with mujoco.Renderer(robot.model, 160, 160) as renderer:
        for data, goals in zip(robot.visit(episode.states), targets, strict=True):
            mujoco.mj_fwdPosition(robot.model, data)
            renderer.update_scene(data, camera)
            for goal, radius in zip(goals, pair.radii, strict=True):
                look = mujoco.mjtGeom.mjGEOM_SPHERE, np.full(3, radius), goal, np.eye(3).ravel(), [0, 0.7, 0.2, 0.5]
                mujoco.mjv_initGeom(renderer.scene.geoms[renderer.scene.ngeom], *look)
                renderer.scene.ngeom += 1
            image = Image.fromarray(renderer.render())
            ImageDraw.Draw(image).text((4, 2), pair.name, "white", stroke_width=1, stroke_fill="black")
            frames.append(np.asarray(image))
            each_step()
    return frames


def grid(films: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Films side by side. One that has ended holds its last frame."""
    columns = math.ceil(math.sqrt(len(films)))
    films = films + [[np.zeros_like(films[0][0])]] * (-len(films) % columns)
    frames = []
    for step in range(max(map(len, films))):
        tiles = [film[min(step, len(film) - 1)] for film in films]
        frames.append(np.vstack([np.hstack(tiles[first : first + columns]) for first in range(0, len(tiles), columns)]))
    return frames


def describe(step: int, score: dict[str, float]) -> str:
    measure = MEASURES[0] if any(tag.endswith(MEASURES[0]) for tag in score) else "action_error"
    tags = {split: f"eval_{split}/{measure}".replace("_seen", "") for split in SPLITS}
    by_split = ", ".join(f"{split} {score[tag]:.3f}" for split, tag in tags.items() if tag in score)
    total = f"return {score['eval/episodic_return']:.1f}; " if "eval/episodic_return" in score else ""
    return f"step {step}: {total}{measure}: {by_split}"


def print_table(agent: Agent, pairs: list[Pair], score: dict[str, float]) -> None:
    trained = from_tensor(agent.trained_pairs)
    rows = {f"_pairs/{pair.name}": f"{pair.name} ({split_of(pair.name, trained)})" for pair in pairs}
    rows |= {f"_{split}".replace("_seen", ""): f"all {split}" for split in SPLITS}
    width = max(map(len, rows.values()))
    print(" " * width + "".join(f"{measure:>24}" for measure in MEASURES))
    print(" " * width + f"{'learner':>10}{'expert':>7}{'random':>7}" * len(MEASURES) + "  action_error")
    for group, title in ((group, title) for group, title in rows.items() if f"eval{group}/action_error" in score):
        cells = [score.get(f"{policy}{group}/{measure}", math.nan) for measure, policy in product(MEASURES, POLICIES)]
        layout = "{:10.2f}{:7.2f}{:7.2f}" * 2 + "{:10.1f}{:7.1f}{:7.1f}" * 2 + "{:14.4f}"
        print(title.ljust(width) + layout.format(*cells, score[f"eval{group}/action_error"]).replace("nan", "  -"))


def set_up(args: Args) -> torch.device:
    device = set_up_torch(args)
    try:
        if args.capture_video:
            print(f"renderer: {choose_renderer(required=True)}")
    except ValueError as error:
        raise UserError(str(error)) from error
    return device


def evaluate_saved(args: Args) -> dict[str, float]:
    run_dir, state = Path(args.run_dir or ""), dict[str, Any]()
    check_settings(args, free={"num_eval_episodes", "test_pairs", "data_dir"})
    if args.snapshot and not (run_dir / args.snapshot).is_file():
        found = ", ".join(str(path.relative_to(run_dir)) for path in sorted(run_dir.rglob("*.pt")))
        raise UserError(f"{run_dir} has no {args.snapshot}: give --snapshot one of {found}")
    agent, pairs = Agent(args).to(set_up(args)), load_pairs(args)
    files = [args.snapshot] if args.snapshot else CHECKPOINTS
    path = load_first_whole([run_dir / file for file in files], state.update)
    agent.restore(state["agent"])
    score = evaluate(agent, pairs, run_dir / "videos" / f"eval-{state['step']}.mp4" if args.capture_video else None)
    print_table(agent, pairs, score)
    print(f"{describe(state['step'], score)}, from {path}")
    return score


def record_evaluation(learner: Learner, run: Run) -> None:
    video = run.dir / "videos" / f"{learner.step}.mp4" if learner.args.capture_video else None
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"):
        score = evaluate(learner.agent, learner.pairs, video, run.safe_point)
    learner.score, learner.eval_due = score, False
    run.log(score)
    tqdm.write(describe(learner.step, score))
    if (merit := score.get("eval/episodic_return", -score["eval/action_error"])) > learner.best:
        learner.best = merit
        run.keep_weights("best.pt")


def train_step(learner: Learner, run: Run) -> None:
    args = learner.args
    with run.timing("update"):
        learner.team.share(True)
        loss = learner.update()
    if learner.log_due:
        require_finite(loss=loss)
        run.log({"losses/loss": loss.item()})
    if args.keep_every and learner.step % args.keep_every == 0:
        run.keep_weights(f"snapshots/{learner.step}.pt")
    learner.eval_due = learner.step == args.total_timesteps or learner.step % (args.eval_every or math.inf) == 0


def assist(learner: Learner) -> None:
    """The life of every process but the first, which says when to stop so that it can save before."""
    for number in (s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")):
        signal.signal(number, signal.SIG_IGN)
    if state := learner.team.share():
        learner.load_state_dict(torch.load(io.BytesIO(state), "cpu", weights_only=True), Path())
        while learner.team.share():
            learner.update()


@contextmanager
def leading(learner: Learner) -> Iterator[Run]:
    """Opens the run, and gives the other processes the state that it starts from."""
    try:
        with Run(learner.args, learner).open() as run:
            torch.save(learner.state_dict(run.dir), state := io.BytesIO())
            learner.team.share(state.getvalue())
            yield run
    finally:
        with suppress(RuntimeError):  # they may have gone already
            learner.team.share(False)


def announce(learner: Learner) -> None:
    args, team, dataset = learner.args, learner.team, learner.dataset
    processes = f", {team.size} processes" if team.size > 1 else ""
    print(f"bc_transformer on {args.env_id}, preset {args.preset}, seed {args.seed}, device {team.device}{processes}")
    print(f"{sum(weight.numel() for weight in learner.weights):,} parameters")
    print(f"data: {dataset.rows:,} rows, {dataset.tokens.nbytes / 1e9:.2f} GB")


def train(args: Args) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    check_settings(args, free={"total_timesteps"})  # before any time is spent on recording
    with (team := Team(set_up(args))).assembled():
        start, learner = time.monotonic(), make_learner(args, team)
        collecting = time.monotonic() - start
        if team.rank:
            assist(learner)
            return {}
        announce(learner)
        with leading(learner) as run:
            run.started -= collecting
            run.seconds["time/collect"] = run.seconds.get("time/collect", 0) + collecting
            while not learner.finished:
                (record_evaluation if learner.eval_due else train_step)(learner, run)
                run.safe_point()
    print_table(learner.agent, learner.pairs, learner.score)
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
