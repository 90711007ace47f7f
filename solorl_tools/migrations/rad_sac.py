"""Upgrades the runs of rad_sac.py."""

import json
import re
from functools import partial
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from solorl_tasks.opening import registered_env
from solorl_tasks.stand_in import spaces_of
from solorl_tools.migrations.base import (
    Files,
    Migration,
    State,
    adam_moments,
    adam_state,
    keys_before_obs_keys,
    split_observations,
)

ENCODER = r"^(encoder|target_encoder|average_policy\.0)"
COUNTERS = ("step", "updates", "updates_owed", "losses", "score", "best_return")


class RadSac(Migration):
    script = "rad_sac"
    added_settings: ClassVar[State] = dict(old_env=True, actor_layer_norm=False, num_colours=0, entropy_per_action=-1.0)

    @staticmethod
    def fits(settings: State, weights: dict[str, Tensor]) -> bool:
        return "data_augs" in settings if settings else {"log_alpha", "critic.heads.0.weight"} <= weights.keys()

    def new_settings(self) -> State:
        self.settings = super().new_settings()
        if self.old_settings.get("obs_keys", "rgb-or-render") != "rgb-or-render":
            return self.settings
        with registered_env(self.args) as env:
            keys = keys_before_obs_keys(env.observation_space, pixels=self.settings["encoder_type"] == "pixel")
        return self.settings | dict(obs_keys=keys)

    def new_weights(self, old: State) -> dict[str, Tensor]:
        weights = {}
        for name, weight in old["agent"].items():
            name = re.sub(ENCODER + r"\.0\.(conv_net\.)?", r"\1.convs.", name)
            weights[re.sub(ENCODER + r"\.1\.", r"\1.standardise.", name)] = weight
        return weights

    def training_state(self, old: State) -> State:
        if old["format"] == 1:
            moments = {name: adam_moments(saved) for name, saved in old["optimizers"].items()}
            actions, chunks = old["actions"], old["replay"]
        else:
            *actor, alpha = adam_moments(old["agent.optimizers.actor"])
            moments = dict(critic=adam_moments(old["agent.optimizers.critic"]), actor=actor, alpha=[alpha])
            actions, chunks = old["episode.actions"], old["replay files"]
        attributes = {
            f"{name}_optimizer": adam_state(
                each, lr=self.settings[f"{name}_lr"], betas=(self.settings[f"{name}_beta"], 0.999), fused=True
            )
            for name, each in moments.items()
        }
        episode = self.episode(old["episodes"], actions, chunks)
        if "episode.total_reward" in old:
            episode["total"] = old["episode.total_reward"]
        stores = dict(replay=dict(chunks=chunks), episode=episode)
        return dict(attributes=attributes, progress={name: old[name] for name in COUNTERS}, stores=stores)

    def other_files(self) -> Files:
        frame_size = self.settings["pre_transform_image_size"] if self.settings["encoder_type"] == "pixel" else 0
        yield from self.chunks("replay", partial(split_observations, frame_size=frame_size))
        if not (self.run_dir / "spaces.json").exists():
            with self.module.user_env(self.args) as env:
                yield Path("spaces.json"), json.dumps(spaces_of(env)).encode()
