"""Brings the packages that the check needs to a host that has torch and Triton, and no network."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
_GLIBC_MINORS = range(17, 35)  # pip matches a wheel's tag exactly


def requirements(root: Path) -> list[str]:
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    gateway = project["optional-dependencies"]["gateway"]
    return [*project["dependencies"], *gateway, "psutil", "safetensors", "pytest", "pytest-xdist"]


def gather(root: Path, folder: Path, python: str) -> int:
    tags = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in _GLIBC_MINORS)]
    host = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={tag}" for tag in tags)]
    return subprocess.run([*_PIP, "download", *host, "--dest", folder, *requirements(root)], check=False).returncode


def unpack_lacking(root: Path, folder: Path) -> Path:
    """Returns the folder to import them from. Whatever the host has in a version that will do stays in use."""
    offline, site = [*_PIP, "install", "--no-index", "--root-user-action=ignore"], root / "build/gpu-check-site"
    trial = [*offline, "--find-links", folder, "--dry-run", "--report", "-", *requirements(root)]
    report = json.loads(subprocess.run(trial, check=True, stdout=subprocess.PIPE).stdout)
    if lacking := [url2pathname(urlsplit(each["download_info"]["url"]).path) for each in report["install"]]:
        subprocess.run([*offline, "--no-deps", "--no-compile", "--upgrade", "--target", site, *lacking], check=True)
    return site
