"""Changes how a dm_control task looks, and nothing else: its colours, its background and its camera.

The levels are those of the Distracting Control Suite (Stone et al., 2021, arxiv.org/abs/2101.02722) and, for the
background, of the DMControl Generalization Benchmark (Hansen and Wang, 2021, arxiv.org/abs/2011.13389).
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageOps

from common import UserError
from solorl_tasks.backgrounds import background_files, draw_background

SCALES = dict(none=0.0, easy=0.1, hard=0.3)
UNSET_COLOUR = (0.5, 0.5, 0.5, 1.0)  # any other overrides a shape's material
PLANE, HEIGHT_FIELD = 0, 1  # MuJoCo's kinds of shape
HIDDEN_GROUP = 5  # MuJoCo draws the groups 0 to 2


def scale_of(key: str, level: Any) -> float:
    if level is None or (isinstance(level, str) and level in SCALES):
        return SCALES[level or "none"]
    if type(level) in (int, float) and 0 <= level <= 1:
        return level
    raise UserError(f"{key} takes easy, hard, none or a scale from 0 to 1, and not {level!r}")


def turn(axis: np.ndarray, angle: float) -> np.ndarray:
    """The matrix of a rotation about a unit vector."""
    cross = np.cross(np.eye(3), axis)
    return np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross


@contextmanager
def changed(array: np.ndarray, index: Any, value: Any) -> Iterator[None]:
    before = array[index].copy()
    array[index] = value
    try:
        yield
    finally:
        array[index] = before


class Looks(gym.Wrapper):
    """Each episode's looks follow from its seed. They exist only while a frame is drawn, so no step can notice them."""

    def __init__(
        self,
        env: gym.Env,
        colours: str | float | None = None,
        background: str | None = None,
        background_dir: str | None = None,
        camera: str | float | None = None,
    ) -> None:
        super().__init__(env)
        self.colour_scale = scale_of("colours", colours)
        self.camera_scale = scale_of("camera", camera)
        if background not in (None, *SCALES):
            raise UserError(f"background takes easy, hard or none, and not {background!r}")
        if background_dir is not None and background is None:
            raise UserError('background_dir has no effect alone: add "background": "easy" or "hard"')
        self.replaces_sky = background in ("easy", "hard")
        self.replaces_floor = background == "hard"
        self.files = background_files(background_dir) if self.replaces_sky and background_dir is not None else []
        self.rng = np.random.default_rng()

    @property
    def changes_anything(self) -> bool:
        return bool(self.colour_scale or self.camera_scale or self.replaces_sky)

    @property
    def simulation(self) -> Any:
        return self.env.get_wrapper_attr("physics")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)  # which may rebuild the physics
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        colour_rng, camera_rng, background_rng = self.rng.spawn(3)  # so that one look does not change another
        model, data = self.simulation.model, self.simulation.data
        self.colour_draws = {
            kind: colour_rng.uniform(-1, 1, (getattr(model, f"n{kind}"), 3))
            for kind in ("mat", "geom", "site", "tendon")
        }
        self.camera_draws = camera_rng.uniform(0, 1, 4)
        self.camera_distances = np.linalg.norm(data.cam_xpos - data.subtree_com[0], axis=1)  # to the centre of mass
        self.background = draw_background(self.files, background_rng) if self.replaces_sky else None
        self.began = data.time
        return result

    def render(self) -> Any:
        options = self.env.get_wrapper_attr("render_kwargs")
        return self.drawn(partial(self.simulation.render, **options), options.get("render_flag_overrides", {}))

    def drawn(self, draw: Callable[..., np.ndarray], render_flags: dict[str, bool]) -> np.ndarray:
        """The frame of one of dm_control's `render` methods, under this episode's looks."""
        model, data = self.simulation.model, self.simulation.data
        with ExitStack() as changes:
            for kind in self.colour_draws if self.colour_scale else ():
                changes.enter_context(self.recoloured(kind))
            if self.camera_scale:
                changes.enter_context(self.displaced_camera())
            if self.replaces_sky and "background" in self.simulation.named.model.geom_group.axes.row.names:
                backdrop = model.name2id("background", "geom")  # a wall that hides the sky, as in manipulator
                changes.enter_context(changed(model.geom_group, backdrop, HIDDEN_GROUP))
            if self.replaces_floor:
                is_floor = np.isin(model.geom_type, (PLANE, HEIGHT_FIELD)) & (data.geom_xmat[:, 8] > 0.99)  # faces up
                changes.enter_context(changed(model.geom_group, is_floor, HIDDEN_GROUP))
            frame = draw(render_flag_overrides=render_flags | (dict(skybox=False) if self.background else {}))
        if not self.background:
            return frame
        height, width, _ = frame.shape
        picture = ImageOps.fit(self.background(data.time - self.began), (width, height), Image.Resampling.BILINEAR)
        # A translucent shape leaves no depth, and is drawn over black, so the brighter it is the more it hides.
        showing = self.is_sky(height, width) * (1 - frame.max(2) / 255)
        return frame + (showing[..., None] * np.asarray(picture)).astype(np.uint8)

    def recoloured(self, kind: str) -> Any:
        """Moves each channel of every material, and of every shape that has a colour of its own."""
        model = self.simulation.model
        rgba = getattr(model, f"{kind}_rgba")
        moved = (rgba[:, :3] + self.colour_scale * self.colour_draws[kind]).clip(0, 1)
        if kind != "mat":
            follows_material = (getattr(model, f"{kind}_matid") >= 0) & (rgba == UNSET_COLOUR).all(1)
            moved[follows_material] = rgba[follows_material, :3]
        return changed(rgba, np.s_[:, :3], moved)

    @contextmanager
    def displaced_camera(self) -> Iterator[None]:
        """Moves it about the point at which it looks. One that tracks a body goes on tracking it."""
        model, data = self.simulation.model, self.simulation.data
        camera = self.env.get_wrapper_attr("render_kwargs").get("camera_id", -1)
        if (number := model.name2id(camera, "camera") if isinstance(camera, str) else camera) < 0:
            raise UserError('the free camera cannot be displaced: add a "camera_id" of the task\'s own')
        axes = data.cam_xmat[number].reshape(3, 3)  # its columns point right, up and back
        distance = self.camera_distances[number]
        target = data.cam_xpos[number] - distance * axes[:, 2]
        reach = self.camera_scale * math.pi / 2
        elevation = math.asin(np.clip(axes[2, 2], 0, 1))  # tilting down by more could put it under the floor
        low = np.array([-reach, -min(reach, elevation), -reach, 1 - 0.5 * self.camera_scale])
        high = np.array([reach, reach, reach, 1 + 1.5 * self.camera_scale])
        swing, tilt, roll, zoom = low + (high - low) * self.camera_draws
        right, _, upward = np.eye(3)
        axes = turn(upward, swing) @ axes @ turn(right, -tilt) @ turn(upward, roll)
        position = target + zoom * distance * axes[:, 2]
        with changed(data.cam_xmat, number, axes.ravel()), changed(data.cam_xpos, number, position):
            yield

    def is_sky(self, height: int, width: int) -> np.ndarray:
        """Where the latest frame has no shape, [H, W]. The buffer still has its depths."""
        import mujoco

        contexts = self.simulation.contexts
        depth = np.empty((height, width), np.float32)  # from 0 to 1, with the bottom row first
        with contexts.gl.make_current() as context:
            context.call(mujoco.mjr_readPixels, None, depth, mujoco.MjrRect(0, 0, width, height), contexts.mujoco.ptr)
        is_reversed = contexts.mujoco.ptr.readDepthMap == mujoco.mjtDepthMap.mjDEPTH_ZEROFAR
        return depth[::-1] == (0 if is_reversed else 1)
