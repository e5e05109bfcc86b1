"""What a run survives: interrupts, damage and a full disk. None of it depends on the domain."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import keel
from keel.run import checkpoint
from toys import Counter, control

EVERY_STEP = {"checkpoint": {"seconds": 0}}


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell's background jobs ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def train(*overrides, out="run", env=Counter, top=EVERY_STEP, quiet=True):
    return keel.train(control(env, top, method="sac", warmup=8, log_every=16), *overrides, out=out, quiet=quiet)


def outcome(run):
    return (run.model / "policy.safetensors").read_bytes(), [line["step"] for line in run.metrics]


def signalling(sent, times):
    """An environment that signals this process at its 20th step, once."""
    pending = [times]

    class Signalling(Counter):
        taken = 0

        def step(self, action):
            self.taken += 1
            for _ in range(pending.pop() if self.taken == 20 and pending else 0):
                signal.raise_signal(sent)
            return super().step(action)

    return Signalling


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_saves_the_step_in_progress(sent):
    env, handler = signalling(sent, 1), signal.getsignal(sent)
    with pytest.raises(KeyboardInterrupt):
        train(env=env, top={})
    assert keel.Run("run").summary["status"] == "interrupted"
    assert checkpoint.load(Path("run/checkpoints"))["position"]["step"] == 32
    assert signal.getsignal(sent) == handler
    assert outcome(train(env=env, top={})) == outcome(train(out="unbroken"))


def test_a_second_interrupt_stops_at_once():
    with pytest.raises(KeyboardInterrupt):
        train(env=signalling(signal.SIGINT, 2), top={})
    assert (len(keel.Run("run").metrics), Path("run/checkpoints").exists()) == (1, False)


@pytest.mark.parametrize(("keep", "names"), [(1, ["000004"]), (3, ["000002", "000003", "000004"])])
def test_old_checkpoints_are_pruned(keep, names):
    assert sorted(path.name for path in (train(f"checkpoint.keep={keep}").path / "checkpoints").iterdir()) == names


def flip_last_bit(file):
    file.write_bytes((content := file.read_bytes())[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tensors.safetensors", flip_last_bit),
        ("tensors.safetensors", lambda file: os.truncate(file, 100)),
        ("tensors.safetensors", Path.unlink),
        ("state.json", lambda file: file.write_text(file.read_text().replace('"step": 48', '"step": 49'))),
        ("digests.json", lambda file: file.write_text("")),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, damage, capsys):
    damage(train("online.steps=48").path / "checkpoints/000003" / name)
    assert outcome(train(quiet=False)) == outcome(train(out="unbroken"))
    assert "It is now 000003.damaged, and the run goes on from 000002" in capsys.readouterr().err


def test_with_every_checkpoint_damaged_nothing_is_touched():
    before = outcome(run := train("online.steps=48"))
    for file in run.path.glob("checkpoints/*/tensors.safetensors"):
        flip_last_bit(file)
    with pytest.raises(keel.UserError, match=r"000003 is damaged.*000002 is damaged"):
        train()
    assert outcome(run) == before


def test_a_checkpoint_without_digests_still_opens():
    (train("online.steps=48", "checkpoint.keep=1").path / "checkpoints/000003/digests.json").unlink()
    assert outcome(train()) == outcome(train(out="unbroken"))


@pytest.mark.parametrize("room", [100, 20_000])
def test_a_full_disk_leaves_the_last_checkpoint_whole(room):
    overrides = ["eval.episodes=1", "online.batch_size=8", "online.log_every=20", "checkpoint.keep=1"]
    keel.train("pendulum", *overrides, "online.steps=520", out="run", quiet=True)
    ended = subprocess.run(
        [sys.executable, "-B", "-m", "keel", "train", "pendulum", *overrides, "online.steps=560", "--out", "run"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, "Make room" in ended.stderr, "Traceback" in ended.stderr) == (2, True, False)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["000001"]
    runs = [keel.train("pendulum", *overrides, "online.steps=560", out=out, quiet=True) for out in ("run", "unbroken")]
    assert outcome(runs[0]) == outcome(runs[1])
