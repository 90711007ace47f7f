"""Upgrades the runs of c51_bsuite.py that are plain C51. The others are for `solorl-c51-sweep`."""

import io
import json
import math
import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from common.ring import chunk_path
from solorl_tasks.checked import layer_of
from solorl_tasks.games import steps_per_action
from solorl_tasks.stand_in import StandIn, spaces_of
from solorl_tasks.suites import LITERAL, suite
from solorl_tools.migrations.base import Files, Migration, State, adam_moments, adam_state, split_observations

# The settings that have moved to the sweep, with the values at which they do nothing.
OFF: State = dict(ensemble_size=1, mask_probability=1.0, prior_scale=0.0, dropout=0.0, priority="uniform")
OFF |= dict(stop_when_solved=False, novelty_bonus=0.0, slow_down_every=0, decay_updates=0)
THEIR_OPTIONS = ("ensemble_policy", "priority_exponent", "priority_beta_steps")
# What bsuite's ids had without asking, in formats 1 and 2.
BSUITE_DEFAULTS: State = dict(novelty_bonus=[10.0], slow_down_every=[25_000, None], decay_updates=[2_000])


def is_c51(settings: State) -> bool:
    return {"n_atoms", "ensemble_size"} <= settings.keys()


def switched_on(settings: State) -> State:
    return {name: settings[name] for name, off in OFF.items() if settings.get(name, off) != off}


def is_plain(settings: State) -> bool:
    """Whether an old run has one id, and uses nothing that has moved. A smoke test may lose bsuite's old defaults."""
    if not is_c51(settings):
        return False
    used = switched_on(settings)
    if suite(settings["env_id"]) != "bsuite":
        return not used
    are_defaults = all(value in BSUITE_DEFAULTS.get(name, ()) for name, value in used.items())
    is_one_id = bool(re.fullmatch(r"\w+/\d+", settings["env_id"]))
    return is_one_id and (not used or (settings["preset"] == "debug" and are_defaults))


def is_c51_file(weights: dict[str, Tensor]) -> bool:
    return {"online.layers.0.weight", "unit", "leader"} <= weights.keys()


def is_plain_file(weights: dict[str, Tensor]) -> bool:
    """Whether they are one network's. A prior is part of its values, so plain C51 cannot do without it."""
    return is_c51_file(weights) and len(weights["online.layers.0.weight"]) == 1 and "prior.layers.0.bias" not in weights


def task_settings(old: State) -> State:
    """The settings for the environment that an old run may lack, with the values that show it what it saw."""
    before = dict(env_kwargs="{}", max_episode_steps=0, obs_keys=LITERAL, encoder_type="state", image_size=48)
    settings = {name: old.get(name, value) for name, value in before.items()}
    return settings | dict(obs_keys="") if suite(old["env_id"]) == "bsuite" else settings


class Renumbered(NamedTuple):
    """Where an old chunk's rows go. A terminal step's row held the next first observation, and now they are two."""

    start: int
    stop: int
    sources: np.ndarray  # each new row's place in the old chunk
    age: np.ndarray


def stack_of(old: State) -> State:
    """The training state of the one agent, under the same names for both formats."""
    if old["format"] == 1:
        stack = old["stack"]
        sums, largest = stack["range"]
        return stack | dict(sums=sums, largest=largest, env=stack["envs"]["each"][0], chunks=stack["replay"])
    names = dict(optimizer="live.optimizer", sums="range.sums", largest="range.largest", chunks="replay files")
    names |= {name: name for name in ("updates", "updates_owed", "loss", "envs")}
    stack = {name: old[f"current.{path}"] for name, path in names.items()}
    return stack | dict(agents=old["live_agents"], env=stack["envs"]["each.0"])


class C51Bsuite(Migration):
    script = "c51_bsuite"

    @staticmethod
    def fits(settings: State, weights: dict[str, Tensor]) -> bool:
        return is_plain(settings) if settings else is_plain_file(weights)

    def new_settings(self) -> State:
        if lost := switched_on(self.old_settings):
            flags = ", ".join(map(self.module.flag, lost))
            print(f"note: {self.run_dir} is a debug run, and goes on as plain C51, without {flags}")
        settings = super().new_settings() | task_settings(self.old_settings) | dict(old_env=True)
        return {name: value for name, value in settings.items() if name not in (*OFF, *THEIR_OPTIONS)}

    @cached_property
    def env(self) -> gym.Env:
        """For its wrappers and spaces. It needs no simulator if the run has recorded those."""
        if (self.run_dir / "spaces.json").exists():
            return self.module.wrapped(StandIn(self.run_dir), self.args)
        return self.module.make_env(self.args)

    @cached_property
    def example(self) -> dict[str, Tensor]:
        return self.env.reset(seed=0)[0]

    # ---- Weights ----

    def new_weights(self, old: State) -> dict[str, Tensor]:
        """The old ones have a first dimension for the agents, and their layers are one list."""
        weights = {name: weight for name, weight in old["agent"].items() if name not in ("leader", "unit")}
        num_convs = sum(weights[name].ndim == 5 for name in weights if re.fullmatch(r"online\..*\.weight", name))
        if not self.settings and not num_convs:
            print("note: if this agent saw K vectors at once, its input number i of frame k is at i * K + k")
        new = dict(unit=old["agent"]["unit"][0])
        for name, weight in weights.items():
            if match := re.fullmatch(r"(online|target)\.layers\.(\d+)\.(\w+)", name):
                network, number, part = match[1], int(match[2]), match[3]
                place = f"convs.{2 * number}" if number < num_convs else f"mlp.{2 * (number - num_convs)}"
                is_wrapped = f"{network}.layers.{number}.norm" in weights and part in ("weight", "bias")
                new[f"{network}.{place}.{'layer.' * is_wrapped}{part}"] = self.reshaped(name, weight)
            elif not name.startswith("novelty."):
                new[name] = weight
        return new

    def reshaped(self, name: str, old: Tensor) -> Tensor:
        """One layer's weight, bias or norm, or Adam's moment for it, as torch's layers have them."""
        if name.endswith(".bias"):
            return old.flatten()
        new = old[0].T if name.endswith(".weight") and old.ndim == 3 else old[0]
        if name.endswith((".layers.0.weight", ".layers.0.top_input")) and self.settings and "image" not in self.example:
            new = new.unflatten(1, (-1, self.settings["frame_stack"])).mT.flatten(1)  # the frames were interleaved
        return new.contiguous()

    def optimizer(self, old: State, stack: State) -> State:
        names = [name for name in old["agent"] if re.fullmatch(r"online\..*\.(weight|bias)", name)]
        # Format 1 dropped the moments of an agent that had played all its episodes.
        saved = adam_moments(stack["optimizer"]) if stack["agents"] else [{}] * len(names)
        moments = [
            {key: value if key == "step" else self.reshaped(name, value) for key, value in entry.items()}
            for name, entry in zip(names, saved, strict=False)
        ]
        return adam_state(moments, lr=self.settings["learning_rate"], eps=self.settings["adam_eps"], fused=True)

    # ---- The loop and the episode in progress ----

    def generators(self, old: State) -> State:
        """Format 1 drew nothing from torch's, and did not save it."""
        return dict(cpu=torch.Generator().manual_seed(self.settings["seed"]).get_state()) | super().generators(old)

    def training_state(self, old: State) -> State:
        stack, repeat = stack_of(old), steps_per_action(self.args)
        (gain,), (cost,) = np.asarray(stack["sums"]).tolist()
        attributes = dict(optimizer=self.optimizer(old, stack), recent_gain=gain, recent_cost=cost)
        attributes["largest_return"] = float(stack["largest"][0])
        progress = {name: old[name] for name in ("step", "score", "best_return")}
        progress |= {name: stack[name] for name in ("updates", "updates_owed")}
        progress["episodes_left"] = math.inf if stack["agents"] else 0
        progress["episodes"] = [(total, length * repeat) for total, length in stack["envs"]["completed"]]
        progress["losses"] = {tag: float(loss) for tag, loss in stack["loss"].items() if "one_step" not in tag}
        # A finished run's chunks may have been deleted.
        chunks = [self.renumbered.get(tuple(chunk), chunk)[:2] for chunk in stack["chunks"]]
        stores = dict(replay=dict(chunks=chunks), episode=self.episode_in_progress(old, stack))
        return dict(attributes=attributes, progress=progress, stores=stores)

    def episode_in_progress(self, old: State, stack: State) -> State:
        envs, env = stack["envs"], stack["env"]
        length, total = int(envs["lengths"][0]), float(envs["returns"][0])
        saved = dict(total=total, earlier_steps=old["step"] - length * steps_per_action(self.args))
        if "layers" not in env:
            return saved | dict(number=env["episode"], actions=env["actions"], bsuite=None)
        # Of a bsuite episode so far, only the latest frames, the length and the return were kept, or are needed.
        frames = self.vectors(np.asarray(envs["frames"][0])).tolist()
        shown = zip((frames[:1] * length + frames)[-length - 1 :], [0.0] * length + [total], strict=True)
        task = dict(layers=env["layers"], rows=env["rows"], digits=old.get("mnist_checksum"), shown=list(shown))
        return saved | dict(number=int(envs["episodes"][0]), actions=[0] * length, bsuite=task)

    # ---- The replay ----

    def vectors(self, obs: np.ndarray) -> np.ndarray:
        """deep_sea's one-hot grid was stored as its index."""
        if obs.dtype.kind != "i":
            return obs
        return (obs == np.arange(self.example["vector"].shape[-1])).astype(np.float32)

    @property
    def old_replay(self) -> Path:
        env_id = self.settings["env_id"]
        return self.run_dir / "replay" / (env_id.split("/")[0] if suite(env_id) == "bsuite" else "gymnasium")

    @cached_property
    def renumbered(self) -> dict[tuple[int, int], Renumbered]:
        chunks: dict[tuple[int, int], Renumbered] = {}
        ends: dict[int, tuple[int, int]] = {}  # by an old chunk's end: the new one's, and the age of its last row
        for path in sorted(self.old_replay.glob("rows-*.npz")):
            try:
                with np.load(path) as arrays:
                    columns = dict(arrays)
            except Exception:  # a kill leaves the newest half written, and no checkpoint names that one
                continue
            terminated, old_age = columns["terminated"][:, 0], columns["age"]
            old_start, old_stop = map(int, path.stem.split("-")[1:])
            start, last_age = ends.get(old_start) or max([(old_start, 0), *ends.values()])
            sources = np.repeat(np.arange(len(terminated)), 1 + terminated)
            is_first = (np.diff(sources, prepend=-1) == 0) | (old_age[sources] == 0)
            index = np.arange(len(sources))
            age = index - np.maximum.accumulate(np.where(is_first, index, -1 - last_age))
            stop, kept = start + len(sources), min(len(sources), self.settings["buffer_size"])
            chunks[old_start, old_stop] = Renumbered(stop - kept, stop, sources[-kept:], age[-kept:].astype(np.int32))
            ends[old_stop] = (stop, int(age[-1]))
        return chunks

    def new_columns(self, old: State, chunk: Renumbered) -> State:
        obs, is_step = old["obs"][chunk.sources, 0], chunk.age > 0
        columns = {name: old[name][chunk.sources, 0] * is_step for name in ("action", "reward", "terminated")}
        columns |= dict(action=columns["action"][:, None].astype(np.float32), age=chunk.age)
        if layer_of(self.env, self.module.Pixels):
            return split_observations(columns | dict(obs=obs), self.settings["image_size"])
        return columns | (dict(image=obs) if "image" in self.example else dict(vector=self.vectors(obs)))

    def other_files(self) -> Files:
        """The old chunks stay in their folder, below the new ones."""
        for old_chunk, chunk in self.renumbered.items():
            with np.load(chunk_path(self.old_replay, *old_chunk)) as arrays:
                np.savez(buffer := io.BytesIO(), **self.new_columns(dict(arrays), chunk))
            yield chunk_path(Path("replay"), chunk.start, chunk.stop), buffer.getvalue()
        if not (self.run_dir / "spaces.json").exists():
            yield Path("spaces.json"), json.dumps(spaces_of(self.env)).encode()
