"""Upgrades the runs of genrl.py."""

import json
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from solorl_tasks.data_settings import NO_ENV, RGB_OR_RENDER
from solorl_tasks.opening import registered_env
from solorl_tasks.stand_in import spaces_of
from solorl_tools.migrations.base import Files, Migration, State, keys_before_obs_keys
from solorl_tools.migrations.stored_data import StoredData

NEW_NAMES = dict(prompt="connector.prompt", action_space="actor.action_space")


class GenRL(Migration):
    script = "genrl"
    added_settings: ClassVar[State] = dict(old_env=True)

    @staticmethod
    def fits(settings: State, weights: dict[str, Tensor]) -> bool:
        return "connector.space" in weights

    @cached_property
    def data(self) -> StoredData | None:
        """None for a run that collects its own episodes, whose layout has not changed."""
        if not self.old_settings["data_dir"]:
            return None
        return StoredData(self.run_dir, self.old_settings, pixels=True, keeps_limit=True)

    def new_settings(self) -> State:
        self.settings = super().new_settings() | (dict(data_dir=self.data.data_dir) if self.data else {})
        if self.old_settings.get("obs_keys", RGB_OR_RENDER) != RGB_OR_RENDER:
            return self.settings
        if self.settings["env_id"] == NO_ENV:
            return self.settings | dict(obs_keys="")
        with registered_env(self.args) as env:
            keys = keys_before_obs_keys(env.observation_space, pixels=True)
        return self.settings | dict(obs_keys=keys)

    def new_weights(self, old: State) -> dict[str, Tensor]:
        return {NEW_NAMES.get(name, name): weight for name, weight in old["agent"].items()}

    def generators(self, old: State) -> State:
        """Format 1 has none, since every episode and update seeds its own."""
        return dict(cpu=torch.Generator().get_state()) | super().generators(old)

    def training_state(self, old: State) -> State:
        prefix = "optimizers."
        in_format_2 = {path.removeprefix(prefix): saved for path, saved in old.items() if path.startswith(prefix)}
        optimizers = old["optimizers"] if old["format"] == 1 else in_format_2
        checksum = self.data.checksum(old["data_checksum"]) if self.data else old["data_checksum"]
        return dict(
            attributes={f"{part}_optimizer": saved for part, saved in optimizers.items()},
            progress={name: old[name] for name in ("step", "score", "best_return")},
            stores=dict(data=dict(checksum=checksum)),
        )

    def evaluation_is_due(self, old: State) -> bool:
        return super().evaluation_is_due(old) and self.settings["env_id"] != NO_ENV

    def other_files(self) -> Files:
        if self.data:
            yield from self.data.files()
        if self.settings["env_id"] != NO_ENV and not (self.run_dir / "spaces.json").exists():
            with self.module.user_env(self.args) as env:
                yield Path("spaces.json"), json.dumps(spaces_of(env)).encode()
