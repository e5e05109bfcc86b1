"""Programs: functions that are traced once and then replayed, as machine code where that repays compiling them."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from keel.control.programs import native
from keel.control.programs.graphs import LARGE_PRODUCT, multiplications, to_graph
from keel.control.programs.tracing import trace
from keel.run.devices import cores
from keel.run.progress import Progress

# Seconds: what compiling saves on each operation of each call, and what it costs for a program and for each operation.
SAVING, FIXED_COST, COST = 3.5e-6, 10.0, 0.02
LEAST_SAVING = 0.25
MOST_METRICS = 16


class Program:
    """Calling it has the effect of calling `function`, which returns nothing or scalars to be averaged."""

    def __init__(self, function: Callable[[], Mapping[str, Tensor] | None], generator: torch.Generator) -> None:
        self._totals, self._calls, self._names = torch.zeros(MOST_METRICS, device=generator.device), 0, list[str]()

        def metered() -> None:
            if metrics := function():
                self._names = [*metrics]
                values = torch.stack([value.detach() for value in metrics.values()])
                self._totals += torch.nn.functional.pad(values, (0, MOST_METRICS - len(values)))

        self._trace = trace(metered)
        self._noise = [partial(fill, generator=generator) for fill in self._trace.noise]
        graph = to_graph(self._trace, compiling=False)
        self._run: Callable[[], object] = partial(graph.module.forward, *graph.inputs)
        self.operations = len(graph.module.graph.nodes) - len(graph.inputs)
        self.large = any(multiplications(call) >= LARGE_PRODUCT for call in self._trace.calls)
        self.compiled = False

    def __call__(self) -> None:
        for fill in self._noise:
            fill()
        self._run()
        self._calls += 1

    def library(self) -> native.Library:
        return native.Library(to_graph(self._trace, compiling=True))

    def use(self, library: native.Library) -> None:
        self._run, self.compiled = library.load(), True

    def metrics(self) -> dict[str, float]:
        """The means since the last time."""
        means = (self._totals / self._calls).tolist() if self._calls else []
        self._totals.zero_()
        self._calls = 0
        return dict(zip(self._names, means, strict=False))


class Programs:
    """A stage's programs. What is compiled depends on the recipe and never on the cache, so that reruns agree."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._calls: dict[Program, float] = {}

    def add(self, function: Callable[[], Mapping[str, Tensor] | None], calls: float) -> Program:
        """`calls` is about how often the stage will call it."""
        program = Program(function, self._generator)
        self._calls[program] = calls
        return program

    @contextmanager
    def running(self, compile: bool | None, progress: Progress) -> Iterator[None]:
        """Choose the number of threads, and compile. Small products are fastest on one thread."""
        threads = torch.get_num_threads()
        torch.set_num_threads(threads if any(program.large for program in self._calls) else 1)
        try:
            self._compile(self._chosen(compile), progress)
            yield
        finally:
            torch.set_num_threads(threads)

    def _chosen(self, compile: bool | None) -> list[Program]:
        """They compile side by side, so the largest sets the cost. It must be repaid by the second such run."""
        savings = {program: calls * program.operations * SAVING for program, calls in self._calls.items() if calls}
        cost = FIXED_COST + COST * max((program.operations for program in savings), default=0)
        wanted = 2 * sum(savings.values()) > cost if compile is None else compile
        on_cpu = self._generator.device.type == "cpu"
        return [program for program in savings if wanted and on_cpu and (compile or savings[program] > LEAST_SAVING)]

    def _compile(self, programs: list[Program], progress: Progress) -> None:
        libraries = [program.library() for program in programs]
        missing = [library for library in libraries if not library.path.exists()]
        if missing and not native.has_compiler():
            progress.note("There is no C++ compiler. With g++ or clang++ installed, this run would be faster.")
            return
        if missing:
            progress.note("Compiling, which later runs of the same shape will skip.")
        try:
            with ThreadPoolExecutor(cores()) as pool:
                [*pool.map(native.Library.build, missing)]
            for program, library in zip(programs, libraries, strict=True):
                program.use(library)
        except RuntimeError as error:
            progress.note(f"Going on without compiling, which failed. {str(error).splitlines()[0]}")

    def metrics(self) -> dict[str, float]:
        return {name: value for program in self._calls for name, value in program.metrics().items()}

    @property
    def compiled(self) -> bool:
        return any(program.compiled for program in self._calls)
