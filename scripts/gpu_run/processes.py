"""Runs tasks side by side, each in its own process, and accounts for every one of them."""

import collections
import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from scripts.gpu_run import messages
from scripts.gpu_run.archive import Archive

_POLL_SECONDS = 0.05
_SAVE_SECONDS = 2
# After an interrupt, `tune` and pytest need a moment to write what they have.
_GRACE_SECONDS = 4
_LONGEST_CAUSE = 200  # the characters of a process's last line that are kept, to explain a failure


@dataclasses.dataclass(frozen=True)
class Task:
    """A Python process to run.

    Attributes:
      arguments: Python's own arguments. The parts follow them.
      parts: A worker sends a row for each. If it fails, those that are left get a process each.
        A task with no parts is an ordinary command, whose output is printed as it comes.
      alone: Whether every other process is suspended while this one uses the card.
      seconds: It is killed after this long, so that it cannot use up the later tasks' time.
    """

    name: str
    arguments: tuple[str, ...]
    parts: tuple[str, ...] = ()
    alone: bool = False
    seconds: float = math.inf
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


class _Process:
    """A task that has been started. Its output goes to a log, which is read as it grows."""

    def __init__(self, task: Task, log: Path) -> None:
        self.task = task
        self.unreported = list(task.parts)  # the parts for which it has sent no row yet
        self.last_line = ""
        self.is_ready = False  # whether it is waiting for the card
        self.started_at = time.monotonic()
        self.heard_at: float | None = None  # None until it has the card
        with log.open("ab") as output:
            self._log = log
            self._read_bytes = output.tell()
            self.popen = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *task.arguments, *task.parts],
                env={**os.environ, **task.environment},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                bufsize=0,
                process_group=0,  # so that a signal reaches its own children too
            )

    def new_lines(self) -> Iterator[str]:
        """Returns the whole lines that it has written since the last call, without blank ones."""
        with self._log.open("rb") as log:
            log.seek(self._read_bytes)
            whole_lines, newline, _ = log.read().rpartition(b"\n")
        self._read_bytes += len(whole_lines + newline)
        return filter(str.strip, whole_lines.decode(errors="replace").splitlines())

    def give_card(self) -> None:
        """Lets a worker that is in `messages.wait_for_card` go on."""
        assert self.popen.stdin is not None
        self.is_ready = False
        self.heard_at = time.monotonic()
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.write(b"\n")

    def send(self, number: signal.Signals) -> None:
        """Sends a signal to the process and its children."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self) -> None:
        """Kills the process and its children, and waits briefly for it to end."""
        assert self.popen.stdin is not None
        self.send(signal.SIGKILL)
        self.popen.stdin.close()
        # A process that is stuck in the driver may not die at once.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(0.5)


@dataclasses.dataclass
class Supervisor:
    """Runs one stage, whose rows it adds to the archive's results.

    Attributes:
      jobs: How many processes run at once.
      patience: The seconds for which a worker may hold the card without sending a row.
    """

    stage: str
    archive: Archive
    jobs: int
    patience: float

    def __post_init__(self) -> None:
        self._rows: list[dict[str, Any]] = self.archive.results.setdefault(self.stage, [])
        self._waiting: collections.deque[Task] = collections.deque()
        self._running: list[_Process] = []
        self._alone: _Process | None = None

    def run(self, tasks: Iterable[Task], deadline: float) -> list[dict[str, Any]]:
        """Runs the tasks, and returns their rows by `deadline`, a value of `time.monotonic`."""
        self._waiting.extend(tasks)
        saved_at = time.monotonic()
        try:
            while (self._waiting or self._running) and time.monotonic() < deadline - _GRACE_SECONDS:
                self._start_more()
                time.sleep(_POLL_SECONDS)
                for process in list(self._running):
                    self._attend_to(process)
                if time.monotonic() - saved_at > _SAVE_SECONDS:  # the logs have grown
                    self.archive.save()
                    saved_at = time.monotonic()
        finally:
            self._stop_all()
        return self._rows

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < self.jobs and not self._alone:
            task = self._waiting.popleft()
            log = self.archive.scratch / self.stage / f"{task.name}.log"
            log.parent.mkdir(exist_ok=True)
            if len(task.parts) == 1 and task.parts[0] != task.name:
                log = log.with_suffix(f".{task.parts[0]}.log")
            self._running.append(_Process(task, log))

    def _attend_to(self, process: _Process) -> None:
        """Reads a process's output. Then ends it if it is done or late, or gives it the card."""
        status = process.popen.poll()  # before reading, so that its last lines are not missed
        self._read(process)
        if status is not None:
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            self._finish(process, f"{how}: {process.last_line}" if status else None)
        elif process.heard_at and time.monotonic() - process.heard_at > self.patience:
            self._finish(process, f"no result in {self.patience:g} s")
        elif time.monotonic() - process.started_at > process.task.seconds:
            self._finish(process, f"ran past its {process.task.seconds:.0f} s")
        elif process.is_ready and not self._alone:
            if process.task.alone:
                self._send_to_others(process, signal.SIGSTOP)
                self._alone = process
            process.give_card()

    def _read(self, process: _Process) -> None:
        """Acts on a process's new lines, which are messages or else ordinary output."""
        for line in process.new_lines():
            if line == messages.READY:
                process.is_ready = True
            elif line.startswith(messages.ROW):
                row = json.loads(line.removeprefix(messages.ROW))
                process.unreported.remove(row["part"])
                if process.heard_at:
                    process.heard_at = time.monotonic()
                self._add_row(process.task, **row)
            else:
                process.last_line = line.strip()[:_LONGEST_CAUSE]
                if not process.task.parts:
                    self.archive.say(line)

    def _finish(self, process: _Process, fault: str | None) -> None:
        """Ends a process, and gives each of its unreported parts a failed row or a second try."""
        process.kill()
        self._running.remove(process)
        if process is self._alone:
            self._alone = None
            self._send_to_others(process, signal.SIGCONT)
        task = process.task
        if not task.parts:
            self._add_row(task, "", f"{task.name}: {fault or 'done'}", failed=bool(fault))
        elif len(task.parts) == 1:
            self._add_failed_rows(task, process.unreported, fault or "ended without a result")
        elif process.unreported:
            self.archive.say(f"{task.name}: {fault}. Trying the rest one at a time.")
            for part in process.unreported:
                self._waiting.append(dataclasses.replace(task, parts=(part,)))

    def _stop_all(self) -> None:
        """Ends every process, and adds a failed row for all that is not done."""
        for process in self._running:
            process.send(signal.SIGKILL if process.task.parts else signal.SIGINT)
        last_moment = time.monotonic() + _GRACE_SECONDS - 1
        for process in self._running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(last_moment - time.monotonic())
            process.kill()
            self._read(process)
            parts = process.unreported if process.task.parts else [""]
            self._add_failed_rows(process.task, parts, "stopped before it was done")
        for task in self._waiting:
            self._add_failed_rows(task, task.parts or [""], "no time was left to start it")

    def _send_to_others(self, process: _Process, number: signal.Signals) -> None:
        for other in self._running:
            if other is not process:
                other.send(number)

    def _add_failed_rows(self, task: Task, parts: Iterable[str], why: str) -> None:
        for part in parts:
            name = task.name if part in ("", task.name) else f"{task.name} {part}"
            self._add_row(task, part, f"{name}: {why}", failed=True)

    def _add_row(self, task: Task, part: str, text: str, failed: bool, facts: Any = None) -> None:
        row = {"task": task.name, "part": part, "text": text, "failed": failed, "facts": facts}
        self._rows.append(row)
        self.archive.say(f"FAILED {text}" if failed else text)
