"""Which command lines get the launcher."""

import subprocess
import sys

import pytest

from osc_rdma._launcher.spawn_commands import with_launcher

PYTHON = sys.executable
SHOW = "import sys; print(sys.argv[1:], sys.flags, sys.warnoptions, sys._xoptions, 'osc_rdma' in sys.modules)"


def executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def assert_only_gains_the_launcher(words):
    before, after = (subprocess.check_output(each, text=True) for each in (words, with_launcher(words, {}, [])))
    assert before.endswith("False\n")
    assert after == before.replace("False\n", "True\n")


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", SHOW, "-m", "--share-numpy"],
        [f"-OOBc{SHOW}"],
        ["-W", "ignore", "-uXutf8", "--check-hash-based-pycs", "never", "-c", SHOW, ""],
    ],
)
def test_flags_and_arguments_are_kept(arguments):
    assert_only_gains_the_launcher([PYTHON, *arguments])


@pytest.mark.parametrize(
    "line", [PYTHON, f" {PYTHON}  -B ", f"/usr/bin/env {PYTHON}", f"/usr/bin/env -S {PYTHON} -B -O"]
)
def test_a_script_is_run_by_its_own_interpreter(tmp_path, line):
    script = executable(tmp_path / "script", f"#!{line}\n{SHOW}")
    assert_only_gains_the_launcher([script, "one"])
    assert_only_gains_the_launcher(["env", "-u", "UNUSED", "OTHER=1", script])


def test_compiled_python_runs_too(tmp_path):
    (tmp_path / "script.py").write_text(SHOW)
    subprocess.run([PYTHON, "-m", "compileall", "-qb", tmp_path], check=True)
    assert_only_gains_the_launcher([PYTHON, "--", str(tmp_path / "script.pyc")])


@pytest.mark.parametrize(
    "words",
    [["true"], ["no-such-command"], ["env"], ["env", "-C", "/", PYTHON, "x"], [PYTHON], [PYTHON, "-V"], [PYTHON, "-m"]],
)
def test_other_commands_stay_as_they_are(words):
    assert with_launcher(words, {}, ["--share-numpy"]) is None


def test_a_shell_script_stays_as_it_is_whatever_its_name(tmp_path):
    for name in ("worker", "python3"):
        assert with_launcher([executable(tmp_path / name, "#!/bin/sh\n"), "x"], {}, []) is None


def test_a_script_named_python_that_passes_its_arguments_on_is_one(tmp_path):
    assert_only_gains_the_launcher([executable(tmp_path / "python", f'#!/bin/sh\nexec {PYTHON} "$@"'), "-c", SHOW])


def test_a_python_that_cannot_import_the_package_runs_as_before():
    words = [PYTHON, "-I", "-S", "-c", SHOW]
    assert subprocess.check_output(with_launcher(words, {}, [])) == subprocess.check_output(words)
