"""Upgrades the runs of bc_transformer.py."""

import json
from typing import ClassVar

from torch import Tensor

from solorl_tasks.bodies_data import load_pairs
from solorl_tasks.bodies_pairs import GymPair
from solorl_tools.migrations.base import Migration, State


class BcTransformer(Migration):
    script = "bc_transformer"
    added_settings: ClassVar[State] = dict(old_split=True)

    @staticmethod
    def fits(settings: State, weights: dict[str, Tensor]) -> bool:
        return {"design", "trained_pairs"} <= weights.keys()

    def new_weights(self, old: State) -> dict[str, Tensor]:
        return {name: weight for name, weight in old["agent"].items() if name != "design"}

    def converted(self, old: State) -> State:
        """A lone file has the settings of its network, as JSON among its weights."""
        design = json.loads(bytes(old["agent"]["design"].tolist()))
        return super().converted(old) | dict(args=self.settings or dict(preset="fast") | design)

    def training_state(self, old: State) -> State:
        # The built-in experts are recorded anew under other names, and another CPU may change the last digits.
        checksums = old["checksums"] if self.settings["data_dir"] else dict.fromkeys(old["checksums"])
        progress = dict(step=old["step"], score=old["score"], best_return=old["best"])
        return dict(attributes=dict(optimizer=old["optimizer"]), progress=progress, stores=dict(data=checksums))

    def evaluation_is_due(self, old: State) -> bool:
        """An upgrade can enter only an evaluation that has a return."""
        if not (old["eval_due"] and self.settings["data_dir"]):
            return old["eval_due"]
        if any(len(pair.radii) or isinstance(pair, GymPair) for pair in load_pairs(self.args) if pair.lessons):
            return True
        print(f"note: {self.run_dir} was stopped before its evaluation at step {old['step']}: --eval-only makes it")
        return False
