"""The reference, `__all__`, docs/interface.txt and the package agree, and importing the package stays cheap."""

import configparser
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import rlbuffers as rb
from tests import interface
from tests.interface import LISTED, REFERENCE, ROOT

PACKAGE = Path(rb.__file__).parent
DEEPER = [name for name in LISTED if name.startswith("rlbuffers.")]
SOURCE = "\n".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_reference_lists_exactly_all():
    assert sorted(name.removeprefix("rb.") for name in LISTED if name.startswith("rb.")) == sorted(rb.__all__)


def test_the_package_offers_exactly_all():
    offered = {name: getattr(rb, name) for name in dir(rb) if not name.startswith("_")}
    folders = {name for name, value in offered.items() if isinstance(value, ModuleType) and (PACKAGE / name).is_dir()}
    assert offered.keys() - folders == set(rb.__all__) - {"native"}
    assert "native" in folders and not hasattr(rb, "CPUSampler")


def test_nothing_that_was_promised_is_broken_and_every_addition_is_listed():
    if missing := [name for name, value in interface.public_objects().items() if value is None]:
        pytest.skip(f"{missing} need an extra")
    promised = interface.promised()
    assert interface.broken(promised, interface.lines(inherited=True)) == [], "Users rely on these. Keep them."
    assert list(interface.lines()) == promised, "If the addition is meant to be public: python -m tests.interface"


@pytest.mark.parametrize(
    ("old", "allowed", "breaking"),
    [
        ("f(a, b=1)", ["f(a, b=1, c=2)", "f(a=0, b=1, *, c=2)"], ["g(a, b=1)", "f(a)", "f(x, b=1)", "f(a, b=2)"]),
        ("f(a, b=1)", ["f(a, b=1, **more)"], ["f(a, c=2, b=1)", "f(a, *, b=1)", "f(a, /, b=1)", "f(a, b=1, *, c)"]),
        ("f(*, a=1, b=2)", ["f(b=2, *, a=1)"], ["f(*, a, b=2)", "f(*, a=1)"]),
        ("f(*items, **more)", ["f(*items, c=1, **more)"], ["f(c=1, *items, **more)", "f(*items)"]),
        ("C has x y", ["C has w x y"], ["C has x", "C.y()"]),
        ("C is A", ["C is B A"], ["C is B"]),
        ("C holds x y", ["C holds x y"], ["C holds y x", "C holds x y z"]),
    ],
)
def test_a_change_may_only_add(old, allowed, breaking):
    assert [new for new in allowed + breaking if interface.broken([old], [new])] == breaking


@pytest.mark.parametrize("name", DEEPER)
def test_a_listed_name_imports(name):
    try:
        assert pkgutil.resolve_name(name).__name__.endswith(name.rpartition(".")[2])
    except rb.MissingExtraError as error:
        pytest.skip(str(error))


def test_the_manual_and_the_configs_use_only_listed_names():
    used = set()
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("configs/*.toml")]:
        text = path.read_text(encoding="utf-8")
        used |= {*re.findall(r"\brb\.[A-Za-z]\w*", text)}
        used |= {name.replace(":", ".") for name in re.findall(r"\brlbuffers\.[\w.]+:\w+", text)}
        for module, names in re.findall(r"^from (rlbuffers[\w.]+) import ([\w, ]+)", text, re.MULTILINE):
            used |= {module} if module in LISTED else {f"{module}.{name.strip()}" for name in names.split(",")}
    assert used - set(LISTED) == set()


def test_the_rlpyt_page_lists_exactly_its_names():
    from rlbuffers.interop import rlpyt

    page = (ROOT / "docs" / "rlpyt.md").read_text(encoding="utf-8")
    rows = page.partition("```")[0].partition("|---|---|\n")[2].split("\n")
    listed = {name for row in rows if row for name in re.findall(r"`(\w+)`", row.split("|")[2])}
    assert listed == set(rlpyt.__all__) and all(hasattr(rlpyt, name) for name in listed)


def test_the_reference_has_each_errors_bases():
    errors = {
        name for name in rb.__all__ if isinstance(kind := getattr(rb, name), type) and issubclass(kind, Exception)
    }
    rows = dict(re.findall(r"^\| \[`rb\.(\w+)`\]\S+ \| (?:`(\w+)` )?\| .+ \|$", REFERENCE, re.MULTILINE))
    assert rows.keys() == errors
    for name, also in rows.items():
        kind = getattr(rb, name)
        assert issubclass(kind, rb.RLBuffersError)
        assert {base.__name__ for base in kind.__bases__} - {"RLBuffersError", "Exception"} == ({also} - {""})


def test_the_reference_lists_the_commands_variables_and_extras():
    commands = re.findall(r"^    (\w+)  ", python("-m", "rlbuffers", "--help"), re.MULTILINE)
    assert {name for name in LISTED if " " in name} == {f"rlbuffers {command}" for command in commands}
    assert {name for name in LISTED if name.startswith("RLBUFFERS_")} == {*re.findall(r"RLBUFFERS_\w+", SOURCE)}
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = re.findall(r"^\| `(\w+)` \|", REFERENCE.partition("## Extras")[2], re.MULTILINE)
    assert set(extras) == set(setup["options.extras_require"]) - {"test", "bench", "docs"}


@pytest.mark.parametrize(
    ("module", "packages", "folders"),
    [("rlbuffers", set(), set()), ("rlbuffers.sampling.worker", {"cloudpickle"}, {"sampling", "envs", "workers"})],
)
def test_an_import_loads_only_what_it_needs(module, packages, folders):
    code = f"import sys, numpy.random; old = set(sys.modules); import {module}; print(*sys.modules.keys() - old)"
    loaded = [name.split(".") for name in python("-c", code).split()]
    assert {name[0] for name in loaded} - sys.stdlib_module_names - {"rlbuffers", "numpy", "__mp_main__"} <= packages
    ours = {name[1] for name in loaded if name[0] == "rlbuffers" and name[1:]}
    assert ours == {"core", "native", "schema", "buffers", "learning", "replay"} | folders


def test_only_subclasses_of_other_libraries_classes_load_those_libraries():
    code = (
        "import sys, numpy.random; old = set(sys.modules); import rlbuffers as rb;"
        "[getattr(rb, name) for name in rb.__all__ if name not in ('VectorEnv', 'RunningMoments')];"
        "print(*sys.modules.keys() - old)"
    )
    loaded = {name.partition(".")[0] for name in python("-c", code).split()} - sys.stdlib_module_names
    assert loaded <= {"rlbuffers", "numpy", "cloudpickle", "psutil", "__mp_main__"}


def test_what_a_file_may_name_is_known_without_the_lazy_layers():
    known = "print(json.dumps([sorted(rb.Field.types), sorted(rb.View._types)]));"
    code = f"import json, rlbuffers as rb; {known} [getattr(rb, name) for name in rb.__all__]; {known}"
    at_first, at_last = map(json.loads, python("-c", code).splitlines())
    assert at_first == at_last
