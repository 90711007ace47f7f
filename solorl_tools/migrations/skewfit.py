"""Upgrades the runs of skewfit.py.

Formats 1 and 2 could stop inside an iteration, and format 3 only between two. Such a run keeps its weights, optimisers,
episodes and log, and its step goes back to the start of that iteration, which resuming then plays whole. Finishing the
iteration here would change the weights and their score, and skipping its updates could skip the goal model's warm-up.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from solorl_tasks.goal_gym import registered_limit
from solorl_tasks.goal_scores import coverage
from solorl_tools.migrations.base import Files, Migration, State

COUNTERS = ("step", "iterations", "model_updates", "updates", "visits", "score", "best_return")
OPTIMIZERS = ("model_optimizer", "critic_optimizer", "actor_optimizer")


class SkewFit(Migration):
    script = "skewfit"
    added_settings: ClassVar = dict(env_kwargs="{}", max_episode_steps=0)

    def __init__(self, run_dir: Path | None) -> None:
        super().__init__(run_dir)
        script = self.module

        def evaluate_weights(args: Any, state: State, video: Path) -> dict[str, float]:
            """An evaluation that was due is one of training's, which also log the coverage."""
            return script.evaluate_weights(args, state, video) | coverage(state["progress"]["visits"])

        self.module: Any = SimpleNamespace(**vars(script) | dict(evaluate_weights=evaluate_weights))

    @staticmethod
    def fits(settings: State, weights: dict[str, Tensor]) -> bool:
        return "skew_alpha" in settings if settings else {"latent_scale", "critics.0.weight"} <= weights.keys()

    def new_settings(self) -> State:
        """A goal environment with no registered limit was cut at --horizon, and so had no action repeat."""
        settings = super().new_settings()
        record = self.run_dir / "actions.json"
        may_be_cut = record.exists() and json.loads(record.read_bytes())["repeat"] == 1
        if may_be_cut and not registered_limit(settings["env_id"]):
            settings["max_episode_steps"] = settings["horizon"]
        return settings

    def new_weights(self, old: State) -> dict[str, Tensor]:
        weights = old["agent"]
        policy_inputs = weights["policy.0.weight"].shape[1]
        action_size = weights["critics.0.weight"].shape[1] - policy_inputs
        extra_size = policy_inputs - 2 * len(weights["latent_mean"])
        sizes = torch.tensor([action_size, extra_size, *weights["background"].shape])
        return dict(spread=torch.ones_like(weights["background"]), sizes=sizes) | weights

    def training_state(self, old: State) -> State:
        if old["format"] == 1:
            optimizers = old["optimizers"]
            chunks = old["replay"]
            candidates, weights = old["skew"]
        else:
            optimizers = [old[f"agent.optimizers.{number}"] for number in range(len(OPTIMIZERS))]
            chunks = old["replay files"]
            candidates, weights = old["replay.candidates"], old["replay.weights"]
        progress = {name: old[name] for name in COUNTERS}
        if old["skew_due"] or old["updates_owed"]:
            print(f"{self.run_dir}: a checkpoint lies inside iteration {old['iterations']}, which it will play again")
            progress |= dict(step=old["iteration_start"], iterations=old["iterations"] - 1)
        candidates = candidates - candidates // (self.settings["horizon"] + 2)  # goals lay among the frames
        stores = dict(replay=dict(chunks=chunks, candidates=candidates, weights=weights))
        return dict(attributes=dict(zip(OPTIMIZERS, optimizers, strict=False)), progress=progress, stores=stores)

    def other_files(self) -> Files:
        yield from self.chunks("replay", self.new_columns)

    def new_columns(self, old: State) -> State:
        """An episode's goal was its last observation, and its actions were flat."""
        actions = old["action"].reshape(len(old["action"]), self.settings["horizon"], -1)
        return dict(obs=old["obs"][:, :-1], goal=old["obs"][:, -1], action=actions)
