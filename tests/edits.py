"""Edits that a researcher makes to a copy of a script, as changes to its text."""

import ast
import importlib.util
import sys
from pathlib import Path
from textwrap import dedent, indent


def find(tree, path):
    for name in path.split("."):
        tree = next(node for node in tree.body if getattr(node, "name", None) == name)
    return tree


def insert(text, path, code, *, at_end):
    """Adds code to the body of a class or function, such as `Agent.update`."""
    body, lines = find(ast.parse(text), path).body, text.splitlines(keepends=True)
    place = body[-1].end_lineno if at_end else body[0].lineno - 1
    return "".join([*lines[:place], indent(dedent(code).strip() + "\n", " " * body[0].col_offset), *lines[place:]])


def edited_copy(script, *, field="", setup="", update="", name="my_idea"):
    """Writes and imports a copy with more in `Args`, at the end of `Agent.__init__` and at the start of updates.

    `agent` is the agent in both.
    """
    text = Path(importlib.util.find_spec(script).origin).read_text()
    text = insert(text, "Args", field, at_end=True)
    text = insert(text, "Agent.__init__", f"agent = self\n{dedent(setup)}", at_end=True)
    names = [node.name for node in find(ast.parse(text), "Agent").body if isinstance(node, ast.FunctionDef)]
    for method in (name for name in names if name.startswith("update")):
        text = insert(text, f"Agent.{method}", f"agent = self\n{dedent(update)}", at_end=False)
    return load(text, name)


def load(text, name="my_idea"):
    (path := Path(f"{name}.py").resolve()).write_text(text)
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    exec(compile(text, path, "exec"), vars(module))  # not through the loader, whose cache may hold an earlier copy
    return module
