"""Exports the first release from git, so that its programs can run beside today's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE_COMMIT = "9a6077eabab67892c1cbcdbacf9c0616998bf7e9"
REPOSITORY = Path(__file__).parents[2]
RUN_RELEASE = (sys.executable, "-P", str(Path(__file__).with_name("run_release.py")))


def export_release(folder):
    """Without the commit this skips the test. In CI it fails, so that the guard cannot lapse."""
    try:
        archive = subprocess.run(
            ["git", "archive", RELEASE_COMMIT], cwd=REPOSITORY, capture_output=True, check=True
        )
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", b"git is not installed").decode().strip()
        reason = f"this test needs a git clone that has commit {RELEASE_COMMIT[:7]}: {detail}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def as_release(export):
    """Returns the options that make a server or a command run the export's code."""
    return {"within": (*RUN_RELEASE, str(export)), "environment": {"PYTHONPATH": str(export)}}
