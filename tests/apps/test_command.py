"""The `sideloop` command, from the checkout and from an installed package."""

import os
import subprocess
import sys
import sysconfig

import pytest

from support import ROOT, SMOL


def sideloop(*arguments, **options):
    command = [sys.executable, "-m", "sideloop_apps", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=240, **options)


def test_run_streams_an_answer(smol):
    done = sideloop("run", "Why is the sky blue?", "--model", SMOL, "--max-tokens", 20)
    expected = smol.generate("Why is the sky blue?", max_tokens=20).text
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, expected + "\n", b"")


def test_run_reads_a_windows_text_file_from_standard_input(tiny, tiny_folder):
    done = sideloop("run", "-", "-m", tiny_folder, "--max-tokens", 9, input="café\r\nbar".encode("utf-16"))
    assert done.stdout.decode() == tiny.generate("café\nbar", max_tokens=9).text + "\n"


def test_an_error_is_one_line(tmp_path):
    done = sideloop("run", "Hi", "--model", tmp_path / "nowhere", text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "nowhere" in done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_package_runs_outside_the_checkout(source, tiny, tiny_folder, tmp_path):
    def check(*command, **options):
        done = subprocess.run([*map(str, command)], capture_output=True, cwd=tmp_path, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done

    if source == "wheel":
        check(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    target = tmp_path / "site"
    check(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target, package)
    assert len(list(target.glob("sideloop*/py.typed"))) == 4

    # -S leaves out the path file that points at the checkout, while the dependencies stay in reach.
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), sysconfig.get_path("purelib")])}
    arguments = ["run", "Hi", "--model", tiny_folder, "--max-tokens", 9]
    done = check(sys.executable, "-S", target / "bin" / "sideloop", *arguments, env=env)
    assert done.stdout.decode() == tiny.generate("Hi", max_tokens=9).text + "\n"
    assert b"compiling CPU kernels" in done.stderr
