from dataclasses import replace
from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Context, Engine, Kernels, Manifest, Model, Network, Settings, Skipped
from trtflow.graph.cached import content_hash
from trtflow.records.encryption import cipher_for
from trtflow.records.manifest import kernels_path, write_manifest
from trtflow.system import files, gpu, hashing


def precompile(
    engine: Engine, model: Model, network: Network | None, settings: Settings, context: Context
) -> Engine:
    """Compile the kernels that `trtflow.load` will need, and keep them beside the engine."""
    manifest, machine = engine.manifest, settings.machine
    backend = backends.create(manifest.backend, machine)
    if manifest.partition or not backend.compiles_at_load(manifest.library):
        raise Skipped("this engine has no kernels to keep")
    if (device := backend.device) is None:
        raise Skipped("there is no GPU")
    where = (device, backend.fingerprint())

    def manifest_with(path: Path) -> Manifest:
        return replace(manifest, kernels=Kernels(hashing.sha256(path), device.name))

    def make(folder: Path) -> Path:
        from trtflow.measure.compile_check import require_compiles
        from trtflow.measure.precompiling import compile_kernels
        from trtflow.runtime import kernels
        from trtflow.samples.cases import cases_for

        cases = cases_for(model, manifest.inputs, engine.profiles, settings.sampling, context)
        built_from = content_hash(network.path, context) if network else engine.sha256
        graph = (built_from, manifest.build, manifest.target_gpus, where)
        with gpu.working(device):
            require_compiles(engine, cases, machine, context)
            shipped, with_checks = compile_kernels(engine, graph, cases, machine, device, context)
        if shipped is None:
            raise Skipped("TensorRT gives out no kernels for this engine")
        path = folder / "kernels"
        if manifest.sealed and (cipher := cipher_for(settings.encryption)):
            cipher.encrypt(shipped, path)
        else:
            path.write_bytes(shipped)
        if with_checks and (home := machine.kernel_cache):
            kernels.write(kernels.engine_file(home, manifest_with(path), device), with_checks)
        return path

    compiled = context.cached((engine.sha256, engine.profiles, manifest.batching, where), make)
    files.copy(compiled, kernels_path(engine.path))
    engine = Engine(engine.path, manifest_with(compiled))
    write_manifest(engine)
    return engine
