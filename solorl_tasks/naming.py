"""Environment ids, and the flags that name one."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from common import UserError

# fmt: off
USUAL_TASKS = dict(
    acrobot="swingup", ball_in_cup="catch", cartpole="swingup", cheetah="run", dog="walk", finger="spin", fish="swim",
    hopper="hop", humanoid="walk", humanoid_CMU="walk", lqr="lqr_2_1", manipulator="bring_ball", pendulum="swingup",
    point_mass="easy", quadruped="walk", reacher="easy", stacker="stack_2", swimmer="swimmer6", walker="walk",
)
# fmt: on
LOOK_KEYS = ("colours", "background", "background_dir", "camera")  # of --env-kwargs
TRAINED_CAMERA = "trained_camera_id"  # a key of --env-kwargs that any id takes, unlike dm_control's own camera_id


def dm_domain(env_id: str) -> str:
    """Empty for ids outside dm_control's."""
    namespace, _, name = env_id.rpartition(":")[2].partition("/")
    return name.split("-")[0] if namespace == "dm_control" else ""


class JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(dict(true=True, false=False, null=None)[node.id])


def keyword_arguments(env_kwargs: str) -> dict[str, Any]:
    """From JSON, or from a literal of Python's, which may hold tuples."""
    with suppress(ValueError, TypeError):
        return {**json.loads(env_kwargs)}
    with suppress(SyntaxError, KeyError, ValueError, TypeError):
        return {**ast.literal_eval(JsonWords().visit(ast.parse(env_kwargs.strip(), mode="eval")))}
    raise UserError(f"""--env-kwargs takes JSON, or tuples too, as in '{{"size": (5, 5)}}', and not {env_kwargs}""")


def has_still_scene(env_id: str, env_kwargs: str) -> bool:
    """Whether this is a dm_control task whose colours, background and camera are the same in every episode."""
    options = keyword_arguments(env_kwargs)
    looks = [options.get(key) for key in ("colours", "background", "camera")]
    return bool(dm_domain(env_id)) and all(look in (None, "none", 0) for look in looks)


def as_env_kwargs(options: dict[str, Any]) -> str:
    with suppress(TypeError):
        if json.loads(text := json.dumps(options)) == options:
            return text
    return repr(options)


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A nested dict keeps the keys that are not changed."""
    nested = [key for key in changes if isinstance(changes[key], dict) and isinstance(base.get(key), dict)]
    return base | changes | {key: merged(base[key], changes[key]) for key in nested}


def with_trained_view(run: dict[str, Any], flags: dict[str, Any]) -> str:
    """The --env-kwargs for evaluating a run under another id: those that are typed, and its camera and looks."""
    typed = flags.get("env_kwargs", "{}")
    if not dm_domain(run["env_id"]) or run.get("encoder_type") == "state":
        return typed
    if run.get("old_env") and not dm_domain(flags["env_id"]):
        fix = 'change its looks by --env-kwargs, as with {"background": "easy"}, or train again'
        raise UserError(f"with --old-env, an id of your own is seen with no sky, or through another camera: {fix}")
    own = keyword_arguments(run["env_kwargs"])
    camera = own.get("camera_id", own.get("render_kwargs", {}).get("camera_id"))
    view = {} if camera is None else {TRAINED_CAMERA: camera}
    view |= {key: own[key] for key in LOOK_KEYS if key in own and dm_domain(flags["env_id"])}
    return as_env_kwargs(view | keyword_arguments(typed)) if view else typed


def video_name(step: int, changes: dict[str, Any]) -> str:
    """Evaluations in other environments than the run's each keep a video of their own."""
    words = " ".join(str(changes.get(name, "")) for name in ("env_id", "env_kwargs"))
    return "-".join(["eval", str(step), *re.findall(r"[\w.]+", words, re.ASCII)])[:200] + ".mp4"


def name_the_task(flags: dict[str, Any], earlier: dict[str, Any], default_id: str) -> dict[str, Any]:
    """The flags, with --domain-name and --task-name turned into an --env-id.

    `earlier` has the settings of the run that is resumed, evaluated or started from, if any. What is not typed follows
    it: the domain, the task, and each of the constructor's arguments, unless they were another environment's.
    """
    flags = dict(flags)
    earlier_id = earlier.get("env_id", default_id)
    domain, task = flags.pop("domain_name", None), flags.pop("task_name", None)
    if domain or task:
        if "env_id" in flags:
            raise UserError("give either --env-id or --domain-name and --task-name")
        domain = domain or dm_domain(earlier_id)
        if domain not in USUAL_TASKS:
            raise UserError(f"no domain {domain or earlier_id}: give --domain-name one of {', '.join(USUAL_TASKS)}")
        usual_task = earlier_id.split("-")[1] if domain == dm_domain(earlier_id) else USUAL_TASKS[domain]
        flags["env_id"] = f"dm_control/{domain}-{task or usual_task}-v0"
    if "env_kwargs" not in earlier:
        return flags
    own = keyword_arguments(earlier["env_kwargs"])
    if earlier_id not in ("none", flags.get("env_id", earlier_id)):  # an offline run may have had no environment
        if flags.get("eval_only"):
            return flags | dict(env_kwargs=with_trained_view(earlier, flags))
        return dict(env_kwargs="{}", max_episode_steps=0) | flags
    options = merged(own, keyword_arguments(flags.pop("env_kwargs", "{}")))
    return flags if options == own else flags | dict(env_kwargs=as_env_kwargs(options))
