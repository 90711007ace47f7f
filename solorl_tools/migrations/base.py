"""The parts of an upgrade to format 3 that are the same for every script.

A checkpoint of format 1 has the entries that its script chose. One of format 2 has every attribute of the learner under
its path, such as `updates` or `agent.optimizers.critic`, and lists those paths in "<data>" and "<parts>".
"""

import collections
import hashlib
import importlib
import io
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from common.ring import chunk_path
from solorl_tasks.observations import parts_of

FORMAT = 3
RELEASED = {"2110eec", "eb24f67", "39ed4e5", "42a0007", "d89da01", "f33ce25", "00b0fe3"}  # SHA-256 of 7b2c847's scripts
State = dict[str, Any]
Files = Iterator[tuple[Path, bytes]]  # by their paths in the run directory


def old_settings(run_dir: Path) -> State:
    """Also after the run has been upgraded."""
    kept = run_dir / "args.json.old"
    return json.loads((kept if kept.exists() else run_dir / "args.json").read_bytes())


def unpacked(value: Any) -> Any:
    """Format 2 wraps what `torch.load` refuses in tuples, whose first item names the kind."""
    match value:
        case ("<numpy>", content):
            return np.load(io.BytesIO(content), allow_pickle=False)[()]
        case ("<set>", items):
            return set(unpacked(items))
        case ("<deque>", items, length):
            return collections.deque(unpacked(items), length)
        case ("<device>", tensor):
            return tensor
        case dict():
            return {unpacked(key): unpacked(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(unpacked, value))
    return value


def adam_moments(saved: State) -> list[State]:
    """An old Adam's state for each weight, in order. It is empty for a weight that has had no step."""
    if "tensors" not in saved:
        return [saved["state"].get(number, {}) for group in saved["param_groups"] for number in group["params"]]
    count, *moments = saved["tensors"]  # format 1: the count of steps, each weight's mean gradient, each mean square
    pairs = zip(moments[: len(moments) // 2], moments[len(moments) // 2 :], strict=True)
    return [dict(step=count.clone(), exp_avg=mean, exp_avg_sq=square) for mean, square in pairs]


def adam_state(moments: list[State], **options: Any) -> State:
    """The `state_dict` of `torch.optim.Adam(weights, **options)` with these moments."""
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True) for _ in moments], **options)
    return optimizer.state_dict() | dict(state={number: entry for number, entry in enumerate(moments) if entry})


def split_observations(columns: State, frame_size: int) -> State:
    """The column "obs" as "image" and "vector". Formats 1 and 2 hold frames, or states, or the bytes of both."""
    obs = columns.pop("obs")
    if not frame_size:
        return dict(vector=obs) | columns
    image, vector = np.split(obs.reshape(len(obs), -1), [3 * frame_size**2], axis=1)
    parts = dict(image=image.reshape(-1, 3, frame_size, frame_size))
    return parts | (dict(vector=vector.copy().view(np.float32)) if vector.size else {}) | columns


def keys_before_obs_keys(space: Any, pixels: bool) -> str:
    """The --obs-keys that show what a run saw before there was that flag: from pixels, an RGB Box or the rendering."""
    if pixels:
        return "" if space.dtype == np.uint8 and (space.shape or ())[2:] == (3,) else "render"
    parts = parts_of(space)
    return ",".join(parts) if any(part.shape is None for _, part in parts.values()) else ""  # it saw text too


class Migration:
    """Upgrades one run, or with no `run_dir` a lone file of weights. A script's subclass fills in what is its own."""

    script: ClassVar[str]  # the module that reads the result
    weight_files: ClassVar[tuple[str, ...]] = ("*.pt", "snapshots/*.pt")
    converts_replay: ClassVar[bool] = True
    added_settings: ClassVar[State] = {}  # how runs from before these flags behaved

    def __init__(self, run_dir: Path | None) -> None:
        self.run_dir = run_dir or Path()
        self.old_settings: State = old_settings(run_dir) if run_dir else {}
        self.module = importlib.import_module(self.script)
        self.settings = self.new_settings() if run_dir else {}

    @staticmethod
    def fits(settings: State, weights: dict[str, Tensor]) -> bool:
        """Whether this is the script that wrote them. For a lone file, the settings are empty."""
        raise NotImplementedError

    def new_settings(self) -> State:
        """Every field of today's `Args`, and any that a copy of the script had added."""
        return vars(self.module.Args()) | self.added_settings | self.old_settings

    def new_weights(self, old: State) -> dict[str, Tensor]:
        return old["agent"]

    def training_state(self, old: State) -> State:
        """A checkpoint's "attributes", "progress" and "stores". It may also give other "generators"."""
        raise NotImplementedError

    def other_files(self) -> Files:
        """Those that change or are new, such as the replay's chunks."""
        yield from ()

    def evaluation_is_due(self, old: State) -> bool:
        """Formats 1 and 2 could stop between a step and its evaluation. The upgrade then makes that evaluation."""
        return bool(old.get("eval_due"))

    @property
    def args(self) -> Any:
        """For opening the run's environment or evaluating it, on the CPU."""
        known = {name: self.settings[name] for name in vars(self.module.Args())}
        return self.module.Args(**known | self.module.FOR_PLAYING | dict(device="cpu", run_dir=str(self.run_dir)))

    @property
    def is_edited(self) -> bool:
        """Whether the run has settings of its own, or a record of a script that is not a released one."""
        if self.settings.keys() - vars(self.module.Args()).keys():
            return True
        record = self.run_dir / "script.py"
        text = record.read_bytes().replace(b"\r\n", b"\n") if record.exists() else b""
        return bool(text) and hashlib.sha256(text).hexdigest()[:7] not in RELEASED

    def missing(self, new: State, written: Path) -> str:
        """What resuming from this checkpoint needs, and could not be converted. `written` has the new files."""
        now = self.module.Progress()
        vars(now).update(new["progress"])
        for name, saved in new["stores"].items() if self.converts_replay and not now.finished(self.args) else ():
            chunks = saved.get("chunks", ()) if isinstance(saved, dict) else ()
            if not all(chunk_path(written / name, *chunk).exists() for chunk in chunks):
                return "some of its replay"
        return ""

    def converted(self, old: State) -> State:
        """The content of a file of weights, or of a checkpoint."""
        new = dict(format=FORMAT, step=old["step"], args=self.settings, agent=self.new_weights(old))
        logs = old.get("<run>", old)
        if "log_bytes" not in logs or not self.old_settings:
            return new
        log = self.run_dir / "metrics.jsonl"
        logged = log.read_bytes().replace(b"\r\n", b"\n")[: logs["log_bytes"]] if log.exists() else b""
        new |= dict(log_lines=logged.count(b"\n"), timings=logs["seconds"], seconds=logs["elapsed"])
        new |= dict(learns={}, generators=self.generators(old)) | self.training_state(old)
        return new | dict(attributes=self.attributes_of_a_copy(old) | new["attributes"])

    def generators(self, old: State) -> State:
        """Format 1 has only torch's, and drew from no other."""
        seed = self.settings["seed"]
        states = dict(
            python=random.Random(seed).getstate(), numpy=np.random.RandomState(divmod(seed, 2**32)).get_state()
        )
        states |= old.get("<generators>") or dict(cpu=old.get("cpu_rng", old.get("rng")), cuda=old.get("cuda_rng"))
        kind, key, *rest = states["numpy"]
        states["numpy"] = (kind, np.array(key).tolist(), *rest)
        return {name: state for name, state in states.items() if state is not None}

    def attributes_of_a_copy(self, old: State) -> State:
        """The optimisers, schedulers and counters that an edited copy had added to its agent."""
        if not self.is_edited:
            return {}
        own = {path[6:]: value for path, value in old.items() if path.startswith("agent.") and path.count(".") == 1}
        parts = {name for name in own if isinstance(own[name], dict) and own[name].keys() & {"state", "last_epoch"}}
        numbers = {name for name in own if type(own[name]) in (int, float)}
        return {name: own[name] for name in (parts | numbers) - self.stock_attributes()}

    def stock_attributes(self) -> set[str]:
        """Optimisers and numbers that the old script's own agent had as attributes, and today's must not be given."""
        return set()

    def chunks(self, folder: str, convert: Callable[[State], State]) -> Files:
        """Each whole chunk of a replay, with its columns converted."""
        for path in sorted((self.run_dir / folder).glob("rows-*.npz")):
            try:
                with np.load(path) as arrays:
                    columns = dict(arrays)
            except (BadZipFile, EOFError, ValueError):  # a kill leaves the newest half written
                continue
            np.savez(buffer := io.BytesIO(), **convert(columns))
            yield path.relative_to(self.run_dir), buffer.getvalue()

    def episode(self, number: int, actions: list[Any], chunks: list[tuple[int, int]], folder: str = "replay") -> State:
        """What `Seeded` saves. The return so far comes from the replay, which a finished run may have lost."""
        rewards: list[float] = []
        for chunk in reversed(chunks):
            if len(rewards) < len(actions) and (path := chunk_path(self.run_dir / folder, *chunk)).exists():
                with np.load(path) as arrays:
                    rewards = arrays["reward"].ravel().tolist() + rewards
        return dict(number=number, actions=actions, total=sum(rewards[len(rewards) - len(actions) :]))
