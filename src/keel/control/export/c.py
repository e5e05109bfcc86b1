"""A policy as one C99 file that needs only <math.h>, and no heap. Each traced operation becomes a nest of loops."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import fill
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keel.control.policy import Policy
from keel.control.programs.tracing import Call, memory_of, trace, whole
from keel.errors import UserError

# Written so that a NaN passes through, as it does in torch.
ELEMENTWISE = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **{"eq": "{0} == {1}", "gt": "{0} > {1}", "where": "{0} ? {1} : {2}"},
    **{"maximum": "{0} < {1} ? {1} : {0}", "minimum": "{0} > {1} ? {1} : {0}"},
    **{"clamp": "{0} < {1} ? {1} : {0} > {2} ? {2} : {0}", "relu": "{0} < 0 ? 0 : {0}"},
    **{"elu": "{0} > 0 ? {0} : expm1f({0})", "sigmoid": "1 / (1 + expf(-{0}))", "tanh": "tanhf({0})"},
    **{"exp": "expf({0})", "sin": "sinf({0})", "round": "rintf({0})", "clone": "{0}", "_to_copy": "{0}"},
}
CHECKER = """
#include <stdio.h>
int main(void) {{
    static float observation[{observations}], memory[{memory} + 1], action[{actions}];
    while (fread(observation, sizeof(float), {observations}, stdin) == {observations}
           && fread(memory, sizeof(float), {memory}, stdin) == {memory}) {{
        {name}_act(observation, {argument}action);
        fwrite(action, sizeof(float), {actions}, stdout);
        fwrite(memory, sizeof(float), {memory}, stdout);
    }}
    return 0;
}}
"""


def literal(value: float) -> str:
    return f"{np.float32(value)!s}f".replace("inff", "INFINITY")


def identifier(name: str) -> str:
    return re.sub(r"^(?![A-Za-z])", "policy_", re.sub(r"\W", "_", name, flags=re.ASCII))


class Source:
    """The body of a function. A tensor is an array and strides into it, so a view costs nothing."""

    def __init__(self, prefix: str, arguments: dict[str, Tensor], sums: str) -> None:
        self._sums = sums
        self._prefix, self._arrays = prefix, {memory_of(tensor): name for name, tensor in arguments.items()}
        self.constants: list[str] = []
        self.lines: list[str] = []
        self.floats = 0

    def at(self, tensor: Any, indices: Sequence[str]) -> str:
        """An element, broadcast from the right."""
        if not isinstance(tensor, Tensor):
            return literal(tensor)
        if memory_of(tensor) not in self._arrays:
            name = self._arrays[memory_of(tensor)] = f"{self._prefix}_w{len(self.constants)}"
            values = [literal(value) for value in whole(tensor).tolist()]
            body = fill(", ".join(values), 120, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
            self.constants.append(f"static const float {name}[{len(values)}] = {{\n{body}\n}};")
        axes = zip(indices[len(indices) - tensor.ndim :], tensor.shape, tensor.stride(), strict=True)
        terms = [index if stride == 1 else f"{index} * {stride}" for index, size, stride in axes if size > 1 and stride]
        terms += [str(tensor.storage_offset())] if tensor.storage_offset() or not terms else []
        return f"{self._arrays[memory_of(tensor)]}[{' + '.join(terms)}]"

    def loops(self, sizes: Sequence[int], letter: str = "i") -> tuple[list[str], str]:
        """Indices, and the heads of the loops over them."""
        indices = [f"{letter}{axis}" if size > 1 else "0" for axis, size in enumerate(sizes)]
        heads = [
            f"for (long {i} = 0; {i} < {size}; {i}++) " for i, size in zip(indices, sizes, strict=True) if size > 1
        ]
        return indices, "".join(heads)

    def copy(self, target: Tensor, source: Tensor) -> None:
        i, heads = self.loops(target.shape)
        self.lines.append(f"{heads}{self.at(target, i)} = {self.at(source, i)};")

    def add(self, call: Call) -> None:
        out, name, args = call.result, call.operation.overloadpacket.__name__, call.args
        if not isinstance(out, Tensor) or memory_of(out) in self._arrays:
            return
        array = self._arrays[memory_of(out)] = f"t{len(self._arrays)}"
        self.lines.append(f"float {array}[{whole(out).numel()}];")
        self.floats += whole(out).numel()
        i, heads = self.loops(out.shape)
        if name in ELEMENTWISE:
            operands = [self.at(operand, i) for operand in args]
            self.lines.append(f"{heads}{self.at(out, i)} = {ELEMENTWISE[name].format(*operands)};")
        elif name == "cat":
            for part, place in zip(args[0], out.split([part.shape[args[1]] for part in args[0]], args[1]), strict=True):
                self.copy(place, part)
        elif name == "argmax":
            score, best = (self.at(args[0], [*i[:-1], index]) for index in ("k", "best"))
            search = f"for (long k = 1; k < {args[0].shape[-1]}; k++) if ({score} > {best}) best = k;"
            self._block(heads, "long best = 0;", search, f"{self.at(out, i)} = (float)best;")
        elif name == "addmm":
            k, inner = self.loops(args[1].shape[1:], "k")
            product = f"{self.at(args[1], [i[0], *k])} * {self.at(args[2], [*k, i[1]])}"
            self._sum(heads, inner, product, self.at(args[0], i), self.at(out, i))
        elif name == "convolution":
            image, weight, bias, strides = args[:4]
            k, inner = self.loops(weight.shape[1:], "k")
            pixel = [i[0], k[0], *(f"({i[2 + axis]} * {strides[axis]} + {k[1 + axis]})" for axis in (0, 1))]
            product = f"{self.at(image, pixel)} * {self.at(weight, [i[1], *k])}"
            self._sum(heads, inner, product, self.at(bias, [i[1]]), self.at(out, i))
        else:
            raise UserError(f"the C export has no form of {call.operation}. Use --format onnx.")

    def _sum(self, heads: str, inner: str, product: str, bias: str, target: str) -> None:
        self._block(
            heads,
            f"{self._sums} sum = 0;",
            f"{inner}sum += ({self._sums}){product};",
            f"{target} = (float)(sum + {bias});",
        )

    def _block(self, heads: str, *lines: str) -> None:
        self.lines += [f"{heads}{{", *(f"    {line}" for line in lines), "}"]


def write(policy: Policy, path: Path, name: str, wide: bool) -> None:
    name, sizes = identifier(name), {"observation": policy.source.size, "action": policy.blueprint.actions.size}
    sizes |= {"memory": policy.memory_size} if policy.memory_size else {}
    arguments, results = {key: torch.zeros(1, size) for key, size in sizes.items()}, list[Tensor]()
    memory = arguments.get("memory", torch.zeros(1, 0))
    source, narrow = Source(name, arguments, "double" if wide else "float"), policy.widened(False)
    for call in trace(lambda: results.extend(narrow(arguments["observation"], memory))).calls:
        source.add(call)
    for key, result in zip(("action", "memory"), results, strict=True):
        if key in arguments:
            source.copy(arguments[key], result)
    notes = [
        f"A policy trained by keel. It keeps no state of its own, and needs about {4 * source.floats} bytes of stack."
    ]
    for layout in (policy.source, policy.blueprint.actions):
        notes += [f"{layout.role}[{f.start} to {f.columns.stop - 1}]: {layout.described(f)}" for f in layout.fields]
    notes += ["memory: fill it with zeros at the start of each episode."] if policy.memory_size else []
    # A key of the user's must not be able to end the comment, or to form a trigraph.
    comment = [re.sub(r"[*?]", "_", json.dumps(note)[1:-1]) for note in notes]
    parameters = f"const float *observation, {'float *memory, ' if policy.memory_size else ''}float *action"
    lines = [
        *("/*", *(f" * {line}" for line in comment), " */", "#include <math.h>", ""),
        *(f"#define {name.upper()}_{key.upper()}_SIZE {size}" for key, size in sizes.items()),
        *("", *source.constants, "", f"void {name}_act({parameters}) {{"),
        *(f"    {line}" for line in ["(void)observation;", *source.lines]),
        "}\n",
    ]
    path.write_text("\n".join(lines), "ascii")


def run(
    policy: Policy, path: Path, name: str, observations: np.ndarray, memory: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if not (compiler := shutil.which(os.environ.get("CC") or "cc")):
        raise UserError("checking the C file needs a C compiler. Install gcc or clang, or name one in CC.")
    actions, argument = policy.blueprint.actions.size, "memory, " if policy.memory_size else ""
    sizes = {"observations": policy.source.size, "memory": policy.memory_size, "actions": actions}
    checker = CHECKER.format(name=identifier(name), argument=argument, **sizes)
    with TemporaryDirectory() as folder:
        source, program = Path(folder, "check.c"), Path(folder, "check")
        source.write_text(path.read_text("ascii") + checker, "ascii")
        try:
            build = [compiler, "-std=c99", "-O1", str(source), "-o", str(program), "-lm"]
            subprocess.run(build, check=True, capture_output=True)
            rows = np.concatenate([observations, memory], 1).tobytes()
            output = subprocess.run([program], input=rows, check=True, capture_output=True).stdout
        except (subprocess.CalledProcessError, OSError) as error:
            detail = getattr(error, "stderr", b"").decode(errors="replace")[:500]
            raise UserError(f"the C file could not be built and run here with {compiler}. {detail or error}") from None
    results = np.frombuffer(output, np.float32).reshape(len(observations), -1)
    return results[:, :actions], results[:, actions:]
