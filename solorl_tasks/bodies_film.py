"""Films episodes of several bodies side by side."""

import math

import numpy as np
from PIL import Image, ImageDraw

from solorl_tasks.bodies_pairs import Episode, Pair, Report


def film_bodies(reports: list[Report]) -> list[np.ndarray]:
    """The frames of a grid, with one episode of each body."""
    by_body = {report.pair.identity.body: report for report in reports}
    return grid([film(report.pair, report.shown) for report in by_body.values()])


def film(pair: Pair, episode: Episode) -> list[np.ndarray]:
    """The episode's frames, with its goals in green and the pair's name."""
    robot = pair.robot
    mujoco = robot.mujoco
    scene = robot.observe(episode.states, episode.goals)
    targets = scene.sites + scene.errors  # [T + 1, G, 3]
    points = np.concatenate([scene.data["xipos"][:, 1:], targets], axis=1).reshape(-1, 3)
    camera = mujoco.MjvCamera()
    camera.lookat = (points.min(0) + points.max(0)) / 2
    camera.elevation = -60
    camera.distance = 1.2 * np.linalg.norm(np.ptp(points, axis=0)) + 0.6
    robot.model.vis.quality.offsamples = robot.model.vis.quality.shadowsize = 0  # they cost more than the rest
    frames = []
    with mujoco.Renderer(robot.model, 160, 160) as renderer:
        for data, goals in zip(robot.visit(episode.states), targets, strict=True):
            mujoco.mj_fwdPosition(robot.model, data)
            renderer.update_scene(data, camera)
            for goal, radius in zip(goals, pair.radii, strict=True):
                look = mujoco.mjtGeom.mjGEOM_SPHERE, np.full(3, radius), goal, np.eye(3).ravel(), [0, 0.7, 0.2, 0.5]
                mujoco.mjv_initGeom(renderer.scene.geoms[renderer.scene.ngeom], *look)
                renderer.scene.ngeom += 1
            image = Image.fromarray(renderer.render())
            ImageDraw.Draw(image).text((4, 2), pair.name, "white", stroke_width=1, stroke_fill="black")
            frames.append(np.asarray(image))
    return frames


def grid(films: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Films side by side. One that has ended holds its last frame."""
    columns = math.ceil(math.sqrt(len(films)))
    films = films + [[np.zeros_like(films[0][0])]] * (-len(films) % columns)
    frames = []
    for step in range(max(map(len, films))):
        tiles = [film[min(step, len(film) - 1)] for film in films]
        frames.append(np.vstack([np.hstack(tiles[first : first + columns]) for first in range(0, len(tiles), columns)]))
    return frames
