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

_POLL_SECONDS, _SAVE_SECONDS = 0.05, 2
# After an interrupt, `tune` and pytest need a moment to write what they have.
_GRACE_SECONDS = 4
_LONGEST_CAUSE = 200


@dataclasses.dataclass(frozen=True)
class Task:
    """A process.

    Attributes:
      arguments: To Python. The parts follow them.
      parts: A worker sends a row for each. If it fails, those that are left get a process each.
        A task with no parts is an ordinary command, whose output is printed as it comes.
      alone: Whether every other process is suspended while this one uses the card.
      seconds: It is killed after these, so that it cannot use up the time of the tasks after it.
    """

    name: str
    arguments: tuple[str, ...]
    parts: tuple[str, ...] = ()
    alone: bool = False
    seconds: float = math.inf
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


class _Process:
    def __init__(self, task: Task, log: Path) -> None:
        self.task, self.unreported, self.last_line = task, list(task.parts), ""
        self.is_ready, self.started_at = False, time.monotonic()
        self.heard_at: float | None = None  # None until it has the card
        with log.open("ab") as output:
            self._log, self._read_bytes = log, output.tell()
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
        with self._log.open("rb") as log:
            log.seek(self._read_bytes)
            whole_lines, newline, _ = log.read().rpartition(b"\n")
        self._read_bytes += len(whole_lines + newline)
        return filter(str.strip, whole_lines.decode(errors="replace").splitlines())

    def give_card(self) -> None:
        assert self.popen.stdin is not None
        self.is_ready, self.heard_at = False, time.monotonic()
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.write(b"\n")

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self) -> None:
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
        """Returns the rows, by the deadline, which is a value of `time.monotonic`."""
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
        for line in process.new_lines():
            if line == messages.READY:
                process.is_ready = True
            elif line.startswith(messages.ROW):
                row = json.loads(line.removeprefix(messages.ROW))
                process.unreported.remove(row["part"])
                process.heard_at = process.heard_at and time.monotonic()
                self._add(process.task, **row)
            else:
                process.last_line = line.strip()[:_LONGEST_CAUSE]
                if not process.task.parts:
                    self.archive.say(line)

    def _finish(self, process: _Process, fault: str | None) -> None:
        process.kill()
        self._running.remove(process)
        if process is self._alone:
            self._alone = None
            self._send_to_others(process, signal.SIGCONT)
        task = process.task
        if not task.parts:
            self._add(task, "", f"{task.name}: {fault or 'done'}", failed=bool(fault))
        elif len(task.parts) == 1:
            self._add_missing(task, process.unreported, fault or "ended without a result")
        elif process.unreported:
            self.archive.say(f"{task.name}: {fault}. Trying the rest one at a time.")
            self._waiting += (dataclasses.replace(task, parts=(one,)) for one in process.unreported)

    def _stop_all(self) -> None:
        for process in self._running:
            process.send(signal.SIGKILL if process.task.parts else signal.SIGINT)
        last_moment = time.monotonic() + _GRACE_SECONDS - 1
        for process in self._running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(last_moment - time.monotonic())
            process.kill()
            self._read(process)
            parts = process.unreported if process.task.parts else [""]
            self._add_missing(process.task, parts, "stopped before it was done")
        for task in self._waiting:
            self._add_missing(task, task.parts or [""], "no time was left to start it")

    def _send_to_others(self, process: _Process, number: signal.Signals) -> None:
        for other in self._running:
            if other is not process:
                other.send(number)

    def _add_missing(self, task: Task, parts: Iterable[str], why: str) -> None:
        for part in parts:
            name = task.name if part in ("", task.name) else f"{task.name} {part}"
            self._add(task, part, f"{name}: {why}", failed=True)

    def _add(self, task: Task, part: str, text: str, failed: bool, facts: Any = None) -> None:
        row = {"task": task.name, "part": part, "text": text, "failed": failed, "facts": facts}
        self._rows.append(row)
        self.archive.say(f"FAILED {text}" if failed else text)
