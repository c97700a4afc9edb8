"""Fresh virtual environments that take seconds to make.

pip installs fastattn into one. Its dependencies are gigabytes, so they are linked in from the
running environment, and only those that the installed metadata asks for: an import that was never
declared fails here as it would for a user.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def run(*command, cwd, status=0):
    """What the command printed. Nothing in its environment leads back to the checkout."""
    hidden = {"PYTHONPATH", "MYPYPATH", "TRITON_INTERPRET"}
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(
        command, cwd=cwd, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode != status:
        raise AssertionError(f"{command} exited with {done.returncode}:\n{done.stdout}")
    return done.stdout


class Environment:
    def __init__(self, root: Path, source, *, extra="", without: Iterable[str] = ()):
        """fastattn from `source`, with Triton and what it and its `extra` need, less the `without`
        names. Triton comes with torch, or on a CPU's torch from the user."""
        venv.create(root, symlinks=True)
        self.root, self.python = root, root / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": root}))
        self._settled = {(name, "") for name in without}
        self.pip("install", "--no-deps", "--no-compile", "--no-cache-dir", source)
        (installed,) = metadata.distributions(name="fastattn", path=[str(self.packages)])
        self._link_requirements(installed, extra)
        self.link("triton")

    def run(self, program, *arguments, status=0):
        return run(self.root / "bin" / program, *arguments, cwd=self.root, status=status)

    def pip(self, *arguments):
        return run(sys.executable, "-m", "pip", "--python", self.python, *arguments, cwd=self.root)

    def pretend(self, name, version, requires=(), package=None):
        """Add a distribution that has at most one package, which holds only its version."""
        info = self.packages / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        fields += [f"Requires-Dist: {requirement}" for requirement in requires]
        (info / "METADATA").write_text("\n".join(fields))
        if package:
            (self.packages / package).mkdir()
            (self.packages / package / "__init__.py").write_text(f"__version__ = {version!r}\n")

    def _link_requirements(self, distribution, extra):
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                for its_extra in ("", *requirement.extras):
                    self.link(canonicalize_name(requirement.name), its_extra)

    def link(self, name, extra=""):
        """Add a distribution of the running environment, and those that it requires."""
        if (name, extra) in self._settled:
            return
        self._settled.add((name, extra))
        distribution = metadata.distribution(name)
        for entry in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (self.packages / entry).is_symlink():  # NVIDIA's wheels share a folder
                (self.packages / entry).symlink_to(distribution.locate_file(entry))
        self._link_requirements(distribution, extra)
