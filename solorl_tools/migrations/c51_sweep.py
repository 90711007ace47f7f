"""Upgrades the runs of c51_bsuite.py that are for extras/c51_sweep.py: stacks, ensembles and the like."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from extras import c51_sweep
from solorl_tasks.bsuite_scores import score_folder
from solorl_tasks.env_stack import COUNTERS, named_ids, plan_stacks
from solorl_tasks.stand_in import spaces_of
from solorl_tools.migrate import CHECKPOINTS, read_weights, serialised
from solorl_tools.migrations.base import FORMAT, Files, Migration, State, adam_moments, adam_state, unpacked
from solorl_tools.migrations.c51_bsuite import is_c51, is_c51_file, is_plain, is_plain_file, task_settings


def stack_of(old: State) -> State:
    """The state of the experiment in progress, under the names of format 1."""
    if old["format"] == 1:
        return old["stack"]
    stack = {path.removeprefix("current."): value for path, value in old.items() if path.startswith("current.")}
    each = [saved for path, saved in stack["envs"].items() if path.startswith("each.")]
    return stack | dict(
        agents=old["live_agents"],
        optimizer=stack["live.optimizer"],
        rngs=[stack[f"live.rngs.{place}"] for place in range(len(old["live_agents"]))],
        envs=stack["envs"] | dict(each=each),
        range=[stack["range.sums"].tolist(), stack["range.largest"].tolist()],
        replay=stack["replay files"],
        priorities=stack["replay"],
    )


class C51Sweep(Migration):
    script = "extras.c51_sweep"
    weight_files = (*Migration.weight_files, "weights/*.pt")

    def __init__(self, run_dir: Path | None) -> None:
        super().__init__(run_dir)
        self.module: Any = SimpleNamespace(**vars(c51_sweep) | dict(evaluate_weights=self.due_evaluation))
        self.plan = plan_stacks(self.args) if run_dir else {}

    @staticmethod
    def fits(settings: State, weights: dict[str, Tensor]) -> bool:
        if settings:
            return is_c51(settings) and not is_plain(settings)
        return is_c51_file(weights) and not is_plain_file(weights)

    def new_settings(self) -> State:
        before = dict(novelty_bonus=0.0, decay_updates=0, old_env=True)
        settings = super().new_settings() | before | self.old_settings | task_settings(self.old_settings)
        if settings["exp_name"] == "c51_bsuite":  # or a report would take it for plain C51
            settings["exp_name"] = "c51_sweep"
        return settings

    def parts(self, obs: np.ndarray) -> dict[str, np.ndarray]:
        """Observations behind two leading axes. Flat bytes are a camera's frame, followed by a vector."""
        if obs.ndim == 5 or obs.dtype != np.uint8:
            return {"image" if obs.ndim == 5 else "vector": obs}
        side = self.settings["image_size"]
        image, vector = np.split(obs, [3 * side * side], axis=2)
        return dict(image=image.reshape(*obs.shape[:2], 3, side, side), vector=vector.copy().view(np.float32))

    def progress(self, old: State) -> State:
        stack = stack_of(old)
        return dict(
            step=old["step"],
            stack=old["index"],
            is_last=old["index"] == len(self.plan) - 1,
            stack_step=stack["step"],
            all_left=not stack["agents"],
            updates=stack["updates"],
            updates_owed=stack["updates_owed"],
            losses={tag: value.item() for tag, value in stack["loss"].items()},
            score=old["score"],
            best_return=old["best_return"] if len(self.plan) == 1 else float("inf"),
        )

    def episodes(self, old: State, ids: list[str]) -> State:
        envs = stack_of(old)["envs"]
        frames = {key: torch.tensor(part) for key, part in self.parts(np.asarray(envs["frames"])).items()}
        saved = dict(ids=ids, frames=frames, completed=[(*episode, None) for episode in envs["completed"]])
        saved |= {name: envs[name].tolist() for name in COUNTERS}
        if "gymnasium" in self.plan:
            return saved | {name: envs["each"][0][name] for name in ("sticky", "actions")}
        digits = old.get("mnist_checksum") if ids[0].startswith("mnist") else None
        return saved | dict(tasks=[dict(layers=env["layers"], rows=env["rows"], digits=digits) for env in envs["each"]])

    def training_state(self, old: State) -> State:
        stack, (name, ids) = stack_of(old), list(self.plan.items())[old["index"]]
        attributes: State = dict(range=dict(zip(("sums", "largest"), stack["range"], strict=True)))
        if stack["agents"]:  # or else nothing trains again
            optimizer, options = stack["optimizer"], dict(lr=self.args.learning_rate, eps=self.args.adam_eps)
            if old["format"] == 1:
                optimizer = adam_state(adam_moments(optimizer), fused=True, **options)
            attributes |= dict(live=stack["agents"], optimizer=optimizer, rngs=dict(enumerate(stack["rngs"])))
        replay = dict(chunks=stack["replay"], **stack["priorities"])
        stores = {"episodes": self.episodes(old, ids), f"replay/{name}": replay}
        return dict(attributes=attributes, progress=self.progress(old), stores=stores)

    def generators(self, old: State) -> State:
        """Format 1 has only the agents' own."""
        return dict(cpu=torch.Generator().manual_seed(self.args.seed).get_state()) | super().generators(old)

    def attributes_of_a_copy(self, old: State) -> State:
        return super().attributes_of_a_copy({path.replace("current.live.", "agent."): old[path] for path in old})

    def stock_attributes(self) -> set[str]:
        return {"optimizer"}

    def due_evaluation(self, args: c51_sweep.Args, new: State, video: Path) -> dict[str, float]:
        """As in training, where an experiment's last one has its bsuite score."""
        now = c51_sweep.Progress(**new["progress"])
        score = c51_sweep.evaluate(args, list(self.plan.values())[now.stack], new, video)
        if now.stack_is_done(args):
            score |= score_folder(self.run_dir / "bsuite", named_ids(args.env_id), list(self.plan)[: now.stack + 1])
        return score

    def due_weights(self) -> Files:
        """A sweep that was stopped before an experiment's last evaluation has not kept its weights yet."""
        checkpoints = filter(Path.exists, map(self.run_dir.joinpath, CHECKPOINTS))
        old = unpacked(next(filter(None, map(read_weights, checkpoints)), {}))
        if self.evaluation_is_due(old) and c51_sweep.Progress(**self.progress(old)).stack_is_done(self.args):
            weights = dict(format=FORMAT, step=old["step"], args=self.settings, agent=old["agent"])
            yield Path("weights", f"{list(self.plan)[old['index']]}.pt"), serialised(weights)

    def other_files(self) -> Files:
        for name in self.plan:
            yield from self.chunks(f"replay/{name}", lambda columns: self.parts(columns.pop("obs")) | columns)
        if len(self.plan) > 1:
            yield from self.due_weights()
        if len(ids := named_ids(self.args.env_id)) == 1 and not (self.run_dir / "spaces.json").exists():
            with c51_sweep.make_envs(ids, self.args, 0, 0.0) as envs:
                yield Path("spaces.json"), json.dumps(spaces_of(envs.seen_alone())).encode()
