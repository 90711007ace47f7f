"""The command `solorl-import`, which converts other tools' episodes into the layout that our scripts read."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import gymnasium as gym
import torch
import tyro
from torch import Tensor

from common import UserError
from solorl_tasks.data_settings import needs_clipping
from solorl_tasks.episodes import EpisodeFile
from solorl_tasks.naming import dm_domain, name_the_task
from solorl_tasks.opening import registered_env
from solorl_tools.foreign_episodes import Relabel, Source


@dataclass
class Options:
    """Convert the .npz episodes of DreamerV2, V-D4RL, DreamerV3, DrQ-v2 or ExORL for dreamer.py and genrl.py."""

    source: tyro.conf.Positional[Path]  # the folder that holds them, at any depth
    destination: tyro.conf.Positional[Path]  # a new folder, to give as --data-dir
    encoder_type: Literal["pixel", "state"] | None = None  # which to take, where a file has both
    sensors: str = ""  # the arrays that make the state, in order, joined by commas; from pixels, kept beside the frames
    data_limit: float = 0  # take only the last files, with at most this many rows in all; 0 takes everything
    env_id: str | None = None  # the environment that they came from, which training then evaluates in
    domain_name: str | None = None  # a dm_control domain, instead of --env-id
    task_name: str | None = None  # its task; the default is the domain's usual one
    env_kwargs: str | None = None  # the environment's arguments, as JSON
    action_repeat: int | None = None  # environment steps per row; 1 for ExORL, and otherwise left to the script
    clip_actions: bool = False  # to -1 to 1, as their environment did; implied by an --env-id with those bounds
    relabel_rewards: bool = False  # compute the task's rewards from the data's `physics`, as ExORL does


def task_rewards(env: gym.Env, repeat: int, file: EpisodeFile) -> Tensor:
    """What the task pays for an agent step into each of the file's states."""
    physics, task = env.get_wrapper_attr("physics"), env.get_wrapper_attr("task")
    states = file.floats("physics").numpy()
    if states.shape[1] != physics.get_state().size:
        raise UserError(f"{file.path} has the physics of another body: fix --env-id")
    rewards = []
    for state in states:
        with physics.reset_context():
            physics.set_state(state)
        rewards.append(float(task.get_reward(physics)))
    return repeat * torch.tensor(rewards)


@contextmanager
def relabelling(settings: dict[str, Any]) -> Iterator[Relabel]:
    """A function from a file to the rewards of the task that the settings name."""
    if not dm_domain(settings.get("env_id", "")):
        raise UserError("--relabel-rewards needs a dm_control task: give --domain-name and --task-name")
    with registered_env(SimpleNamespace(**dict(env_kwargs="{}", max_episode_steps=0, seed=0) | settings)) as env:
        models = set()
        for seed in range(2):
            env.reset(seed=seed)
            models.add(env.get_wrapper_attr("physics").model.ptr.__getstate__())
        if len(models) > 1:  # as reacher moves its target
            raise UserError(f"{settings['env_id']} draws goals that `physics` does not hold: drop --relabel-rewards")
        yield partial(task_rewards, env, settings.get("action_repeat", 1))


def imported_files(source: Source, about: dict[str, Any], relabel: bool = False) -> Iterator[tuple[str, bytes]]:
    """The name and the content of each new file."""
    if relabel:
        with relabelling(about) as rewards_of:
            yield from source.converted(about, rewards_of)
    else:
        yield from source.converted(about)


def settings_to_note(source: Source, options: Options) -> dict[str, Any]:
    """A typed flag beats what the files note, which beats what their layout implies."""
    about: dict[str, Any] = {} if source.about else dict(obs_keys="")
    are_named = len(source.vector_keys) > 1 or (options.sensors and source.vector_keys != ["observation"])
    if are_named:  # an evaluation must see these, in this order
        about["sensors"] = ",".join(source.vector_keys)
    if "physics" in source.first.headers:
        about["action_repeat"] = 1
    names = ("env_id", "domain_name", "task_name", "env_kwargs", "action_repeat")
    typed = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    return source.about | about | name_the_task(typed, source.about, "none")


def import_episodes(options: Options) -> None:
    destination = options.destination.resolve()
    if destination.exists() or destination.is_relative_to(options.source.resolve()):
        raise UserError(f"give a new folder outside {options.source}, and not {options.destination}")
    if not options.data_limit >= 0 or (options.action_repeat is not None and options.action_repeat < 1):
        raise UserError("--data-limit must be at least 0, and --action-repeat at least 1")
    pixels = options.encoder_type == "pixel" if options.encoder_type else None
    source = Source(options.source, pixels, options.sensors.replace(",", " ").split(), int(options.data_limit))
    about = settings_to_note(source, options)
    is_named = bool(options.env_id or options.domain_name)  # an id in a file must not get its module imported
    source.clips_actions = options.clip_actions or (is_named and needs_clipping(source.files, about))
    # Hidden until it is whole, so that no run trains on a part of the data.
    (unfinished := destination.with_name(f".{destination.name}.{os.getpid()}.partial")).mkdir(parents=True)
    try:
        for name, content in imported_files(source, about, options.relabel_rewards):
            (unfinished / name).write_bytes(content)
        unfinished.rename(destination)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    seen = ", ".join(filter(None, [source.frame_key, *source.vector_keys]))
    rewards = f"the rewards of {about['env_id']}" if options.relabel_rewards else "the stored rewards"
    rows = sum(file.rows for file in source.files)
    print(f"{options.destination}: {rows:,} rows from {len(source.files):,} files, with {seen} and {rewards}")


def main(argv: list[str] | None = None) -> None:
    try:
        import_episodes(tyro.cli(Options, args=argv))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
