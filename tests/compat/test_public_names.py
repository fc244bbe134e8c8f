"""Every released name keeps its import path, arguments and defaults, and each command its flags."""

import json
from pathlib import Path
from pkgutil import resolve_name

import pytest
import surface

RELEASES = sorted(Path(__file__).parent.glob("public-*.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)


@each_release
def test_a_public_name_keeps_its_path_arguments_and_defaults(release):
    for path, members in json.loads(release.read_text()).items():
        if ":" not in path:
            continue
        now = surface.described(resolve_name(path))
        for member, before in members.items():
            required = {name for name, _, default in before if default is None}  # May gain one.
            now[member] = [[n, kind, None if n in required else d] for n, kind, d in now[member]]
            assert all(argument in now[member] for argument in before), (path, member)
            in_order = [a for a in before if a[1] == "POSITIONAL_OR_KEYWORD"]
            assert now[member][: len(in_order)] == in_order, (path, member)
            added = [a for a in now[member] if a not in before and not a[1].startswith("VAR")]
            assert all(default is not None for _, _, default in added), (path, member)


@each_release
def test_a_command_keeps_its_flags(release):
    for command, flags in json.loads(release.read_text()).items():
        if ":" not in command:
            assert set(surface.flags(command)) >= set(flags) > {"--json"}, command
