"""Draws MuJoCo's scenes at the size that an agent needs. Videos keep the environment's own rendering."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from common.video import choose_renderer
from solorl_tasks.checked import in_own_context, layer_of, layers
from solorl_tasks.looks import Looks

VIDEO_SIZE = 256
FINE_ENOUGH = 48  # smaller frames are drawn at twice their size, so that thin things stay visible
COARSE_SHAPES = dict(numslices=8, numstacks=4, numquads=1)
UNCHANGED = (Looks.render, gym.Wrapper.render, gym.wrappers.OrderEnforcing.render)
UNCHANGED_TODAY = (*UNCHANGED, gym.wrappers.PassiveEnvChecker.render)  # which --old-env takes for a change


def with_camera(env: gym.Env, size: int, cheap: bool, old_env: bool) -> gym.Env:
    """dm_control gets its usual camera, and the agent a quick one, unless a user has changed what is rendered.

    With `old_env`, cheap rendering drops dm_control's sky, and Gymnasium's bodies draw themselves.
    """
    _, *wrappers, base = layers(env)  # inside `Checked`
    if hasattr(base, "physics") or hasattr(base, "mujoco_renderer"):
        choose_renderer(required=True)
    is_plain = size > 0 and all(type(each).render in UNCHANGED_TODAY for each in wrappers)
    factor = 2 if size < FINE_ENOUGH and not old_env else 1
    drawn_by = type(base).render.__module__
    if drawn_by == "gymnasium.envs.mujoco.mujoco_env" and is_plain and not old_env:
        return Averaged(GymnasiumCamera(env, factor * size, cheap), factor)
    if drawn_by != "shimmy.dm_control_compatibility":
        return env
    own_options = base.render_kwargs.keys() - {"camera_id"}
    if old_env and (own_options or not all(type(each).render in UNCHANGED for each in wrappers)):
        return env
    model = base.physics.model
    usual = 2 if model.name == "quadruped" else min(0, model.ncam - 1)  # its first looks on from far away
    base.render_kwargs = dict(height=VIDEO_SIZE, width=VIDEO_SIZE, camera_id=usual) | base.render_kwargs
    render_flags = dict(shadow=False, reflection=False, skybox=not old_env) if cheap else {}
    if size > 0:
        largest = max(factor * size, VIDEO_SIZE, base.render_kwargs["height"], base.render_kwargs["width"])
        model.vis.global_.offwidth = model.vis.global_.offheight = largest
        for name, value in COARSE_SHAPES.items() if cheap else ():
            setattr(model.vis.quality, name, value)
    if is_plain and not own_options:
        return Averaged(ControlCamera(env, factor * size, base.render_kwargs["camera_id"], render_flags), factor)
    if size > 0 and not own_options & {"depth", "segmentation"}:  # or a policy would meet shadows too
        own_flags = base.render_kwargs.get("render_flag_overrides") or {}
        base.render_kwargs["render_flag_overrides"] = render_flags | own_flags
    return env


class Averaged(gym.Wrapper):
    """Makes one pixel of each square of `factor` pixels."""

    def __init__(self, env: gym.Env, factor: int) -> None:
        super().__init__(env)
        self.factor = factor

    def render(self) -> Any:
        frame: Any = self.env.render()
        return np.array(Image.fromarray(frame).reduce(self.factor))


class ControlCamera(gym.Wrapper):
    """Renders dm_control with one camera, since `physics.render` takes longer to build its own than to draw."""

    def __init__(self, env: gym.Env, size: int, camera_id: int | str, render_flags: dict[str, bool]) -> None:
        super().__init__(env)
        self.size = size
        self.camera_id = camera_id
        self.render_flags = render_flags
        self.looks = layer_of(env, Looks)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        from dm_control.mujoco import Camera

        result = self.env.reset(**options)  # which may rebuild the physics
        self.camera = Camera(self.env.get_wrapper_attr("physics"), self.size, self.size, self.camera_id)
        return result

    def render(self) -> Any:
        if self.looks:
            return self.looks.drawn(self.camera.render, self.render_flags).copy()
        return self.camera.render(render_flag_overrides=self.render_flags).copy()


class GymnasiumCamera(gym.Wrapper):
    """Renders one of Gymnasium's bodies with a second, small renderer that has the view of its own."""

    def __init__(self, env: gym.Env, size: int, cheap: bool) -> None:
        super().__init__(env)
        self.size = size
        self.cheap = cheap
        self.small: Any = None

    def small_renderer(self, own: Any) -> Any:
        """A viewer takes the size of its buffer and the fineness of its shapes from the model, when it first draws."""
        import mujoco

        scale = self.size / min(own.width, own.height)
        width, height = round(scale * own.width), round(scale * own.height)
        model = copy.copy(own.model)
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        for name, value in COARSE_SHAPES.items() if self.cheap else ():
            setattr(model.vis.quality, name, value)
        view = dict(camera_id=own.camera_id, visual_options=own._vopt)
        small = type(own)(model, own.data, own.default_cam_config, width, height, own.max_geom, **view)
        small.render("rgb_array")
        small.viewer.model = own.model  # which a task may change, as when it moves a goal
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION) if self.cheap else ():
            small.viewer.scn.flags[flag] = False
        return small

    def render(self) -> Any:
        self.small = self.small or self.small_renderer(self.env.get_wrapper_attr("mujoco_renderer"))
        in_own_context(self.small)
        return self.small.render("rgb_array").copy()

    def close(self) -> None:
        if self.small:
            in_own_context(self.small, free=True)
            self.small.close()
            self.small = None
        super().close()
