"""Ants of two to twelve legs that row along the floor, their tasks, and an expert."""

from typing import ClassVar

import numpy as np

from solorl_tasks.bodies import WORLD, Family, at_rest, cross, shrink
from solorl_tasks.bodies_robot import Robot, Scene


class Ant(Family):
    """A torso with evenly spaced legs, and servos at the hips and knees. The missing limb is the last lower leg."""

    sizes = range(2, 13)
    radius = 0.3
    horizon = 250
    tasks: ClassVar = {"reach": ("foot0",), "touch": ("torso",), "push": ("box",)}
    origins: ClassVar = {"touch": "ball"}
    gait_hz = 2.0  # a policy can follow the gait only if its --clock-hz is the same

    def xml(self) -> str:
        torso = '<body pos="0 0 0.06"><freejoint/><geom type="cylinder" size="0.15 0.06" mass="2" conaffinity="2"/>'
        torso, servos = torso + '<site name="torso"/>', ""
        for leg, (thigh, mass) in enumerate(zip(0.25 * self.lengths, 0.1 * self.masses, strict=True)):
            torso += f"""<body euler="0 0 {360 * leg / self.size}"><joint name="hip{leg}" range="-40 40"/>
                <geom fromto="0 0 0 {thigh} 0 0" mass="{mass}"/>"""
            servos += f'<position joint="hip{leg}"/>'
            if not (self.lacks_a_limb and leg == self.size - 1):
                torso += f"""<body pos="{thigh} 0 0"><joint name="knee{leg}" axis="0 1 0" range="-10 30"/>
                    <geom fromto="0 0 0 0.25 0 0" mass="{mass}" friction="1.5"/>
                    <site name="foot{leg}" pos="0.25 0 0"/></body>"""
                servos += f'<position joint="knee{leg}" kp="6" kv="0.2"/>'
            torso += "</body>"
        ball = """<body pos="0 0 0.12"><site name="ball"/>
            <joint type="slide" axis="1 0 0" damping="50"/><joint type="slide" axis="0 1 0" damping="50"/>
            <geom type="sphere" size="0.1" mass="5" rgba=".2 .4 .9 1" contype="2"/></body>"""
        box = """<body pos="0 0 0.1"><site name="box"/>
            <joint type="slide" axis="1 0 0" damping="2"/><joint type="slide" axis="0 1 0" damping="2"/>
            <geom type="cylinder" size="0.25 0.09" mass="0.5" rgba=".2 .4 .9 1" contype="2"/></body>"""
        defaults = """<default><joint armature="0.01"/><position kp="20" kv="0.8" inheritrange="1"/>
            <geom type="capsule" size="0.03" rgba=".9 .5 .1 1" friction="0.1" conaffinity="0"/></default>"""
        loose = dict(touch=ball, push=box).get(self.task, "")
        return WORLD.format(defaults=defaults, bodies=torso + "</body>" + loose, actuators=servos)

    def draw(self, robot: Robot, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """It faces any way, and the goal or the ball lies in a ring around it. A box lies nearer, on any side."""
        qpos, (yaw, bearing) = np.tile(robot.model.qpos0, (count, 1)), rng.uniform(0, 2 * np.pi, (2, count))
        qpos[:, 3], qpos[:, 6] = np.cos(yaw / 2), np.sin(yaw / 2)
        goals = np.zeros((count, 1, 3))
        place = qpos[:, -2:] if self.task == "touch" else goals[:, 0, :2]
        place[:] = (np.sqrt(rng.uniform(1.5**2, 2.5**2, count)) * np.stack([np.cos(bearing), np.sin(bearing)])).T
        if self.task == "push":
            bearing = rng.uniform(0, 2 * np.pi, count)
            qpos[:, -2:] = 0.7 * np.stack([np.cos(bearing), np.sin(bearing)], axis=1)
        return at_rest(robot, qpos), goals

    def way_to_push(self, to_box: np.ndarray, to_goal: np.ndarray) -> np.ndarray:
        """It circles the box at a distance until it is behind it, and then closes in. All are [N, 1, 2]."""
        inward, gap = shrink(to_box, 0.0), np.linalg.norm(to_box, axis=-1, keepdims=True) - 0.6
        angle = np.arctan2(cross(inward, to_goal), (inward * to_goal).sum(-1))[..., None]
        closing = np.maximum(np.tanh(5 * gap), 1 - np.square(angle / 0.6))
        return shrink(closing * inward + np.tanh(2 * angle) * inward[..., ::-1] * [1, -1], 0.0)

    def expert(self, robot: Robot, scene: Scene) -> np.ndarray:
        """It rows with all legs at once. Each strokes as far as its sweep lies along the way to the goal."""
        joints = robot.model.actuator_trnid[:, 0]
        is_knee = robot.model.jnt_axis[joints, 1] == 1
        outward = scene.data["xmat"][:, robot.model.jnt_bodyid[joints]][..., [0, 3]]  # [N, A, 2]
        heading, lever = shrink(scene.errors[..., :2], 0.05), (scene.sites - scene.data["xpos"][:, 1:2])[..., :2]
        if self.task == "push":
            heading, lever = self.way_to_push(lever, heading), 0 * lever
        strokes, ahead = cross(outward, heading), (outward * heading).sum(-1)
        phase = 2 * np.pi * self.gait_hz * scene.data["time"][:, None]
        # It also turns: to swing the site toward the goal and, if it is lopsided, to set its legs across the way.
        swing = cross(lever, heading)
        turn = 4 * swing - 3 * (strokes * ahead)[:, is_knee].mean(1, keepdims=True)
        return 0.9 * np.where(is_knee, np.sin(phase), np.tanh(2 * strokes + turn) * np.cos(phase))
