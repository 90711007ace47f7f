"""bsuite (Osband et al., 2020, https://arxiv.org/abs/1908.03568): its ids as Gymnasium environments, and its MNIST.

bsuite itself is imported late, since that takes a second.
"""

import gzip
import math
import re
import zlib
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from common import UserError
from solorl_tasks.games import sticky_schedule
from solorl_tasks.suites import seed_of

GIVE_MNIST = "give --mnist-dir a folder that has its files, or that they may be downloaded to"


def requested_ids(env_id: str) -> list[str]:
    """The ids that an --env-id such as bsuite or catch,deep_sea/0-5 names, in bsuite's order."""
    from bsuite.sweep import SWEEP

    wanted = set()
    for part in map(str.strip, env_id.split(",")):
        ids = [name for name in SWEEP if part in ("bsuite", name, name.split("/")[0])]
        if span := re.fullmatch(r"(\w+)/(\d{1,3})-(\d{1,3})", part):
            ids = [f"{span[1]}/{number}" for number in range(int(span[2]), int(span[3]) + 1)]
        if not ids or not set(ids) <= set(SWEEP):
            known = {"bsuite", *SWEEP, *(name.split("/")[0] for name in SWEEP), *gym.registry}
            choices = ", ".join(get_close_matches(part, known)) or "catch/0 or CartPole-v1"
            raise UserError(f"unknown task {part!r}: try {choices}")
        wanted.update(ids)
    return [name for name in SWEEP if name in wanted]


def check_task_settings(args: Any) -> None:
    """Refuses those of a script's settings that would be ignored on bsuite, or change its tasks."""
    if (args.env_kwargs, args.max_episode_steps, args.obs_keys) != ("{}", 0, "") or args.encoder_type == "pixel":
        raise UserError("bsuite's tasks are fixed: drop --env-kwargs, --max-episode-steps, --obs-keys, --encoder-type")
    if args.capture_video:
        raise UserError("bsuite draws no frames: drop --capture-video")
    if any(sticky_schedule(args).values()):
        raise UserError("sticky actions would change bsuite's tasks: drop --sticky-actions")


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
        fix = f"put whole train-images and train-labels idx files in {folder}"
        raise UserError(f"cannot read or download MNIST ({error}): {fix}") from error


@cache
def mnist_checksum(folder: str) -> list[int]:
    return [zlib.crc32(array.tobytes()) for array in read_mnist(folder)]


class BsuiteEnv(gym.Env):
    """One id, with flat observations. `env` is bsuite's own recorder, and `rows` the lines that it has logged.

    bsuite seeds an environment once, so `reset` ignores a seed: the episodes follow from `args.seed` and the stream.
    """

    def __init__(self, env_id: str, args: Any, stream: int) -> None:
        from bsuite import bsuite, sweep
        from bsuite.utils import datasets, wrappers

        self.env_id = env_id
        self.mnist_dir = args.mnist_dir if env_id.startswith("mnist") else None
        if env_id.startswith("mnist") and not args.mnist_dir:
            raise UserError(f"{env_id} needs MNIST: {GIVE_MNIST}")
        digits = self.mnist_dir and read_mnist(self.mnist_dir)
        with mock.patch.object(datasets, "load_mnist", lambda: (digits, None)):
            inner = bsuite.load(env_id.split("/")[0], sweep.SETTINGS[env_id])
        self.env = wrappers.Logging(inner, logger=self)
        self.rows: list[dict[str, float]] = []
        self.layers = [self.env, inner, *([inner.raw_env] if hasattr(inner, "raw_env") else [])]
        for depth, layer in enumerate(self.layers):  # most ids have no seed, and some loaders take none
            if "_rng" in vars(layer):
                layer._rng.seed(seed_of(args, env_id, stream, depth))
        self.num_episodes: int = sweep.EPISODES[env_id]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (math.prod(inner.observation_spec().shape),))
        self.action_space = gym.spaces.Discrete(inner.action_spec().num_values)
        self.spec = EnvSpec(env_id, max_episode_steps=10_000)  # every task ends itself sooner

    def write(self, row: dict[str, Any]) -> None:
        """Called by bsuite's recorder."""
        self.rows.append({name: np.asarray(value).item() for name, value in row.items()})

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return self.env.reset().observation.ravel(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        _, reward, discount, obs = self.env.step(action)
        return obs.ravel(), reward, not discount, False, {}

    def state_dict(self) -> dict[str, Any]:
        """bsuite has no way to save an environment, so this looks for the generators and counters of each layer."""
        layers = [dict[str, Any]() for _ in self.layers]
        for layer, saved in zip(self.layers, layers, strict=True):
            for name, value in vars(layer).items():
                if isinstance(value, np.random.RandomState):
                    saved[name] = [np.asarray(part).tolist() for part in value.get_state()]
                elif name in ("_state", "_context") or isinstance(value, int | float | np.generic):
                    saved[name] = np.asarray(value).tolist()
        return dict(layers=layers, rows=list(self.rows), digits=self.mnist_dir and mnist_checksum(self.mnist_dir))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("digits") and state["digits"] != mnist_checksum(self.mnist_dir):
            raise UserError(f"{self.mnist_dir} has other digits than this run had: give --mnist-dir the same ones")
        self.rows = list(state["rows"])
        for layer, saved in zip(self.layers, state["layers"], strict=True):
            for name, value in saved.items():
                if isinstance(current := vars(layer)[name], np.random.RandomState):
                    current.set_state(tuple(value))
                elif isinstance(value, list):
                    setattr(layer, name, type(current)(*value) if name == "_state" else np.array(value))
                else:
                    setattr(layer, name, value)
