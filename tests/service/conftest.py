import json

import pytest
from servicing import run

from rig import stoker_program

BUILD = stoker_program().parents[1]


@pytest.fixture
def prefix(scratch):
    """Stoker, installed in the scratch directory, with units and a helper that lead there."""
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", scratch / "root")
    options = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
    usual = next(option["value"] for option in options if option["name"] == "prefix")
    place = scratch / "root" / usual.lstrip("/")
    for path in [*place.glob("lib/systemd/*/*"), place / "sbin/mount.stoker"]:
        text = path.read_text().replace(f"{usual}/bin/", f"{place}/bin/")
        path.write_text(text.replace("/etc/stoker/", f"{scratch}/etc/"))
    (scratch / "etc").mkdir()
    return place
