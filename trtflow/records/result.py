"""What a run leaves in result.json."""

import math
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtflow.artifacts import (
    Batching,
    Benchmark,
    Conversion,
    Description,
    Difference,
    Explanation,
    Model,
    Optimization,
    Origin,
    Part,
    Profile,
    Status,
    Tensor,
    Validation,
)
from trtflow.flow.hooks import StageRecord
from trtflow.records.manifest import FORMAT, from_json, read_record, to_json, write_record
from trtflow.system.errors import TrtflowError

FILE, SWEEP_FILE = "result.json", "sweep.json"
DERIVED = "source/model.onnx"
"""Where a run keeps a graph that it derived from the user's model."""
EVIDENCE_GRAPH, EVIDENCE_SAMPLE = "evidence/graph.onnx", "evidence/sample.npz"
"""Where a failed validation keeps the graph that was built, and the call that was worst."""


@dataclass(frozen=True)
class Failure:
    stage: str
    message: str
    interrupted: bool = False
    transient: bool = False
    """Whether it may not recur, as with a kill or a full disk. A resumed sweep then tries again."""

    def __str__(self) -> str:
        return f"{self.stage}: {self.message}"


@dataclass(frozen=True)
class EngineFile:
    path: Path
    sha256: str
    bytes: int
    library: str
    precision: str


@dataclass(frozen=True)
class NetworkRecord:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: dict[str, int]


@dataclass(frozen=True)
class Tracked:
    """`model_uri` is the engine as an MLflow model; `source_uri` is the ONNX model."""

    run_id: str
    tracking_uri: str
    model_uri: str | None = None
    source_uri: str | None = None
    data_uri: str | None = None
    registered: str | None = None
    experiment_id: str | None = None

    @property
    def page(self) -> str:
        """What follows the server's address in a link to the run. Without the query, MLflow
        shows its pages for traces."""
        run = f"#/experiments/{self.experiment_id}/runs/{self.run_id}"
        return f"{run}?workflowType=machine_learning" if self.experiment_id else ""


@dataclass(frozen=True)
class Result:
    """A finished run. What did not happen is None."""

    folder: Path
    status: Status
    error: Failure | None = None
    stages: tuple[StageRecord, ...] = ()
    engine: EngineFile | None = None
    validation: Validation | None = None
    benchmark: Benchmark | None = None
    mlflow: Tracked | None = None
    model: Model | None = None
    data: Origin | None = None
    network: NetworkRecord | None = None
    profiles: tuple[Profile, ...] | None = None
    conversion: Conversion | None = None
    partition: tuple[Part, ...] | None = None
    batching: Batching | None = None
    optimization: Optimization | None = None
    encrypted: bool = False
    files: dict[str, str | None] = field(default_factory=dict)
    """The hash of each other file that a setting names; None for one that the run wrote to."""
    description: Description | None = None
    difference: Difference | None = None
    explanation: Explanation | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What the run chose for the user."""
    started: float = 0
    seconds: float = 0
    overrides: tuple[str, ...] = ()
    config: dict[str, Any] = field(default_factory=dict, repr=False)
    recipe: dict[str, Any] | None = field(default=None, repr=False)
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def command(self) -> str:
        return shlex.join(["python", "-m", "trtflow", *self.overrides])

    @property
    def is_trial(self) -> bool:
        return self.config.get("data_part") == "search"

    @property
    def objective(self) -> float:
        """What a sweeper minimizes: ms a call, or with objective=throughput, ms a sample.

        It is infinite unless the engine is verified and timed.
        """
        if self.error or self.status != "verified" or not self.benchmark:
            return math.inf
        point = self.benchmark.main
        samples = max(point.batch, 1) if self.config.get("objective") == "throughput" else 1
        return point.time.median / samples

    def write(self, folder: Path | None = None) -> None:
        record = {"format": FORMAT} | to_json(self)
        del record["folder"]
        if self.engine and self.engine.path.is_relative_to(self.folder):
            record["engine"]["path"] = self.engine.path.relative_to(self.folder).as_posix()
        write_record((folder or self.folder) / FILE, record)

    @classmethod
    def read(cls, folder: Path | str) -> "Result":
        """The result in a run's folder, wherever that has been moved."""
        folder = Path(folder).absolute()
        record = read_record(folder / FILE)
        record["folder"] = folder
        if record.get("engine"):
            record["engine"]["path"] = folder / record["engine"]["path"]
        return from_json(cls, record, folder / FILE)


class Results(list[Result]):
    """A sweep's results, in the order of its variants. `ok` is whether none failed."""

    def __init__(
        self,
        results: Iterable[Result],
        folder: Path,
        names: list[str],
        best: Result | None,
        mlflow: Tracked | None,
        *,
        ok: bool,
    ) -> None:
        super().__init__(results)
        self.folder, self.names, self.best, self.mlflow, self.ok = folder, names, best, mlflow, ok


class RunFailed(TrtflowError):
    """A run that failed; `result` holds everything that it did."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return str(self.result.error)
