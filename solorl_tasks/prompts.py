"""What genrl.py is asked to do: a task's own words, a user's, or a file. `args` is that script's settings."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor

from common import UserError
from solorl_tasks.cameras import plain_id
from solorl_tasks.encoders import CHUNK, STORED_ID, Encoder, Space, resized
from solorl_tasks.shapes import MORPH_GOALS, Morph


class Task(NamedTuple):
    prompt: str = ""
    random_return: float | None = None
    expert_return: float | None = None


class Prompt(NamedTuple):
    space: Space
    embedding: Tensor  # a unit vector, [E]


# The tests measure the returns of morph and cartpole. The other rows are those of GenRL's repository.
TASKS = {env_id: Task(f"a {colour} {shape}", 3.8, 47.8) for env_id, (colour, shape) in MORPH_GOALS.items()} | {
    "dm_control/cartpole-balance_sparse-v0": Task("", 30, 1000),
    "dm_control/cheetah-run-v0": Task("running like a quadruped", 9, 890),
    "dm_control/quadruped-run-v0": Task("spider running fast", 10, 930),
    "dm_control/quadruped-walk-v0": Task("spider walking fast", 10, 960),
    "dm_control/walker-run-v0": Task("run fast clean", 30, 770),
    "dm_control/walker-stand-v0": Task("standing up straight", 150, 970),
    "dm_control/walker-walk-v0": Task("walk fast clean", 45, 960),
}


def task_of(args: Any) -> Task:
    return TASKS.get(plain_id(args.env_id), Task())


def reference_returns(args: Any) -> tuple[float, float] | None:
    """The random and the expert return, if they are known."""
    is_changed = args.max_episode_steps or args.env_kwargs != "{}"  # and so may pay other returns
    task = Task() if is_changed else task_of(args)
    low = task.random_return if args.random_return is None else args.random_return
    high = task.expert_return if args.expert_return is None else args.expert_return
    if low is None and high is None:
        return None
    if low is None or high is None or not -math.inf < low < high < math.inf:
        raise UserError("give both --random-return and a larger --expert-return")
    return low, high


def has_prompt(args: Any) -> bool:
    is_typed = args.prompt is not None or args.prompt_file is not None
    return not args.task_reward and (is_typed or bool(task_of(args).prompt))


def embed_prompt(args: Any, encoder: Callable[[], Encoder]) -> Prompt:
    """With none typed, the task's words, or a morph task's picture for an encoder that reads no text."""
    own_text = task_of(args).prompt
    text = own_text if args.prompt is None else args.prompt
    if args.prompt_file is not None:
        shown = args.prompt_file
        encoder_id, vector = read_prompt(Path(args.prompt_file), encoder)
    elif not text.strip():
        raise UserError("the prompt is empty: give words or a file")
    elif args.prompt is None and args.env_id in MORPH_GOALS and not encoder().reads_text:
        shown = f"a picture of {text}"
        frame = as_frame(Morph(*MORPH_GOALS[args.env_id]).render(), args.image_size)  # as blurred as the data
        encoder_id = encoder().space.encoder_id
        vector = encoder().embed_frames(resized(frame, encoder().size)[None])[0]
    else:
        shown = repr(text)
        encoder_id = encoder().space.encoder_id
        vector = encoder().embed_text(text)
    if vector.dim() != 1 or not 0 < vector.norm() < math.inf:
        raise UserError(f"the embedding of {shown} must be one finite vector that is not zero: give another prompt")
    print(f"prompt: {shown}")
    if own_text and text != own_text:
        print(f"note: the real return still measures {own_text!r}; --env-id chooses the reward")
    return Prompt(Space(encoder_id, len(vector)), F.normalize(vector, dim=0))


def read_prompt(path: Path, encoder: Callable[[], Encoder]) -> tuple[int, Tensor]:
    """The id of the encoder, and the embedding."""
    if not path.is_file():
        raise UserError(f"there is no file {path}: fix --prompt-file")
    try:
        if path.suffix.lower() == ".npy":
            return STORED_ID, torch.from_numpy(np.load(path, allow_pickle=False).astype(np.float32)).squeeze()
        if path.suffix.lower() == ".json":
            content = json.loads(path.read_bytes())
            return int(content["encoder_id"]), torch.tensor(content["embedding"], dtype=torch.float32)
        frames = read_clip(path, encoder().size)
    except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"cannot read {path}: give a video, an image, a .npy vector or a run's prompt.json") from error
    return encoder().space.encoder_id, encoder().embed_frames(frames).sum(0)


def read_clip(path: Path, size: int) -> Tensor:
    """A video's first 8 frames, at a stride if it is long, or an image: [N, 3, size, size]."""

    def first_chunk(images: Iterator[Any], count: int) -> Tensor:
        stride = max(1, count // 128)
        return torch.stack([as_frame(image, size) for image in islice(images, 0, CHUNK * stride, stride)])

    with suppress(UnidentifiedImageError), Image.open(path) as file:
        if file.mode.startswith(("I", "F")):  # Pillow's conversion would clip them
            raise UserError(f"{path} has more than 8 bits a pixel: save it in 8")
        return first_chunk(map(on_white, ImageSequence.Iterator(file)), getattr(file, "n_frames", 1))
    from moviepy import VideoFileClip  # slow to import

    with VideoFileClip(path, audio=False) as clip:
        if clip.reader.infos.get("video_codec_name") in ("ansi", "bintext", "idf", "xbin"):  # ffmpeg draws the letters
            raise UserError(f"{path} is text, and not a video: give its words as --prompt")
        return first_chunk(clip.iter_frames(), clip.n_frames)


def on_white(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def as_frame(image: Any, size: int) -> Tensor:
    """From [H, W, 3] to [3, size, size]."""
    return resized(torch.from_numpy(np.array(image)).permute(2, 0, 1), size)
