"""Worms of four to sixteen segments that swim in a plane, their task, and an expert."""

from typing import ClassVar

import numpy as np

from solorl_tasks.bodies import WORLD, Family, at_rest, cross, shrink
from solorl_tasks.bodies_robot import Robot, Scene


class Worm(Family):
    """A chain of segments in a thick fluid, with a servo at each hinge. The missing one leaves the last one welded."""

    sizes = range(4, 17)
    radius = 0.3
    horizon = 170
    tasks: ClassVar = {"reach": ("head",)}
    gait_hz = 2.0
    lag = 1.3  # each hinge follows the one before it by this many radians, however long the worm is

    def xml(self) -> str:
        chain = """<body pos="0 0 0.1"><site name="head"/>
            <joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 1 0"/><joint/>"""
        lengths, servos = 0.2 * self.lengths, ""
        for link, (length, mass) in enumerate(zip(lengths, 0.3 * self.masses, strict=True)):
            if link:
                chain += f'<body pos="{-lengths[link - 1]} 0 0">'
            if 0 < link < self.size - self.lacks_a_limb:
                chain += f'<joint name="hinge{link}" range="-60 60" armature="0.05"/>'
                servos += f'<position joint="hinge{link}"/>'
            chain += f'<geom fromto="0 0 0 {-length} 0 0" mass="{mass}"/>'
        # With Euler's steps, or with armature at the head's free joints, a worm that only trembles swims head first.
        defaults = """<option density="3000" integrator="RK4"/><default>
            <position kp="60" kv="2" inheritrange="1"/>
            <geom type="capsule" size="0.02" rgba=".9 .5 .1 1" contype="0" conaffinity="0"/></default>"""
        return WORLD.format(defaults=defaults, bodies=chain + "</body>" * self.size, actuators=servos)

    def draw(self, robot: Robot, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """It faces any way, and the goal lies ahead of it, up to a radian to either side."""
        qpos, yaw = np.tile(robot.model.qpos0, (count, 1)), rng.uniform(-np.pi, np.pi, count)
        bearing, goals = yaw + rng.uniform(-1, 1, count), np.zeros((count, 1, 3))
        qpos[:, 2] = yaw
        # The expert arrives with little time to spare, so a slower gait falls short. Short worms are slower.
        distance = rng.uniform(3.5, 4, count) * min(1, self.size / 8)
        goals[:, 0, :2] = (distance * np.stack([np.cos(bearing), np.sin(bearing)])).T
        return at_rest(robot, qpos), goals

    def expert(self, robot: Robot, scene: Scene) -> np.ndarray:
        """A wave runs from the head to the tail, and the whole body bends toward the goal."""
        ahead = shrink(scene.sites[:, 0, :2] - scene.data["xipos"][:, 4, :2], 0.0)  # from the fourth segment
        turn = cross(ahead, shrink(scene.errors[:, 0, :2], 0.05))[:, None]
        phases = 2 * np.pi * self.gait_hz * scene.data["time"][:, None] - self.lag * np.arange(robot.model.nu)
        return 0.6 * np.sin(phases) - 0.35 * np.tanh(2 * turn)
