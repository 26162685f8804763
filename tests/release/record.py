"""The record of the last release's public surface, in `released.json`.

At a release, `python -m tests.release.record` writes it anew from the checkout. It refuses if
anything in the old record is broken, so what one release promised holds in all the later ones.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.models import save_model
from tests.release.compare import breaking_changes
from tests.release.surface import read_served_surface, read_static_surface

RECORD = Path(__file__).with_name("released.json")
FORMAT_VERSION = 1
MAX_LINE_LENGTH = 160


def load_record():
    record = json.loads(RECORD.read_text())
    assert record["version"] == FORMAT_VERSION, f"{RECORD.name} has an unknown format version"
    return record["surface"]


def write_record():
    recorded = load_record() if RECORD.exists() else {}
    with tempfile.TemporaryDirectory() as name:
        model = save_model(Path(name, "model"))
        surface = read_static_surface(recorded) | read_served_surface(model, folder=Path(name))
    old_sections = {section: surface.get(section, {}) for section in recorded}
    if breaks := breaking_changes(recorded, old_sections):
        sys.exit("\n".join([f"{RECORD.name} is unchanged, because of these breaks:", *breaks]))
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=RECORD.parent, text=True)
    record = {"version": FORMAT_VERSION, "commit": commit.strip(), "surface": surface}
    RECORD.write_text(_format(record) + "\n")
    for section, items in surface.items():
        print(f"{section}: {len(items)}")


def _format(value, indent=""):
    """Writes JSON with each short item on one line, which keeps the file and its diffs readable."""
    line = json.dumps(value)
    if len(indent + line) <= MAX_LINE_LENGTH or not isinstance(value, (dict, list)):
        return line
    inner = indent + "  "
    if isinstance(value, list):
        parts, brackets = [_format(it, inner) for it in value], "[]"
    else:
        parts = [f"{json.dumps(key)}: {_format(it, inner)}" for key, it in value.items()]
        brackets = "{}"
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(parts) + f"\n{indent}{brackets[1]}"


if __name__ == "__main__":
    write_record()
