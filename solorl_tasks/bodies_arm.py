"""Planar arms of two to eight links, their reaching tasks, and an expert."""

import math
from typing import ClassVar

import numpy as np

from solorl_tasks.bodies import WORLD, Family, at_rest, cross, shrink
from solorl_tasks.bodies_robot import Robot, Scene


class Arm(Family):
    """A metre of links in a plane, with a motor at each hinge. The missing one leaves the second link welded."""

    sizes = range(2, 9)
    radius = 0.05
    horizon = 120
    tasks: ClassVar = {
        "reach": ("tip",),
        "elbow": ("elbow",),
        "twister": ("tip", "elbow"),
        "twister-wrist": ("tip", "wrist"),
    }

    def xml(self) -> str:
        lengths, chain, motors = self.lengths / self.lengths.sum(), "", ""
        ends = dict(tip=self.size - 1, wrist=self.size - 2, elbow=self.size // 2 - 1)
        for link, (length, mass) in enumerate(zip(lengths, self.masses / self.size, strict=True)):
            chain += f'<body pos="{lengths[link - 1]} 0 0">' if link else '<body pos="0 0 0.1">'
            chain += f'<geom fromto="0 0 0 {length} 0 0" mass="{mass}"/>'
            chain += "".join(f'<site name="{name}" pos="{length} 0 0"/>' for name in ends if ends[name] == link)
            if not (self.lacks_a_limb and link == 1):
                chain += f'<joint name="hinge{link}"/>'
                motors += f'<motor joint="hinge{link}" gear="24" ctrlrange="-1 1"/>'
        defaults = """<default><joint damping="8" armature="0.05"/>
            <geom type="capsule" size="0.03" rgba=".9 .5 .1 1" contype="0" conaffinity="0"/></default>"""
        return WORLD.format(defaults=defaults, bodies=chain + "</body>" * self.size, actuators=motors)

    def draw(self, robot: Robot, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The goals are where the sites would be in another pose, so that all can be reached at once."""
        bounds = np.array([np.pi] + [2.0] * (robot.model.nq - 1))
        starts, ends = (at_rest(robot, rng.uniform(-bounds, bounds, (count, len(bounds)))) for _ in range(2))
        return starts, robot.observe(ends, np.zeros(3)).sites

    def expert(self, robot: Robot, scene: Scene) -> np.ndarray:
        """Jacobian transpose: each hinge turns the nearest site beyond it toward that site's goal."""
        links_between = robot.model.site_bodyid[robot.sites] - robot.model.jnt_bodyid[:, None]  # [A, G]
        served = np.where(links_between < 0, np.inf, links_between).argmin(1)
        levers = scene.sites[:, served] - scene.data["xanchor"]
        torques = cross(shrink(levers, 0.2), shrink(scene.errors[:, served], 0.1))
        return np.tanh(5 / math.sqrt(self.size) * torques) * (links_between >= 0).any(1)
