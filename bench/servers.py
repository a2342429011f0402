"""Starts a database on loopback for a benchmark, and stops it afterwards."""

import os
import re
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bench.resp import Client

RELEASE = Path(__file__).resolve().parent.parent / "target" / "release"
START_SECONDS = 60
STOP_SECONDS = 60
# Both programs log this once they are ready.
LISTENING = re.compile(r"listening on 127\.0\.0\.1:(\d+)\s")


class LaunchError(Exception):
    """A program did not start."""


@dataclass(frozen=True)
class Setup:
    """What the command line has chosen."""

    on_tikv: bool
    scale: float
    tikv_dir: Path | None

    @property
    def store_name(self) -> str:
        if not self.on_tikv:
            return "the embedded store"
        return "TiKV" if os.environ.get("PD") else "the TiKV simulator"

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


@dataclass(frozen=True)
class Database:
    port: int
    folder: Path | None

    def connect(self) -> Client:
        return Client(self.port)

    def disk_bytes(self) -> int | None:
        """The blocks that the data takes, if its folder is known."""
        if self.folder is None:
            return None
        total = 0
        for parent, _, names in os.walk(self.folder):
            for name in names:
                # Compactions delete files meanwhile.
                with suppress(FileNotFoundError):
                    total += Path(parent, name).stat().st_blocks * 512
        return total


@contextmanager
def database(setup: Setup, *options: str) -> Iterator[Database]:
    """An empty database with one front end."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rutile-bench-")))
        folder = scratch / "data"
        args = ["--dir", str(folder), *options]
        if setup.on_tikv:
            pd = os.environ.get("PD")
            if not pd:
                port = stack.enter_context(_serve("TIKV_SIM_BIN", "tikv-sim", [], scratch))
                pd = f"127.0.0.1:{port}"
            args += ["--pd", pd, "--namespace", f"bench-{secrets.token_hex(8)}"]
        port = stack.enter_context(_serve("RUTILE_BIN", "rutile", args, scratch))
        yield Database(port, setup.tikv_dir if setup.on_tikv else folder)


@contextmanager
def _serve(variable: str, name: str, args: list[str], scratch: Path) -> Iterator[int]:
    """Runs a program on a port of its own choice, and gives the port."""
    program = Path(os.environ.get(variable) or RELEASE / name)
    if not program.is_file():
        raise LaunchError(
            f"{program} is missing: run `cargo build --release --workspace`, or set {variable}"
        )
    log = scratch / f"{name}.log"
    with log.open("wb") as output:
        command = [str(program.resolve()), "--port", "0", *args]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not (ready := LISTENING.search(log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise LaunchError(f"{program} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield int(ready[1])
    finally:
        process.terminate()
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
