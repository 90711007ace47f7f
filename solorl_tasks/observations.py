"""Turns any observation into cameras and a vector."""

import math
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from common import UserError
from solorl_tasks.checked import Checked, layer_of

RENDER = "render"  # in --obs-keys, the rendered frame


def parts_of(space: gym.Space, path: tuple[Any, ...] = ()) -> dict[str, tuple[tuple[Any, ...], gym.Space]]:
    """The parts of an observation by names such as arm.joints, each with the keys that lead to it."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {".".join(map(str, path)) or "observation": (path, space)}
    inner = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces)
    return {name: part for key, each in inner for name, part in parts_of(each, (*path, key)).items()}


def without_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A vectorised simulator gives the frames of a single environment a first axis of one."""
    return shape[1:] if len(shape) == 4 and shape[0] == 1 else shape


def image_sides(space: gym.Space) -> tuple[int, ...]:
    """The height and width, if it has bytes, or floats from 0 to 1, with one, three or four channels, or none."""
    shape = without_batch(space.shape or ())
    if not isinstance(space, gym.spaces.Box) or len(shape) not in (2, 3):
        return ()
    if not ((space.low == 0).all() and (space.high == (1 if space.dtype.kind == "f" else 255)).all()):
        return ()
    if len(shape) == 2 or shape[2] in (1, 3, 4):
        return shape[:2]
    return shape[1:] if shape[0] in (1, 3, 4) else ()


def is_image(space: gym.Space, smallest_side: int = 8) -> bool:
    return min(image_sides(space), default=0) >= smallest_side


def has_camera(space: gym.Space) -> bool:
    """Whether an observation is better seen as pixels than as numbers."""
    return any(is_image(part, smallest_side=16) for _, part in parts_of(space).values())


def sees_camera(space: gym.Space, keys: str) -> bool:
    """Whether one is among what --obs-keys chooses."""
    if RENDER in keys.replace(",", " ").split():
        return True
    return any(has_camera(parts_of(space)[name][1]) for name in chosen_sources(space, keys, pixels=False))


def seen_cameras(space: gym.Space, keys: str) -> list[str]:
    """The images of the observation among what --obs-keys chooses, and the rendered frame if that is named."""
    named = keys.replace(",", " ").split()
    images = [name for name, (_, part) in parts_of(space).items() if is_image(part)]
    if not named:
        return images
    return [name for name in [*images, RENDER] if any(f"{name}.".startswith(f"{key}.") for key in named)]


def grid_columns(cameras: int) -> int:
    return math.ceil(math.sqrt(max(1, cameras)))


def in_columns(frames: list[np.ndarray]) -> list[np.ndarray]:
    """Set side by side, the columns make a grid that is about square. Black fills its last row."""
    count = grid_columns(len(frames))
    height, width = np.max([frame.shape[:2] for frame in frames], axis=0)
    cells = [np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR)) for frame in frames]
    cells += [np.zeros_like(cells[0])] * (-len(cells) % count)
    return [np.vstack(cells[column::count]) for column in range(count)]


def rgb_frame(image: Any, name: str) -> np.ndarray:
    """Any image as uint8 RGB, [H, W, 3]."""
    image = np.reshape(image, without_batch(np.shape(image))) if np.ndim(image) == 4 else image
    frame = np.atleast_3d(image)
    frame = frame if frame.shape[-1] in (1, 3, 4) else np.moveaxis(frame, 0, -1)
    if np.ndim(image) not in (2, 3) or frame.shape[2] not in (1, 3, 4) or frame.dtype.kind not in "uif":
        raise UserError(f"{name} is not an image, but a {type(image).__name__} of shape {np.shape(image)}: make it one")
    if frame.dtype != np.uint8:
        frame = np.rint(frame * 255.0) if frame.dtype.kind == "f" else frame
        if not 0 <= frame.min() <= frame.max() <= 255:
            raise UserError(f"{name} runs from {np.min(image)} to {np.max(image)}: give bytes, or floats from 0 to 1")
    if frame.shape[2] == 4 and frame[..., 3].min() != frame[..., 3].max():
        fix = "give depth its own key and stack no frames, or see it as state"
        raise UserError(f"{name} has a fourth channel that varies: {fix}")
    return np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).astype(np.uint8, order="C")


def chosen_sources(space: gym.Space, keys: str, pixels: bool) -> list[str]:
    """The names of what the agent sees: parts of the observation, and perhaps the rendered frame."""
    named = keys.replace(",", " ").split()
    parts = {
        name: part
        for name, (_, part) in parts_of(space).items()
        if part.shape is not None or (name in named and isinstance(part, gym.spaces.Text))
    }
    is_rgb = space.dtype == np.uint8 and (space.shape or ())[2:] == (3,)  # which is an image however small
    images = [name for name in parts if is_rgb or is_image(parts[name])]
    offered = [*parts, RENDER] if pixels else [*parts]
    chosen = []
    for key in named:
        if not (found := [name for name in offered if f"{name}.".startswith(f"{key}.")]):
            raise UserError(f"nothing called {key!r} can be observed: give --obs-keys some of {', '.join(offered)}")
        chosen += found
    for name, part in parts.items() if pixels and not chosen else ():
        if name not in images and part.dtype != np.int8 and sum(side >= 8 for side in part.shape or ()) >= 2:
            fix = "declare bytes, or floats from 0 to 1, with 1, 3 or 4 channels; or name what to see with --obs-keys"
            raise UserError(f"{name}, of shape {part.shape}, may or may not be an image: {fix}")
    chosen = chosen or ([*parts] if images or not pixels else [RENDER])
    if not chosen or (pixels and not {*images, RENDER} & {*chosen}):
        raise UserError(f"there is no {'image' if pixels else 'number'} to see: change --obs-keys or --encoder-type")
    return [*dict.fromkeys(chosen)]


class Senses(gym.ObservationWrapper):
    """Observes a dict of "cameras", a list of uint8 frames, [H, W, 3] each, or a float32 "vector", or both.

    Without `pixels`, all is in the vector. `keys` is --obs-keys. More than two cameras are joined into the columns of
    a grid, unless they are to stand `in_a_row`.
    """

    def __init__(self, env: gym.Env, keys: str, pixels: bool, in_a_row: bool = False) -> None:
        super().__init__(env)
        self.in_a_row = in_a_row
        self.parts = parts_of(env.observation_space)
        names = chosen_sources(env.observation_space, keys, pixels)
        numbers = [name for name in names if name in self.parts and not is_image(self.parts[name][1])]
        self.vectors = names if not pixels else numbers if len(names) > 1 else []
        self.cameras = [name for name in names if name not in self.vectors]
        length = sum(gym.spaces.flatdim(self.parts[name][1]) for name in self.vectors)
        # The size of a rendered frame is not known yet, so the cameras' space is left to the script's pixel wrapper.
        self.observation_space = gym.spaces.Dict(
            dict(vector=gym.spaces.Box(-np.inf, np.inf, (length,))) if length else {}
        )

    def observation(self, observation: Any) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        if self.cameras:
            frames = [rgb_frame(self.read(name, observation), name) for name in self.cameras]
            seen["cameras"] = frames if self.in_a_row or len(frames) <= 2 else in_columns(frames)
        if self.vectors:
            flat: Any = [gym.spaces.flatten(self.parts[name][1], self.read(name, observation)) for name in self.vectors]
            seen["vector"] = np.concatenate(flat, dtype=np.float32)
        return seen

    def read(self, name: str, observation: Any) -> Any:
        if name not in self.parts:
            return self.env.render()
        path, space = self.parts[name]
        try:
            value = np.asarray(reduce(getitem, path, observation))
        except (LookupError, TypeError, ValueError):
            raise UserError(f"the observation has no array {name}: make it match its observation_space") from None
        if name in self.vectors and value.size != math.prod(space.shape or ()):
            raise UserError(f"{name} has the shape {value.shape}, but its space says {space.shape}: make them agree")
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            when = f"at step {getattr(layer_of(self, Checked), 'episode_steps', '?')} of an episode"
            raise UserError(f"the observation ({name}) is not finite {when}: mend the environment")
        return value.item() if value.dtype.kind == "U" else value

    def render(self) -> Any:
        """For videos, so not through the agent's small camera."""
        return rgb_frame((layer_of(self, Checked) or self.env).render(), RENDER)
