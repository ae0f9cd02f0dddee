"""Piper's phonemizer in a process of its own, since some texts crash eSpeak.

It reads a line of JSON, replies with one, and ends when its input does.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from piper import PiperConfig, PiperVoice

from headway.checkpoints.files import read_json
from headway.errors import Cause, RequestError

HANG_S = 20
TEXTS_PER_PROCESS = 20_000  # each leaks about 2 kB


class Espeak:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._texts = threading.Lock(), 0

    def phonemize(self, settings_file: Path, text: str) -> list[list[str]]:
        """The phonemes of each sentence."""
        with self._lock:
            self._texts += 1
            if self._texts % TEXTS_PER_PROCESS == 0:
                self._stop()
            for _ in range(2):  # the last process may have ended through no fault of this text
                with suppress(BrokenPipeError, json.JSONDecodeError):
                    reply = self._call(json.dumps([str(settings_file), text]))
                    break
                self._stop()
            else:
                reply = "it crashed"
        if isinstance(reply, str):
            raise RequestError(Cause.MODEL_FAILED, f"eSpeak could not read the text: {reply}.")
        return reply

    def _call(self, line: str) -> list[list[str]] | str:
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the front
        )
        assert process.stdin
        assert process.stdout
        process.stdin.write(f"{line}\n".encode())
        process.stdin.flush()
        reply: list[list[str]] | str = json.loads(process.stdout.readline())
        return reply

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(BrokenPipeError):
                self._process.communicate()
        self._process = None


def piper_for(settings_file: Path) -> PiperVoice:
    return PiperVoice(None, PiperConfig.from_dict(read_json(settings_file)))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front drains first
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # eSpeak prints
    voice = cache(piper_for)
    for line in sys.stdin:
        settings_file, text = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, HANG_S)  # of processor time; its signal is fatal
        try:
            reply: object = voice(Path(settings_file)).phonemize(text)
        except Exception as error:
            reply = str(error)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
