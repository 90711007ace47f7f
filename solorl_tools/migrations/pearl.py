"""Upgrades the runs of pearl.py.

Formats 1 and 2 could stop inside an iteration, and today's script resumes only between two. So the upgrade plays the
episodes that the iteration still owed, as the old script would have. It drops the updates that were owed, since the run
must evaluate as it did.
"""

import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from common import UserError
from solorl_tasks.families import BUILT_IN
from solorl_tasks.rollouts import play
from solorl_tasks.task_chunks import TaskChunks, path_of
from solorl_tools.migrate import CHECKPOINTS, read_weights, serialised
from solorl_tools.migrations.base import FORMAT, Files, Migration, State, adam_moments, adam_state, unpacked

REPLAY, CONTEXTS = "replay/transitions", "replay/contexts"
CPU = torch.device("cpu")


def saved_buffers(old: State) -> State:
    """By their folders. An offline run has none."""
    if old["format"] == 1:
        return {f"replay/{name}": saved for name, saved in old["buffers"].items()}
    return {REPLAY: old["replay files"], CONTEXTS: old["contexts files"]} if "replay files" in old else {}


def is_inside_iteration(old: State) -> bool:
    return bool(old.get("phases") or old.get("updates_owed"))


class Pearl(Migration):
    script = "pearl"
    converts_replay = False
    added_settings: ClassVar = dict(old_physics=True)

    def __init__(self, run_dir: Path | None) -> None:
        if run_dir is None:
            raise UserError("PEARL's weights need their settings: put the file in its run directory, and upgrade that")
        super().__init__(run_dir)
        self.collected: dict[int, State] = {}  # by a checkpoint's round: what its owed episodes have changed

    @staticmethod
    def fits(settings: State, weights: dict[str, Tensor]) -> bool:
        return "meta_batch" in settings if settings else {"encoder.head.weight", "critics.0.0.weight"} <= weights.keys()

    def new_settings(self) -> State:
        """Where the physics are as they were, the setting would only keep the run apart from new ones in a report."""
        settings = super().new_settings()
        if (family := BUILT_IN.get(settings["env_id"])) and not family.has_old_physics:
            settings["old_physics"] = False
        return settings

    def new_weights(self, old: State) -> dict[str, Tensor]:
        weights = old["agent"]
        policy = [weight for name, weight in weights.items() if name.startswith("policy.") and weight.ndim == 2]
        sizes = [policy[0].shape[1] - self.settings["latent_size"], len(policy[-1]) // 2]
        return weights | dict(space_sizes=torch.tensor(sizes))

    def after_collection(self, old: State) -> State:
        changes = self.collected.get(old["rounds"], {}) if old.get("phases") else {}
        return old | changes

    def converted(self, old: State) -> State:
        return super().converted(self.after_collection(old))

    def training_state(self, old: State) -> State:
        optimizers = old["optimizers"] if old["format"] == 1 else [old[f"agent.optimizers.{n}"] for n in (0, 1)]
        attributes = {
            f"{name}_optimizer": adam_state(adam_moments(saved), lr=self.settings["learning_rate"], fused=True)
            for name, saved in zip(("critic", "actor"), optimizers, strict=False)
        }
        progress = {name: old[name] for name in ("step", "rounds", "updates", "best_return")}
        progress["score"] = old["score"] if old["scored_at"] == old["step"] else {}
        stores = dict(data=dict(checksums=old["data_checksum"])) | old.get("<buffers>", saved_buffers(old))
        return dict(attributes=attributes, progress=progress, stores=stores)

    def passes(self, old: State, name: str) -> bool:
        """Whether the unfinished iteration passes a multiple of this setting."""
        interval = self.settings[name]
        return interval > 0 and old["step"] // interval > old["iteration_start"] // interval

    def evaluation_is_due(self, old: State) -> bool:
        if not is_inside_iteration(old):
            return old["eval_due"]
        old = self.after_collection(old)
        return self.passes(old, "eval_every") or old["step"] >= self.settings["total_timesteps"]

    def other_files(self) -> Files:
        paths = [self.run_dir / name for name in CHECKPOINTS if (self.run_dir / name).exists()]
        checkpoints = [unpacked(old) for old in map(read_weights, paths) if old and old["format"] < FORMAT]
        in_use = {
            path_of(Path(folder), chunk)
            for old in checkpoints
            for folder, saved in saved_buffers(old).items()
            for chunk in saved["chunks"]
        }
        for old in checkpoints:
            try:
                if old["phases"] and old["rounds"] not in self.collected:
                    # The older checkpoint may owe just the rows that the newer one has saved.
                    yield from ((path, content) for path, content in self.owed_chunks(old) if path not in in_use)
            except UserError as error:
                if old is checkpoints[0]:
                    raise UserError(f"it stopped while collecting, so the upgrade must play: {error}") from error
                self.bar_resuming(old, error)  # a fallback is no reason to need the family
        if checkpoints and is_inside_iteration(newest := self.after_collection(checkpoints[0])):
            print(f"{self.run_dir} stopped inside an iteration, and goes on without {newest['updates_owed']} updates")
            if self.passes(newest, "keep_every"):
                weights = dict(format=FORMAT, step=newest["step"], args=self.settings, agent=self.new_weights(newest))
                yield Path(f"snapshots/{newest['step']}.pt"), serialised(weights)

    def bar_resuming(self, old: State, cause: Exception) -> None:
        """For a checkpoint whose owed episodes cannot be played, and whose contexts may therefore be empty."""
        print(f"the checkpoint of step {old['step']} can be evaluated, but not resumed: {cause}")
        saved = saved_buffers(old)
        missing = dict(chunks=[(saved[REPLAY]["added"], saved[REPLAY]["added"])])  # a chunk of no rows has no file
        self.collected[old["rounds"]] = {"<buffers>": saved | {REPLAY: saved[REPLAY] | missing}}

    def owed_chunks(self, old: State) -> Files:
        """Those of the episodes that a checkpoint owed."""
        pearl = self.module
        saved = saved_buffers(old)
        pearl.set_up_torch(self.args)
        with closing(pearl.make_env(self.args)) as env, tempfile.TemporaryDirectory() as scratch:
            agent = pearl.Agent(env.obs_size, env.action_size, self.args, CPU)
            own = {name: weight for name, weight in self.new_weights(old).items() if name in agent.state_dict()}
            pearl.load_weights(agent, dict(agent=own))
            stores = dict(zip((REPLAY, CONTEXTS), map(TaskChunks, pearl.make_buffers(agent, env)), strict=True))
            try:
                for folder, store in stores.items():
                    store.load(self.run_dir / folder, saved[folder])
            except OSError as error:
                self.bar_resuming(old, error)
                return
            pearl.set_generators(self.generators(old), CPU)
            changes = self.play_phases(old, agent, env, stores[REPLAY].buffers, stores[CONTEXTS].buffers)
            changes["<generators>"] = self.generators(old) | pearl.generator_states(CPU)
            changes["<buffers>"] = {folder: store.save(Path(scratch, folder)) for folder, store in stores.items()}
            self.collected[old["rounds"]] = changes
            for path in sorted(Path(scratch).rglob("*.npz")):
                yield path.relative_to(scratch), path.read_bytes()

    def play_phases(self, old: State, agent: Any, env: Any, replay: Any, contexts: Any) -> State:
        """Returns the counters as they then stand."""
        step = old["step"]
        rounds = old["rounds"]
        for phase in old["phases"]:
            tasks = torch.tensor(phase["tasks"])
            owed = torch.tensor(phase["owed"])
            posterior_from = rounds + phase["prior_episodes"]
            while len(going := tasks[owed > 0]):
                rng = np.random.default_rng([self.settings["seed"], self.module.TRAIN_STREAM, rounds])
                z = agent.prior_z(len(going), rng) if rounds < posterior_from else agent.stored_z(contexts, going, rng)
                episodes = play(env, env.train_tasks[going.numpy()], partial(agent.act, z=z, rng=rng), rng)
                for buffers in (replay, contexts) if phase["to_context"] else (replay,):
                    buffers.add(*episodes.flat(going))
                owed[owed > 0] -= episodes.lengths
                step += int(episodes.lengths.sum())
                rounds += 1
        return dict(step=step, rounds=rounds)
