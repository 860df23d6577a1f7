"""Print pip constraints that hold each dependency of pyproject.toml at the oldest version that it allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["torch"], *extras["transformers"]]:
    print("==".join(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()))
