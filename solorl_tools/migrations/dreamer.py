"""Upgrades the runs of dreamer.py."""

import json
import re
from functools import partial
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
from torch import Tensor

from solorl_tasks.checked import layer_of
from solorl_tasks.data_settings import NO_ENV, RGB_OR_RENDER
from solorl_tasks.observations import Senses
from solorl_tasks.opening import registered_env
from solorl_tasks.sensors import listed
from solorl_tasks.stand_in import spaces_of
from solorl_tools.migrations.base import Files, Migration, State, keys_before_obs_keys, split_observations
from solorl_tools.migrations.stored_data import StoredData

COUNTERS = ("step", "updates", "updates_owed", "losses", "score", "best_return")
NETWORKS = r"^(encoder|decoder)\."


class Dreamer(Migration):
    script = "dreamer"
    added_settings: ClassVar[State] = dict(standardise=False, obs_keys=RGB_OR_RENDER, old_env=True)

    @staticmethod
    def fits(settings: State, weights: dict[str, Tensor]) -> bool:
        return {"train_ratio", "replay_context"} <= settings.keys() if settings else "scaler.fitted" in weights

    def new_settings(self) -> State:
        self.settings = settings = super().new_settings()
        self.pixels = settings["encoder_type"] == "pixel"
        self.has_env = settings["env_id"] != NO_ENV
        if settings["obs_keys"] == RGB_OR_RENDER:
            settings["obs_keys"] = ""
            if self.pixels:
                settings["sensors"] = ""  # it ignored them
            if self.has_env and not settings["sensors"]:
                with registered_env(self.args) as env:
                    settings["obs_keys"] = keys_before_obs_keys(env.observation_space, self.pixels)
        self.data = None
        if settings["data_dir"]:
            self.data = StoredData(self.run_dir, dict(settings), self.pixels, self.stored_sensors())
            settings["data_dir"] = self.data.data_dir
        return {name: value for name, value in settings.items() if name not in ("data_limit", "relabel_rewards")}

    def missing(self, new: State, written: Path) -> str:
        if self.data and self.data.changes_rows and not self.data.source:
            return f"its data, {self.old_settings['data_dir']}, which is to be limited or relabelled"
        return super().missing(new, written)

    def stored_sensors(self) -> list[str]:
        """The arrays that an offline run took from other tools' files: those that its environment showed."""
        if not self.has_env:
            return listed(self.settings["sensors"])
        with self.module.make_env(self.args) as env:
            senses = layer_of(env, Senses)
            return senses.vectors if isinstance(senses.env.observation_space, gym.spaces.Dict) else []

    def new_weights(self, old: State) -> dict[str, Tensor]:
        """The encoder and the decoder have a network for each part of an observation, under that part's name."""
        if any(name.startswith("encoder.frame_net.") for name in old["agent"]):
            names = [re.sub(NETWORKS + "frame_net", r"\1.image", name) for name in old["agent"]]
            names = [re.sub(NETWORKS + "vector_net", r"\1.vector", name) for name in names]
        else:
            part = "image" if "scaler.centre" in old["agent"] else "vector"
            names = [re.sub(NETWORKS, rf"\1.{part}.", name) for name in old["agent"]]
        return dict(zip(names, old["agent"].values(), strict=True))

    def first_optimizer(self, old: State) -> State:
        """Format 1 has only the moments. The weights that learn come in the order of the file's."""
        fixed = self.module.modules_of(self.settings["freeze"]) | {"scaler", "return_range", "slow_critic"}
        owners = [name.split(".")[0] for name in old["agent"] if name.split(".")[0] not in fixed]
        shares = [self.settings["actor_rate"] if owner == "actor" else 1 for owner in owners]
        groups = [dict(lr=self.settings["learning_rate"] * share, params=[index]) for index, share in enumerate(shares)]
        return dict(state={0: dict(old["optimizer"])}, param_groups=groups)

    def training_state(self, old: State) -> State:
        is_first = old["format"] == 1
        progress = {name: old[name] for name in COUNTERS}
        memory = old["sampler" if is_first else "replay"]
        if self.data:
            stores = dict(data=memory | dict(checksum=self.data.checksum(old["data_checksum"])))
        else:
            names = (
                ("actions", "latent", "replay") if is_first else ("episode.actions", "episode.latent", "replay files")
            )
            actions, latent, chunks = (old[name] for name in names)
            episode = self.episode(old["episodes"], [action.tolist() for action in actions[1:]], chunks)
            if not is_first:
                episode["total"] = sum(old["episode.rewards"])
            stores = dict(replay=memory | dict(chunks=chunks), episode=episode)
            progress["memory"] = None if latent is None else (latent, actions[-1][None].clone())
        optimizer = self.first_optimizer(old) if is_first else old["optimizer"]
        return dict(attributes=dict(optimizer=optimizer), progress=progress, stores=stores)

    def evaluation_is_due(self, old: State) -> bool:
        return self.has_env and super().evaluation_is_due(old)

    def other_files(self) -> Files:
        if self.data:
            yield from self.data.files()
        frame_size = self.settings["image_size"] if self.pixels else 0
        yield from self.chunks("replay", partial(split_observations, frame_size=frame_size))
        if self.has_env and not (self.run_dir / "spaces.json").exists():
            with self.module.user_env(self.args) as env:
                yield Path("spaces.json"), json.dumps(spaces_of(env)).encode()
