"""Starts a database on loopback for a benchmark, and stops it afterwards."""

import json
import os
import re
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from bench.resp import Client

TARGET = os.environ.get("CARGO_TARGET_DIR") or Path(__file__).resolve().parent.parent / "target"
RELEASE = Path(TARGET) / "release"
START_SECONDS = 60
STOP_SECONDS = 60
# A server has settled once it uses no more than this share of a core for this long.
IDLE_SHARE = 0.05
SETTLE_SECONDS = 1
# Small regions, so that a benchmark's data lies in many, as a real cluster's would.
SHAPE = ["--stores", "10", "--region-split-kib", "256"]
# Both programs log this once they are ready.
LISTENING = re.compile(r"listening on 127\.0\.0\.1:(\d+)\s")
T = TypeVar("T")


class LaunchError(Exception):
    """A program did not start."""


@dataclass(frozen=True)
class Setup:
    """What the command line has chosen."""

    on_tikv: bool
    scale: float
    tikv_dir: Path | None
    chart: Path = Path()
    peers: Sequence[tuple[str, int]] = ()

    @property
    def store_name(self) -> str:
        if not self.on_tikv:
            return "the embedded store"
        return "TiKV" if os.environ.get("PD") else "the TiKV simulator"

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


@dataclass(frozen=True)
class Process:
    popen: "subprocess.Popen[bytes]"
    log: Path

    def wait_for(self, probe: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + START_SECONDS
        while (found := probe()) is None:
            if self.popen.poll() is not None or time.monotonic() > deadline:
                raise LaunchError(f"{self.log.stem} does not answer:\n{self.log.read_text()}")
            time.sleep(0.02)
        return found

    def logged_port(self) -> int:
        return int(self.wait_for(lambda: LISTENING.search(self.log.read_text()))[1])


@dataclass(frozen=True)
class Database:
    port: int
    folder: Path | None
    process: Process

    def connect(self) -> Client:
        return Client(self.port)

    def files(self) -> Iterator[Path]:
        """Compactions may delete them meanwhile."""
        for parent, _, names in os.walk(self.folder) if self.folder else ():
            yield from (Path(parent, name) for name in names)

    def disk_bytes(self, wanted: Callable[[Path], bool] = lambda _: True) -> int | None:
        """The blocks that the data takes, if its folder is known."""
        total = 0
        for file in filter(wanted, self.files()):
            with suppress(FileNotFoundError):
                total += file.stat().st_blocks * 512
        return total if self.folder else None

    def cpu_seconds(self) -> float:
        """Of all its threads so far. It needs Linux."""
        fields = Path(f"/proc/{self.process.popen.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def settle(self) -> None:
        """Waits until its background work, such as compaction, has ended."""
        before = -1.0
        while (used := self.cpu_seconds()) - before > IDLE_SHARE * SETTLE_SECONDS:
            before = used
            time.sleep(SETTLE_SECONDS)

    def memory_bytes(self, field: str) -> int:
        """`VmRSS` is what is resident now, and `VmHWM` the most so far. It needs Linux."""
        status = Path(f"/proc/{self.process.popen.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024


@dataclass(frozen=True)
class Simulator:
    address: str
    process: Process

    def stats(self) -> dict[str, int]:
        def answers() -> list[str]:
            return re.findall(r'(\{.*"calls".*\})\n', self.process.log.read_text())

        before, pipe = len(answers()), self.process.popen.stdin
        assert pipe is not None
        pipe.write(b"stats\n")
        pipe.flush()
        return dict(json.loads(self.process.wait_for(lambda: answers()[before:] or None)[0]))


@contextmanager
def database(setup: Setup, *options: str) -> Iterator[Database]:
    """An empty database with one front end."""
    with ExitStack() as stack:
        if setup.on_tikv:
            pd = os.environ.get("PD") or stack.enter_context(simulator()).address
            options = (*options, *new_namespace(pd))
        server = stack.enter_context(rutile(*options))
        yield replace(server, folder=setup.tikv_dir) if setup.on_tikv else server


def new_namespace(pd: str) -> list[str]:
    return ["--pd", pd, "--namespace", f"bench-{secrets.token_hex(8)}"]


@contextmanager
def rutile(*options: str, cores: Sequence[int] = ()) -> Iterator[Database]:
    """If `cores` are given, the server sees and uses only those."""
    program, args = rutile_program(), ["--port", "0", "--dir", "data", *options]
    if cores:
        program, args = Path("taskset"), ["-c", ",".join(map(str, cores)), str(program), *args]
    with run(program, *args) as process:
        yield Database(process.logged_port(), process.log.parent / "data", process)


@contextmanager
def simulator(*options: str) -> Iterator[Simulator]:
    with run(_built("TIKV_SIM_BIN", "tikv-sim"), "--port", "0", *SHAPE, *options) as process:
        yield Simulator(f"127.0.0.1:{process.logged_port()}", process)


def rutile_program() -> Path:
    return _built("RUTILE_BIN", "rutile")


def _built(variable: str, name: str) -> Path:
    program = Path(os.environ.get(variable) or RELEASE / name)
    if not program.is_file():
        raise LaunchError(
            f"{program} is missing: run `cargo build --release --workspace`, or set {variable}"
        )
    return program.resolve()


@contextmanager
def run(program: Path, *args: str) -> Iterator[Process]:
    """Runs a program in a temporary folder, which also holds its log."""
    with tempfile.TemporaryDirectory(prefix="rutile-bench-") as scratch:
        log = Path(scratch, f"{program.name}.log")
        with log.open("wb") as output:
            popen = subprocess.Popen(
                [program, *args], cwd=scratch, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        try:
            yield Process(popen, log)
        finally:
            popen.terminate()
            try:
                popen.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                popen.kill()
                popen.wait()
