"""Strike a command at each point where it puts a file in place, then run it again.

    python faults.py DISK FAULT:EVERY,... -- COMMAND...

`{out}` in the command is its folder, and `{made}` is one that exists and is empty. It prints a line
of JSON for the unharmed run, and one for each strike. Those are forks, which saves the start-up.
"""

import errno
import hashlib
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

import torch
from small_expert import shrink_the_expert

from pong_mcts.cli.main import app, main
from pong_mcts.runtime.files import write_atomically
from pong_mcts.train import method
from pong_mcts.train.stage import Curve

disk, faults, _, *words = sys.argv[1:]
out, ballast = Path(disk, "work", "out"), Path(disk, "ballast")
words = [word.format(out=out, made=out) for word in words]
method._SAVE_EVERY = 1
# Drawing a plot would take most of each run's time. What matters here is that it is put in place.
Curve._plot = lambda self, _: write_atomically(
    self._path.with_suffix(".png"), self._path.read_bytes()
)
torch.set_num_threads(1)  # Its threads would not survive a fork.


if "expert" in words:
    shrink_the_expert(setattr)


def strike(fault):
    if fault != "full":
        os.kill(os.getpid(), getattr(signal, fault))
        return
    with open(ballast, "wb", buffering=0) as file:
        try:
            for _ in range(2**14):  # Bounded, in case this is not the small disk.
                file.write(bytes(4096))
        except OSError as error:
            assert error.errno == errno.ENOSPC


def run(fault=None, point=None):
    """The exit status and stderr."""
    with tempfile.TemporaryFile("w+") as errors:
        if not (child := os.fork()):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1), os.dup2(errors.fileno(), 2)
            points = count()

            def watch(event, args):
                moves = event in ("os.rename", "os.link", "shutil.rmtree") and str(
                    args[0]
                ).startswith(disk)
                if moves and next(points) == point:
                    print("<struck>", file=sys.stderr, flush=True)
                    strike(fault)

            sys.addaudithook(watch)
            sys.argv[1:] = words
            main()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        errors.seek(0)
        return status, errors.read()


def files():
    paths = (path for path in out.parent.rglob("*") if path.is_file())
    return {str(p.relative_to(out.parent)): hashlib.md5(p.read_bytes()).hexdigest() for p in paths}


def start_anew():
    shutil.rmtree(out.parent, ignore_errors=True)
    (out if "{made}" in sys.argv else out.parent).mkdir(parents=True)


start_anew()
with redirect_stdout(sys.stderr):
    app(words, standalone_mode=False)
print(json.dumps(files()), flush=True)
for fault, every in (item.split(":") for item in faults.split(",")):
    for point in count(0, int(every)):
        start_anew()
        status, errors = run(fault, point)
        if "<struck>" not in errors:
            break
        ballast.unlink(missing_ok=True)
        report = {"fault": fault, "point": point, "ended": (status, errors), "left": files()}
        print(json.dumps(report | {"again": run(), "files": files()}), flush=True)
