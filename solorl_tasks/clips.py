"""The data of genrl.py: episodes of frames in memory, with their embeddings. `args` is that script's settings."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from common import UserError
from common.replay import SequenceReplay
from common.ring import require_memory
from solorl_tasks.cameras import ENV_OPTIONS, Actions, dynamics
from solorl_tasks.data_settings import (
    GUESSED_REPEAT,
    NO_ENV,
    RGB_OR_RENDER,
    is_resumed,
    needs_clipping,
    repeat_in,
    settings_of_data,
)
from solorl_tasks.embedding_cache import EmbeddingCache
from solorl_tasks.encoders import CHUNK, STORED, STORED_ID, STORED_KEY, Encoder, Space, same_space
from solorl_tasks.episodes import Dataset, EpisodeFile, agreed
from solorl_tasks.naming import dm_domain

OWN_EPISODES = Path("episodes", "train")  # in a run directory
RENDERING = ("render_size", "cheap_render", "old_env")


class Batch(NamedTuple):
    frames: Tensor  # [T, B, 3, H, W]
    actions: Tensor  # [T, B, A], those that led to the frames
    rewards: Tensor  # [T, B]
    embeddings: Tensor  # [T / CHUNK, B, E]: unit vectors, or zero where there is none


def pixel_dataset(folder: Path, limit: int) -> Dataset:
    if not (dataset := Dataset(folder, limit)).has_frames:
        raise UserError(f"{folder} holds no frames: give pixel episodes, as from dreamer.py --encoder-type pixel")
    return dataset


def data_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """The defaults that --data-dir gives a new run."""
    if not flags.get("data_dir"):
        return {}
    dataset = pixel_dataset(Path(flags["data_dir"]), max(0, flags.get("data_limit", 0)))
    noted = settings_of_data(dataset, flags)
    settings = dict(action_repeat=1)
    settings |= {name: noted[name] for name in noted.keys() & {"env_id", *ENV_OPTIONS, *RENDERING}}
    is_embedded = STORED_KEY in dataset.first.headers and not flags.get("task_reward")
    return settings | (dict(encoder=STORED) if is_embedded else {})


def foreign_repeat(settings: dict[str, Any], flags: dict[str, Any]) -> dict[str, int]:
    """Other tools repeat dm_control's actions, which counts once an environment is named for their data."""
    is_unstated = settings.get("env_id") == NO_ENV and settings["action_repeat"] == 1
    if not (is_unstated and dm_domain(flags.get("env_id", ""))):
        return {}
    return dict(action_repeat=repeat_in((settings | flags).get("data_dir"), flags["env_id"]) or GUESSED_REPEAT)


def data_of_a_run(weights: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that lead to the episodes from which a file of weights was trained."""
    found = {name: settings[name] for name in ("data_dir", "data_limit", "cache_dir") if name in settings}
    folder = weights.parent.parent if weights.parent.name == "snapshots" else weights.parent
    has_own = (folder / "args.json").exists() and (folder / OWN_EPISODES).is_dir()
    return found | (dict(data_dir=str(folder / OWN_EPISODES)) if has_own else {})


class Clips:
    """Samples windows that stay inside an episode. A checkpoint can hold it, and then notices other episodes.

    It reads --data-dir at once, if the data is `needed`. Episodes that are yet to be collected are `read` later.
    `actions` are the environment's, if there is one.
    """

    def __init__(self, args: Any, actions: Actions | None, device: torch.device, needed: bool = True) -> None:
        self.args = args
        self.actions = actions
        self.device = device
        self.home = torch.device("cpu") if args.replay_device == "cpu" else device
        self.files: list[EpisodeFile] = []
        self.checksum: int | None = None
        self.space: Space | None = None
        if args.batch_length % CHUNK:
            raise UserError(f"--batch-length must be a multiple of {CHUNK}")
        if needed and args.data_dir:
            self.read(Path(args.data_dir))
        elif needed:
            if args.collect_length + 1 < args.batch_length:
                raise UserError("--collect-length is too short for --batch-length: raise it")
            rows = args.collect_episodes * (args.collect_length + 1)
            self.require_room(rows * 3 * args.image_size**2, "lower --collect-episodes")

    def require_room(self, nbytes: int, fix: str) -> None:
        require_memory(nbytes, self.home, f"{fix}, or use --replay-device cpu" if self.home.type == "cuda" else fix)

    def missing_episodes(self, folder: Path) -> Iterator[tuple[int, Path]]:
        """The number and the path of each that is still to be collected."""
        for number in tqdm(range(self.args.collect_episodes), "collecting", leave=False, unit="episode", disable=None):
            if not (path := folder / f"{number:06d}.npz").exists():
                yield number, path

    def read(self, folder: Path) -> None:
        args = self.args
        self.dataset = dataset = pixel_dataset(folder, args.data_limit)
        self.files = dataset.files
        # Collected episodes come after the first checkpoint, so only a checksum shows that they were accepted.
        is_accepted = is_resumed(args) if args.data_dir else self.checksum is not None
        self.agree_on(dataset.checksum)
        found = Actions(*dataset.action_space())
        if self.actions and dataset.numbered_actions:  # the data need not use the last ones
            found = found._replace(size=max(found.size, self.actions.size))
        if self.actions and found != self.actions:
            raise UserError(f"{folder} has {found}, but {args.env_id} has {self.actions}: fix --env-id, or give none")
        self.actions = found
        frame = torch.zeros(3, args.image_size, args.image_size, dtype=torch.uint8)
        self.require_room(dataset.rows * frame.numel(), "set --data-limit")
        where: Any = dict(device=self.device, replay_device=args.replay_device)
        self.replay = SequenceReplay(dataset.rows, dict(image=frame), found.size, length=args.batch_length, **where)
        for rows in dataset.read(args.image_size, found.size, needs_clipping(self.files, vars(args))):
            self.replay.extend(*rows._replace(obs=dict(image=rows.obs["image"])))
        last = args.batch_length - 1
        self.starts = (self.replay.columns["age"][last:] >= last).nonzero()[:, 0]
        if not len(self.starts):
            raise UserError(f"no episode in {folder} has {last + 1} rows: lower --batch-length, or give longer ones")
        print(f"data: {len(self.files):,} files, {dataset.rows:,} frames, {self.replay.nbytes / 1e9:.2f} GB")
        if not is_accepted:
            self.refuse_mismatches()
        self.note_mismatches()
        self.embeddings = torch.zeros(dataset.rows, 1, dtype=torch.float16, device=self.home)
        if self.space:
            self.expect_embeddings(self.space)

    def other_settings(self) -> dict[str, Any]:
        """Those of the data that the evaluation does not have."""
        about = self.dataset.about
        rendering = RENDERING if dm_domain(about.get("env_id", self.args.env_id)) else ()
        noted = {name: about[name] for name in ("env_kwargs", "obs_keys", "action_repeat", *rendering) if name in about}
        return {name: value for name, value in noted.items() if value not in (getattr(self.args, name), RGB_OR_RENDER)}

    def refuse_mismatches(self) -> None:
        args, folder = self.args, self.dataset.folder
        learns_rewards = args.task_reward and args.pretrain_updates
        if learns_rewards and not self.replay.columns["reward"].any():
            fix = "give episodes that were rewarded, or a prompt"
            raise UserError(f"every reward in {folder} is zero, so --task-reward has nothing to follow: {fix}")
        if args.env_id == NO_ENV:
            return
        env_id = self.dataset.about.get("env_id", NO_ENV)
        if learns_rewards and env_id.rpartition(":")[2] not in (NO_ENV, args.env_id.rpartition(":")[2]):
            fix = "train with that --env-id, and name the other with --eval-only"
            raise UserError(f"{folder} has the rewards of {env_id}, and not those of {args.env_id}: {fix}")
        # A source's settings beat the data's, and so may differ with no flag typed. A task's arguments may be meant to.
        for name, value in self.other_settings().items() if args.init_from else ():
            if name != "env_kwargs":
                cause = f"{folder} has --{name.replace('_', '-')} {value}, but this run has {getattr(args, name)}"
                raise UserError(f"{cause}: type the data's setting, which beats that of --init-from")

    def note_mismatches(self) -> None:
        """Says where a user has chosen an evaluation that differs from the data."""
        args = self.args
        if self.replay.columns["terminated"].any():
            print("note: the data has terminal steps, but GenRL's world model imagines no end to an episode")
        if args.env_id == NO_ENV:
            return
        if dynamics(env_id := self.dataset.about.get("env_id", args.env_id)) != dynamics(args.env_id):
            print(f"note: the data is from {env_id}, but the evaluation is in {args.env_id}")
        for name, value in self.other_settings().items():
            print(
                f"note: the data has --{name.replace('_', '-')} {value}, but the evaluation has {getattr(args, name)}"
            )

    def embedding_space(self, encoder: Callable[[], Encoder]) -> Space:
        return self.stored_space() if self.args.encoder == STORED else encoder().space

    def stored_space(self) -> Space:
        if missing := [file.path for file in self.files if STORED_KEY not in file.headers]:
            raise UserError(f"{missing[0]} has no {STORED_KEY}: name an --encoder to embed the data")
        return Space(STORED_ID, agreed(self.files, "embeddings of", lambda file: math.prod(file.row_shape(STORED_KEY))))

    def expect_embeddings(self, space: Space) -> None:
        """Makes room for them once there are episodes, and reads those that are stored, which may fail."""
        self.space = space
        if not self.files:
            return
        self.require_room(2 * self.dataset.rows * space.width, "set --data-limit")
        self.embeddings = self.embeddings.new_zeros(self.dataset.rows, space.width)
        parts = self.embeddings.split([file.rows for file in self.files])
        self.rows_of = dict(zip(self.files, parts, strict=True))
        if self.args.encoder == STORED:
            same_space({"this run's embeddings": space, "the data's": self.stored_space()})
            for file, rows in self.rows_of.items():
                rows.copy_(F.normalize(file.floats(STORED_KEY), dim=-1))
        else:
            folder = Path(self.args.cache_dir or self.dataset.folder / "embeddings")
            self.cache = EmbeddingCache(folder, space, self.args.embed_every)

    def files_to_embed(self) -> Iterator[EpisodeFile]:
        if self.args.encoder == STORED:
            return
        bar = tqdm(self.files, "embedding", leave=False, unit="file", disable=None)
        for done, file in enumerate(bar, 1):
            yield file
            if bar.disable and done % math.ceil(len(self.files) / 10) == 0:
                print(f"embedded {done} of {len(self.files)} files", flush=True)
        tqdm.write(f"embeddings: {self.cache.folder}")

    def embed(self, file: EpisodeFile, encoder: Callable[[], Encoder]) -> None:
        self.rows_of[file].copy_(self.cache.embeddings(file, encoder))

    def mean_frame(self) -> Tensor:
        """Of a sample, from 0 to 1."""
        frames = self.replay.columns["image"]
        return frames[torch.randint(len(frames), (1024,), device=self.home)].float().mean(0) / 255

    def sample(self, count: int) -> Batch:
        window = self.replay.windows(self.starts[torch.randint(len(self.starts), (count,), device=self.home)])
        chunks = self.embeddings[window.rows].float().unflatten(0, (-1, CHUNK))  # [T / CHUNK, CHUNK, B, E]
        # A stored row already describes the chunk that ends there.
        pooled = chunks[:, -1] if self.args.encoder == STORED else chunks.sum(1)
        batch = Batch(window.obs["image"][:, :, 0], window.action, window.reward, F.normalize(pooled, dim=-1))
        return self.replay.deliver(batch)

    def agree_on(self, checksum: int) -> None:
        if self.checksum not in (None, checksum):
            raise UserError(f"the episodes in {self.dataset.folder} have changed: restore them, or use --init-from")
        self.checksum = checksum

    def save(self, folder: Path) -> dict[str, Any]:
        return dict(checksum=self.checksum)

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        if saved["checksum"] is not None:
            self.agree_on(saved["checksum"])

    def prune(self, folder: Path) -> None:
        """A checkpoint has no files of it."""
