import ctypes
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from safetensors.torch import load_file, save_file

import keel
from keel.control.export import c
from toys import MIXED, NESTED, PICTURE, Anything, Counter, box, control

PPO = {"envs": 2, "rollout": 16, "lr": 0.03}
CASES = {
    "nested": (NESTED, MIXED, PPO | {"activation": "elu"}),
    "far": (box(990, 1010, 3), box(2, 5, 2), {"method": "sac", "warmup": 30, "lr": 0.01}),
    "choice": (spaces.Discrete(5), spaces.Discrete(3, start=-1), {"method": "dqn", "warmup": 30}),
    "picture": (PICTURE, box(), PPO | {"method": "ppo_recurrent", "recurrent": 4, "sequence": 2, "lr": 1e-3}),
    "rhythm": (box(), box(2, 5, 2), {"method": "open_loop", "envs": 4}),
}


def from_c(run, policy):
    path = keel.export(run, "my robot.c", quiet=True)
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O2", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, path, "-o", "policy.so", "-lm"], check=True)
    needed = subprocess.check_output(["nm", "-Du", "policy.so"], text=True)
    assert not re.search("alloc|free", needed)
    act, memory = ctypes.CDLL(str(Path("policy.so").resolve())).my_robot_act, np.zeros(policy.memory_size, np.float32)

    def step(flat):
        action = np.zeros(policy.blueprint.actions.size, np.float32)
        act(*(array.ctypes for array in (flat, memory, action) if array.size))
        return action

    return step


def from_onnx(run, policy):
    path = keel.export(run, "out/policy.onnx", quiet=True)
    assert [*path.parent.iterdir()] == [path]
    assert str(Path(keel.__file__).parent).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    fields = json.loads(session.get_modelmeta().custom_metadata_map["action"])
    assert [tuple(field["path"]) for field in fields] == [field.path for field in policy.blueprint.actions.fields]
    memory = {"memory": np.zeros((1, policy.memory_size), np.float32)} if policy.memory_size else {}

    def step(flat):
        action, *following = session.run(None, {"observation": flat[None], **memory})
        memory.update(zip(memory, following, strict=True))
        return action[0]

    return step


@pytest.mark.parametrize("exported", [from_c, from_onnx])
@pytest.mark.parametrize("case", CASES)
def test_the_file_acts_as_the_policy_does(case, exported):
    observations, actions, settings = CASES[case]
    run = keel.train(control(lambda: Anything(observations, actions), **settings), quiet=True)
    policy, seen = keel.load(run), []
    step = exported(run, policy)
    observations.seed(1)
    for _ in range(50):
        policy.source.flatten(observation := observations.sample(), flat := np.zeros(policy.source.size, np.float32))
        seen.append(
            np.concatenate([np.ravel(part) for part in policy.blueprint.actions.parts(policy.act(observation))])
        )
        np.testing.assert_allclose(step(flat), seen[-1], atol=1e-5, rtol=0)
    assert np.std(seen, 0).max() > 1e-3
    for extreme in (-1e30, 1e30):
        assert actions.contains(policy.blueprint.actions.unflatten(step(np.full_like(flat, extreme / 1e20))))


@pytest.mark.parametrize("exported", [from_c, from_onnx])
def test_terms_that_cancel_are_summed_in_fp64(exported):
    run = keel.train(control(Counter, hidden=[2], activation="relu", normalize=False, **PPO), quiet=True)
    # The action is (4097 x - 4096 x) / 4, of which fp32 loses the last twelve bits.
    weights = load_file(file := run.model / "policy.safetensors")
    weights |= {"trunk.0.weight": torch.ones(2, 1), "head.weight": torch.tensor([[4097.0, -4096.0]]) / 4}
    save_file(weights | {"trunk.0.bias": torch.zeros(2), "head.bias": torch.zeros(1)}, file)
    step = exported(run, policy := keel.load(run))
    for x in np.linspace(0.1, 3.3, 20, dtype=np.float32):
        assert [step(x[None]).item(), policy.act([x]).item()] == pytest.approx([x / 4] * 2, abs=1e-6)


def test_the_c_file_lists_names_in_order_and_keeps_them_text():
    actions = spaces.Dict([("throttle", box(size=2)), ("brake */ #error\n??/", box())])
    run = keel.train(control(lambda: Anything(box(), actions), **PPO), quiet=True)
    text = keel.export(run, "p.c", quiet=True).read_text()
    assert re.findall(r"action\[(.*)\]: action\.(\w+)", text) == [("0 to 1", "throttle"), ("2 to 2", "brake")]


def test_a_file_that_disagrees_is_not_kept(monkeypatch):
    run = keel.train(control(Counter, **PPO), quiet=True)
    monkeypatch.setitem(c.ELEMENTWISE, "tanh", "1.01f * tanhf({0})")
    with pytest.raises(keel.UserError, match="differs from the policy"):
        keel.export(run, "out/p.c")
    assert not [*Path("out").iterdir()]


def test_the_command(command, monkeypatch):
    keel.train(control(Counter, **PPO), out="r", quiet=True)
    status, out, err = command("export", "r", "--to", "policy.txt", "--format", "c")
    assert (status, Path(out.strip()).name, "differs from the policy by at most" in err) == (0, "policy.txt", True)
    assert "exists already" in command("export", "r", "--to", "policy.txt", "--format", "c")[2]
    monkeypatch.setenv("CC", "no-such-cc")
    assert "needs a C compiler" in command("export", "r", "--to", "p.c")[2]
