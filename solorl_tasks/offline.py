"""Stored episodes in place of an environment. `args` is dreamer.py's settings."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import torch

from common import UserError
from common.replay import SequenceReplay
from common.ring import require_memory
from solorl_tasks.checked import layer_of
from solorl_tasks.data_settings import (
    GUESSED_REPEAT,
    NO_ENV,
    is_resumed,
    needs_clipping,
    repeat_in,
    repeat_of,
    settings_of_data,
)
from solorl_tasks.episodes import Dataset
from solorl_tasks.naming import dm_domain
from solorl_tasks.observations import Senses
from solorl_tasks.stand_in import StandIn, spaces_of


def refuse_moved_flags(flags: dict[str, Any]) -> None:
    if flags.get("data_limit") or flags.get("relabel_rewards"):
        fix = "train on the folder that it writes, or resume a run with --run-dir alone"
        raise UserError(f"--data-limit and --relabel-rewards have moved to `solorl-import`: {fix}")


def default_settings(flags: dict[str, Any], inherited: dict[str, Any]) -> dict[str, Any]:
    """The defaults of a new run on --data-dir. The data beats what --init-from brings, but for the size of frames."""
    data = Dataset(Path(flags["data_dir"]))
    settings = settings_of_data(data, flags) | dict(encoder_type="pixel" if data.has_frames else "state")
    if flags.get("domain_name"):
        settings["action_repeat"] = repeat_of(data, f"dm_control/{flags['domain_name']}")
    settings["replay_context"] = False  # remembered latent states could take more memory than the data
    typed_order = flags.get("sensors") or (not data.has_frames and flags.get("obs_keys"))
    if settings.get("sensors") and typed_order and typed_order not in (settings["sensors"], settings["obs_keys"]):
        raise UserError(f"{data.folder} holds {settings['sensors']}: choose others with `solorl-import --sensors`")
    kept = {"image_size"} | ({"env_id"} if settings["env_id"] == NO_ENV else set())
    return inherited | settings | {name: inherited[name] for name in kept & inherited.keys()}


def check_data_flags(args: Any, stored: dict[str, Any]) -> None:
    """`stored` has the settings of the run that is resumed or evaluated, if any."""
    if stored and bool(stored["data_dir"]) != bool(args.data_dir):
        raise UserError(f"--data-dir was {stored['data_dir']} in {args.run_dir}: match it, or use another --run-dir")
    if args.eval_only and args.env_id == NO_ENV:
        raise UserError(f"{args.run_dir} was trained without an environment: name one with --env-id")
    if not args.data_dir:
        if args.env_id == NO_ENV:
            raise UserError("--env-id none goes with --data-dir")
        return
    if args.save_episodes == "train":
        raise UserError("offline there are no training episodes: use --save-episodes eval")
    run_is_in_the_data = Path(args.run_dir or args.work_dir).resolve().is_relative_to(Path(args.data_dir).resolve())
    if args.save_episodes != "none" and run_is_in_the_data:
        raise UserError("saved episodes would join the data: keep the run outside --data-dir")


def unguessed_repeat(earlier: dict[str, Any], env_id: str) -> dict[str, Any]:
    """For an environment that is named after a run has trained without one."""
    may_be_guessed = earlier.get("env_id") == NO_ENV and earlier.get("action_repeat") == GUESSED_REPEAT
    if not may_be_guessed or env_id == NO_ENV:
        return {}
    if repeat := repeat_in(earlier["data_dir"], env_id):
        return dict(action_repeat=repeat)
    if dm_domain(env_id):
        return {}
    print(f"note: --action-repeat is 1 unless typed, since {earlier['data_dir']} is not there to tell it")
    return dict(action_repeat=1)


def with_environment(args: Any, env_id: str | None) -> Any:
    """The settings of a policy. A run that trained without an environment must be given one."""
    if (args.env_id == NO_ENV) != bool(env_id):
        raise UserError(f"the run has --env-id {args.env_id}: give load_policy an env_id if, and only if, that is none")
    return replace(args, env_id=env_id, **unguessed_repeat(vars(args), env_id)) if env_id else args


def stand_in_for(env: gym.Env) -> StandIn:
    """For the policy of a run that recorded no spaces."""
    with env, TemporaryDirectory() as folder:
        Path(folder, "spaces.json").write_text(json.dumps(spaces_of(env)))
        stand_in = StandIn(Path(folder))
    return stand_in


def shapes_of(obs: dict[str, torch.Tensor], actions: gym.Space) -> str:
    kind = "discrete" if isinstance(actions, gym.spaces.MultiBinary) else "continuous"
    parts = ", ".join(f"{key} {list(part.shape[2:])}" for key, part in obs.items())
    return f"{parts} and {gym.spaces.flatdim(actions)} {kind} actions"


class Data:
    """The episodes in --data-dir, which must fit the environment that evaluates, if there is one.

    A checkpoint can hold it. That keeps no rows, since resuming reads them again, but refuses other ones.
    """

    def __init__(self, args: Any, stack: int, env: gym.Env | None, device: torch.device) -> None:
        self.dataset = data = Dataset(Path(args.data_dir))
        self.image_size = args.image_size
        if data.has_frames != (args.encoder_type == "pixel"):
            raise UserError(f"{data.folder} holds no {args.encoder_type}s: drop --encoder-type, or use `solorl-import`")
        if env and data.has_frames and not is_resumed(args):
            self.refuse_sharper_frames(env)
        self.clips = needs_clipping(data.files, vars(args))
        size, is_discrete = data.action_space()
        if env and data.numbered_actions:  # the data need not use the last ones
            size = max(size, gym.spaces.flatdim(env.action_space))
        self.action_space: gym.Space = gym.spaces.MultiBinary(size) if is_discrete else gym.spaces.Box(-1, 1, (size,))
        first = next(data.read(args.image_size, size, self.clips)).obs
        self.example = {key: torch.stack([part[0]] * stack)[None] for key, part in first.items()}  # [1, K, ...] each
        stored = shapes_of(self.example, self.action_space)
        if env and stored != (played := shapes_of(env.reset(seed=0)[0], env.action_space)):
            raise UserError(f"{data.folder} has {stored}, but {args.env_id} has {played}: fix --env-id, or give none")
        self.require_room(torch.device("cpu") if args.replay_device == "cpu" else device)

    def refuse_sharper_frames(self, env: gym.Env) -> None:
        stored = min(self.dataset.obs_shape[1:])
        if stored >= self.image_size:
            return
        cameras = layer_of(env, Senses).reset(seed=0)[0]["cameras"]
        if any(min(frame.shape[:2]) > stored for frame in cameras):
            cause = f"{self.dataset.folder} has frames of {stored} pixels, and an evaluation would see sharper ones"
            raise UserError(f"{cause}: use --image-size {stored}")

    def require_room(self, device: torch.device) -> None:
        row_bytes = sum(part[0, 0].nbytes for part in self.example.values()) + 4 * gym.spaces.flatdim(self.action_space)
        fix = "keep a part with `solorl-import --data-limit`" + ", or use --replay-device cpu" * (device.type != "cpu")
        require_memory(self.dataset.rows * row_bytes, device, fix)

    def fill(self, replay: SequenceReplay) -> None:
        self.replay = replay
        steps = 0
        for rows in self.dataset.read(self.image_size, gym.spaces.flatdim(self.action_space), self.clips):
            replay.extend(*rows)
            steps += int((~rows.is_first).sum())
        print(f"data: {len(self.dataset.files):,} files, {steps:,} agent steps")

    def save(self, folder: Path) -> dict[str, Any]:
        return self.replay.memory() | dict(checksum=self.dataset.checksum)

    def prune(self, folder: Path) -> None:
        """It has no files."""

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        """A checksum of None is unknown."""
        if saved["checksum"] not in (None, self.dataset.checksum):
            raise UserError(f"the episodes in {self.dataset.folder} have changed: restore them, or use --init-from")
        self.replay.recall(saved)
