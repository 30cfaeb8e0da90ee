"""Fixtures for failover tests. Run them with `uhca run --sandbox -- pytest`."""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterator

import pytest

Uhca = Callable[[str], str]


@pytest.fixture
def uhca() -> Uhca:
    """Runs a line of the `uhca` command, and gives its output."""
    # A library that a test loads finds the devices only if uhca was there when pytest started.
    if "UHCA_DAEMON_DIR" not in os.environ:
        pytest.exit("start these tests with `uhca run --sandbox -- pytest`")
    return lambda line: subprocess.check_output(["uhca", *shlex.split(line)], text=True)


@pytest.fixture
def device(uhca: Uhca, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """The only device that the test sees. It is new, so no fault or count of another test is left."""
    name = f"test{os.getpid()}"
    uhca(f"link add {name} netdev lo")
    monkeypatch.setenv("UHCA_DEVICES", name)
    yield name
    uhca(f"link delete {name}")


@pytest.fixture
def start(device: str) -> Iterator[Callable[[str], subprocess.Popen[str]]]:
    """Starts a program on the device. It is killed when the test ends."""
    started: list[subprocess.Popen[str]] = []

    def spawn(line: str) -> subprocess.Popen[str]:
        started.append(
            subprocess.Popen(shlex.split(line), stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.communicate()
