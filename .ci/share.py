"""Copies each section of shared text from rad_sac.py to the scripts that have a section of that name.

python .ci/share.py              # the other scripts
python .ci/share.py my_idea.py   # or these files
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SCRIPTS = ("dreamer", "c51_bsuite", "pearl", "bc_transformer", "genrl", "skewfit", "extras/c51_sweep")
SECTION = re.compile(r"^# ---- Shared text: (.+?) ----$.*?(?=^# ---- |\Z)", re.MULTILINE | re.DOTALL)


def share(path: Path, originals: dict[str, str]) -> None:
    text = path.read_text("utf-8")
    if (updated := SECTION.sub(lambda match: originals[match[1]], text)) != text:
        path.write_text(updated, "utf-8")
        print(f"updated {path}")


if __name__ == "__main__":
    sections = {match[1]: match[0] for match in SECTION.finditer((ROOT / "rad_sac.py").read_text("utf-8"))}
    for target in [*map(Path, sys.argv[1:])] or [ROOT / f"{name}.py" for name in SCRIPTS]:
        share(target, sections)
