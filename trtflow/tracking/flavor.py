"""The MLflow model flavor: what `mlflow.pyfunc.load_model` and `mlflow models serve` use."""

import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtflow.artifacts import Manifest, Tensor
from trtflow.system.errors import CannotRun, InputError, TrtflowError


def write_model(folder: Path, engine_name: str, manifest: Manifest, run_id: str) -> None:
    """Everything of an MLflow model but the engine and its manifest."""
    import mlflow
    from mlflow.models import Model

    from trtflow import __version__
    from trtflow.export import shipping

    python = platform.python_version()
    needs = [f"mlflow=={mlflow.__version__}", *shipping.requirements(manifest)]
    environments = {  # JSON is YAML too
        "python_env.yaml": {
            "python": python,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
        "conda.yaml": {
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": needs}],
        },
    }
    for name, content in environments.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    (folder / "requirements.txt").write_text("\n".join(needs) + "\n")
    shipping.copy_runtime(folder / "code")
    model = Model(artifact_path="model", run_id=run_id)
    model.add_flavor(
        "trtflow", engine=engine_name, library=str(manifest.library), trtflow_version=__version__
    )
    model.add_flavor(
        "python_function",
        loader_module=shipping.LOADER,
        data=engine_name,
        code="code",
        env={"virtualenv": "python_env.yaml", "conda": "conda.yaml"},
        python_version=python,
    )
    described = model.to_dict()
    # Written here, since MLflow's own signature classes import pandas, which takes half a second.
    described["signature"] = {
        "inputs": _schema(manifest.inputs),
        "outputs": _schema(manifest.outputs),
    }
    (folder / "MLmodel").write_text(json.dumps(described, indent=1, ensure_ascii=False), "utf-8")


def _schema(tensors: Sequence[Tensor]) -> str:
    specs = [
        {"name": t.name, "type": "tensor", "tensor-spec": {"dtype": t.dtype, "shape": t.shape}}
        for t in tensors
    ]
    return json.dumps(specs)


class _Predictor:
    def __init__(self, path: str) -> None:
        from trtflow.runtime.loading import load

        self.engine = load(path)

    def get_raw_model(self) -> Any:
        return self.engine

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            return self.engine(data)
        except (InputError, CannotRun) as error:
            raise _for_the_client(error) from None


def _for_the_client(error: TrtflowError) -> Exception:
    """MLflow's server hides the message of any error that is not its own."""
    from mlflow.exceptions import MlflowException

    both: Any = type(type(error).__name__, (MlflowException, type(error)), {})
    return both.invalid_parameter_value(str(error))


def _load_pyfunc(path: str) -> _Predictor:
    return _Predictor(path)
