"""The `morph` tasks of genrl.py: one figure, whose goal can be said in words, such as "a red triangle"."""

from functools import partial
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

COLOURS = dict(red=(230, 20, 20), green=(20, 180, 20), blue=(10, 90, 230))
SHAPES = ("circle", "triangle")
MORPH_GOALS = {f"morph/{colour}-{shape}-v0": (colour, shape) for colour, shape in product(COLOURS, SHAPES)}


class Morph(gym.Env):
    """A figure whose colour and shape the agent steers. A step pays 1 if both are over 2/3 the goal's.

    The colours lie on a wheel, so staying on one takes feedback. The shapes lie at the two ends of a line.
    """

    SIDE = 128
    STEPS = 50
    SPEED = 0.2
    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    render_mode = "rgb_array"
    dt = 0.1

    def __init__(self, colour: str, shape: str) -> None:
        self.goal = np.array([list(COLOURS).index(colour), SHAPES.index(shape)], float)
        self.state = self.goal  # the place on the wheel, and on the line

    def offset(self, place: np.ndarray) -> np.ndarray:
        """The short way round the wheel, from the figure's colour to a place."""
        return (place - self.state[0] + len(COLOURS) / 2) % len(COLOURS) - len(COLOURS) / 2

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(0, [len(COLOURS), 1])
        return self.render(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.state = (self.state + self.SPEED * action).clip([-np.inf, 0], [np.inf, 1])
        distance = max(abs(self.offset(self.goal[0])), abs(self.goal[1] - self.state[1]))
        return self.render(), float(distance < 1 / 3), False, False, {}

    def render(self) -> Any:
        shares = (1 - abs(self.offset(np.arange(len(COLOURS))))).clip(min=0)
        angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
        circle = 0.32
        triangle = 0.22 / np.cos(angles % (2 * np.pi / 3) - np.pi / 3)
        radii = circle + self.state[1] * (triangle - circle)
        outline = self.SIDE * np.stack([0.5 + radii * np.sin(angles), 0.55 - radii * np.cos(angles)], 1)
        image = Image.new("RGB", (self.SIDE, self.SIDE), "white")
        colour = shares @ np.array([*COLOURS.values()])
        ImageDraw.Draw(image).polygon(outline.ravel().tolist(), fill=tuple(colour.round().astype(int)))
        return np.array(image)


for env_id, goal in MORPH_GOALS.items():
    gym.register(env_id, partial(Morph, *goal), max_episode_steps=Morph.STEPS)
