"""A program or script written against the released names and flags keeps working. Additions are free."""

import json

import pytest
from commands import fusewright
from released_contract import FIXTURES, exported_names, flags_in

NAMES = json.loads((FIXTURES / "exported_names.json").read_text())
FLAGS = json.loads((FIXTURES / "flags.json").read_text())


def breaks(old, new):
    """The ways in which a caller of `old` could fail with `new`."""
    for key in ("default", "exit_code"):
        if key in old and old[key] not in ("required", new.get(key)):
            yield f"its {key} was {old[key]}, and is {new.get(key)}"
    if added := set(new.get("abstract", ())) - set(old.get("abstract", ())):
        yield f"a subclass must now define {sorted(added)}"
    before, after = old.get("parameters", []), new.get("parameters", [])
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(after)}
    for position, (name, kind, default) in enumerate(before):
        if name not in now:
            yield f"{name} is gone"
        elif kind == "POSITIONAL_OR_KEYWORD" and now[name][:2] != (position, kind):
            yield f"{name} has moved"
        elif default not in ("required", now[name][2]):
            yield f"the default of {name} was {default}, and is {now[name][2]}"
    required = {name for name, _, default in before if default == "required"}
    yield from (
        f"{name} is now required" for name, _, default in after if default == "required" and name not in required
    )


def test_exported_names_keep_their_methods_fields_and_defaults():
    present = exported_names()
    assert not [name for name in NAMES if name not in present]
    assert not [f"{name}: {fault}" for name, old in NAMES.items() for fault in breaks(old, present[name])]


def test_exported_models_gain_no_required_field():
    added = {name: entry for name, entry in exported_names().items() if name not in NAMES}
    required = [name for name, entry in added.items() if entry.get("default") == "required"]
    assert not [name for name in required if name.rpartition(".")[0] in NAMES]


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command, tmp_path):
    present = flags_in(fusewright(command, "--help", cwd=tmp_path).stdout)
    assert {flag: present.get(flag) for flag in FLAGS[command]} == FLAGS[command]
