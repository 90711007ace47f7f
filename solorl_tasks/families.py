"""The families of tasks that pearl.py knows by name, and the way to a user's own."""

import importlib
import sys

from common import UserError
from common.video import choose_renderer
from solorl_tasks.ant import AntDir, AntGoal
from solorl_tasks.checked_family import users_code
from solorl_tasks.cheetah import CheetahDir, CheetahVel
from solorl_tasks.family import Family
from solorl_tasks.humanoid import HumanoidDir
from solorl_tasks.ml1 import Reach
from solorl_tasks.point_robot import PointRobot, SparsePointRobot
from solorl_tasks.rand_params import HopperRandParams, WalkerRandParams

BUILT_IN: dict[str, type[Family]] = {
    "point-robot": PointRobot,
    "sparse-point-robot": SparsePointRobot,
    "cheetah-dir": CheetahDir,
    "cheetah-vel": CheetahVel,
    "ant-dir": AntDir,
    "ant-goal": AntGoal,
    "humanoid-dir": HumanoidDir,
    "walker-rand-params": WalkerRandParams,
    "hopper-rand-params": HopperRandParams,
    "ml1-reach": Reach,
}


def find_family(env_id: str, known: dict[str, type[Family]]) -> type[Family]:
    """One of those that are known, or my_module:MyFamily."""
    if env_id in known:
        return known[env_id]
    module, _, name = env_id.rpartition(":")
    if not all(part.isidentifier() for part in module.split(".")):
        raise UserError(f"unknown family {env_id!r}: try {', '.join(known)}, or my_module:MyFamily")
    choose_renderer(required=False)  # MuJoCo takes it on import
    if "" not in sys.path:
        sys.path.append("")  # the current folder, which Python searches only under `python -m`
    try:
        with users_code():
            family = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # it is one that the user's module imports
        raise UserError(f"{env_id} needs the module {module}: drop any .py, and run from its folder") from None
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise UserError(f"{module} has no Family called {name}: subclass Family or GymFamily from solorl_tasks")
    return family
