from dataclasses import replace
from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Context, Engine, Kernels, Model, Settings, Skipped
from trtflow.records.encryption import cipher_for
from trtflow.records.manifest import kernels_path, write_manifest
from trtflow.system import files, gpu


def precompile(engine: Engine, model: Model, settings: Settings, context: Context) -> Engine:
    """Compile the kernels that `trtflow.load` will need, and keep them beside the engine."""
    manifest = engine.manifest
    backend = backends.create(manifest.backend, settings.machine)
    if manifest.partition or not backend.compiles_at_load(manifest.library):
        raise Skipped("this engine has no kernels to keep")
    if context.data_part == "search":
        raise Skipped("a tuning trial is not shipped")
    if (device := backend.device) is None:
        raise Skipped("there is no GPU")

    def make(folder: Path) -> Path:
        from trtflow.measure.compile_check import require_compiles
        from trtflow.measure.precompiling import compile_kernels
        from trtflow.samples.cases import cases_for

        cases = cases_for(model, manifest.inputs, engine.profiles, settings.sampling, context)
        with gpu.working(device):
            require_compiles(engine, cases, settings.machine, context)
            kernels = compile_kernels(engine, cases, settings.machine, device, context)
        if kernels is None:
            raise Skipped("TensorRT gives out no kernels for this engine")
        if manifest.sealed and (cipher := cipher_for(settings.encryption)):
            cipher.encrypt(kernels, folder / "kernels")
        else:
            (folder / "kernels").write_bytes(kernels)
        return folder / "kernels"

    key = (engine.sha256, engine.profiles, manifest.batching, device, backend.fingerprint())
    compiled = context.cached(key, make)
    files.copy(compiled, kernels_path(engine.path))
    record = Kernels(files.sha256(compiled), device.name)
    engine = Engine(engine.path, replace(manifest, kernels=record))
    write_manifest(engine)
    return engine
