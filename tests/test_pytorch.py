"""PyTorch models. Each worker takes seconds to import torch, so each test asks several things."""

import dataclasses
import functools
import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_files import photo, samples_of

import graphs
import trtflow
from conftest import QUICK, RIGHT, refused, run, statuses
from trtflow.config.settings import PyTorch
from trtflow.samples.files import processors
from trtflow.system import extras

torch = pytest.importorskip("torch")
saved = importlib.import_module("trtflow.sources.pytorch.saved")
modules = importlib.import_module("trtflow.sources.pytorch.modules")
copying = importlib.import_module("trtflow.sources.pytorch.copying")
CPU = "backend=onnxruntime"
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *["the", "cat", "dog", "sat", "ran", "far", "on", "a", "mat"],
]
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


@pytest.fixture
def transformers():
    torch.manual_seed(0)
    return pytest.importorskip("transformers")


@pytest.fixture
def in_this_process(monkeypatch):
    """The worker's functions, called where torch is loaded already."""

    def call(_, name, *arguments):
        module, _, function = f"trtflow.{name}".rpartition(".")
        return getattr(importlib.import_module(module), function)(*arguments)

    monkeypatch.setattr(extras.ExtrasWorker, "call", call)
    yield
    importlib.import_module("trtflow.sources.pytorch.loading")._program.cache_clear()


def bert(transformers, kind="BertModel", folder="bert", **options):
    config = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=24, initializer_range=0.3, **SMALL, **options
    )
    model = getattr(transformers, kind)(config).eval()
    model.save_pretrained(folder)
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)})
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def test_a_sentence_embedder_and_a_file_of_sentences(transformers, made_store, monkeypatch, work):
    library = pytest.importorskip("sentence_transformers")
    bert(transformers)
    embedder = library.SentenceTransformer("bert", device="cpu")
    embedder.save("embedder")
    sentences = ["the cat sat", "a dog ran far", "the mat " * 30, "on a mat", "the dog"]
    Path("s.txt").write_text("\n".join(sentences))
    words = ["model=embedder", "data=s.txt", CPU]
    made_store("outputs/mlflow.db")
    result = run(*words, "tracking.enabled=true")
    assert result.status == "verified" and result.warnings == (
        "data: 1 of 5 texts were cut to 24 tokens.",
    )
    assert "'+dims.batch=[1,8,32]' '+dims.sequence=[2,8,24]'" in result.notes[0]
    with trtflow.load(result.folder) as engine:
        tokens = embedder.tokenizer(sentences, padding=True, truncation=True, return_tensors="np")
        got = engine(dict(tokens))["sentence_embedding"]
    np.testing.assert_allclose(got, embedder.encode(sentences), atol=1e-4)

    # From here on, PyTorch is not needed again.
    monkeypatch.setattr(extras.ExtrasWorker, "call", None)
    assert statuses(run(*words))["parse"] == "cached"
    tuned = run("pipeline=tune", *words, "tune.precisions=[fp32]", *QUICK)
    assert tuned.status == "verified" and tuned.recipe["model"] == "embedder"
    assert run(f"config={tuned.folder / 'winner.yaml'}", *QUICK).status == "verified"
    Path("embedder/model.safetensors").unlink()
    for engine in (shutil.copytree(result.folder, work / "copy"), f"runs:/{result.mlflow.run_id}"):
        checked = run("pipeline=verify", f"engine={engine}", "~stages.benchmark")
        assert checked.status == "verified" and checked.model.uri == str(work / "embedder")


@pytest.mark.slow
def test_pairs_are_tokenized_as_the_tokenizer_would(transformers, in_this_process):
    labels = {0: "no", 1: "also", 2: "yes"}
    _, tokenizer = bert(transformers, "BertForSequenceClassification", id2label=labels)
    Path("p.csv").write_text(f"query;passage;label\nthe cat;{'a mat ' * 9};yes\ndog;ran;no\n")
    words = ["model=bert", "data=p.csv", "+dims.sequence=[10,10,12]", "+dims.batch=2"]
    result, seen = samples_of(*words, "precision=fp16")
    for line, pair, length in ((2, ("the cat", "a mat " * 9), 12), (3, ("dog", "ran"), 10)):
        right = tokenizer(*pair, truncation=True, padding="max_length", max_length=length)
        assert {name: seen[f"line {line} of p.csv"][name].tolist() for name in right} == dict(right)
    assert [each["labels"] for each in seen.values()] == [0, 2]
    assert result.status == RIGHT and not result.notes
    assert run("pipeline=reproduce", f"run={result.folder}", "reproduce.allow_code=true").metrics[
        "identical"
    ]
    Path("q.csv").write_text("text,label\ncat,good\ndog,bad\nmat,ugly\n")
    scored = ["model=bert", "data=q.csv", "validate.score=accuracy"]
    assert "bad, good, ugly. Its classes are no, also, yes" in refused(*scored)
    Path("q.csv").write_text("text,label\ncat,1.0\ndog,\n")
    assert "line 3 of q.csv has no label" in refused(*scored)
    assert "+dims.sequence" in refused("model=bert", "+dims.batch=1")
    assert "Narrow the range" in refused("model=bert", "+dims.batch=1", "+dims.sequence=[2,8,25]")


def test_an_image_classifier_with_its_processor(transformers, in_this_process):
    config = transformers.ViTConfig(image_size=8, patch_size=4, initializer_range=0.3, **SMALL)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained("vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    Path("vit/preprocessor_config.json").write_text(
        json.dumps(settings | {"image_mean": [0.4] * 3})
    )
    images = [photo(f"photos/{n}.png", n, (20, 12 + n)) for n in range(3)]
    processor = transformers.AutoImageProcessor.from_pretrained("vit")
    x = processor(images, return_tensors="pt")["pixel_values"]
    words = ["model=vit", "data=photos", CPU, "+dims.batch=[1,2,4]"]
    _, seen = samples_of(*words)
    np.testing.assert_array_equal([each["pixel_values"] for each in seen.values()], x)
    result, seen = samples_of(*words, "preprocess.in_engine=true")
    with trtflow.load(result.folder) as engine, torch.no_grad():
        got = engine(np.stack([each["pixel_values"] for each in seen.values()]))["logits"]
        np.testing.assert_allclose(got, model(x).logits, atol=1e-4)
        assert (
            engine.inputs[0].dtype == "uint8" and engine.manifest.preprocessing.mean == (0.4,) * 3
        )
    Path("s.txt").write_text("a text")
    assert "takes images" in refused("model=vit", "data=s.txt")


def whisper(transformers):
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        vocab_size=40,
        d_model=16,
        max_source_positions=50,
        init_std=0.5,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def test_sounds_are_cut_and_padded_to_the_range(transformers, in_this_process):
    soundfile = pytest.importorskip("soundfile")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained("processor")
    Path("sounds").mkdir()
    for name, count in (("click", 100), ("word", 8000), ("talk", 31 * 16000)):
        soundfile.write(f"sounds/{name}.wav", np.full(count, 0.5), 16000)
    model = graphs.write("(float[batch,time] x) => (float[batch,time] y) { y = Neg(x) }")
    words = [model, "data=sounds", "preprocess.from=processor", CPU, "+dims.batch=1"]
    for most in (9000, 10000):  # neither range cuts it, so it is decoded once
        run(*words, "data=sounds/word.wav", f"+dims.time=[4000,8000,{most}]")
    assert len(list(Path().glob("**/entries/**/0.npz"))) == 1
    assert "[1600,8000,480000]" in refused(*words)
    result, seen = samples_of(*words, "+dims.time=8000")
    assert [each["x"].sum() for each in seen.values()] == [50, 4000, 4000]
    assert result.warnings == (
        "data: 1 of 3 sounds were cut to 0.5 seconds."
        " 1 sounds were padded with silence to 0.5 seconds.",
    )


def test_features_and_their_mask_share_a_length(transformers):
    transformers.SeamlessM4TFeatureExtractor().save_pretrained("processor")
    found = processors.examine(Path("processor").absolute(), "", "sound", False)
    assert [each.dims[1] for each in found.gives] == ["frames", "frames"]


def test_sounds_at_any_rate_for_an_encoder(transformers, in_this_process):
    soundfile = pytest.importorskip("soundfile")
    whisper(transformers).save_pretrained("whisper")
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained("whisper")
    Path("sounds").mkdir()
    for name, rate, channels, seconds in (("a.wav", 16000, 1, 1), ("b.FLAC", 44100, 2, 2)):
        tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)
        soundfile.write(f"sounds/{name}", np.stack([tone] * channels, 1), rate)
    result, seen = samples_of("model=whisper", "data=sounds", CPU, "+dims.batch=2")
    one, other = (each["input_features"][:, 5:-5] for each in seen.values())
    np.testing.assert_allclose(one, other, atol=0.03)
    assert result.status == "verified" and "its encoder" in result.notes[0]
    assert result.warnings == ("data: 1 of 2 sounds were cut to 1 seconds.",)
    Path("sounds/c.wav").write_text("not a sound")
    assert "c.wav is damaged" in refused("model=whisper", "data=sounds", "+dims.batch=2")


@pytest.mark.slow
def test_no_code_runs_and_nothing_is_unpickled_unasked(transformers, in_this_process, work):
    model, _ = bert(transformers)
    words = ["model=bert", "pipeline=inspect"]
    config = json.loads(Path("bert/config.json").read_text())
    Path("bert/own.py").write_text(f"open({str(work / 'ran')!r}, 'w')")
    coded = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    Path("bert/config.json").write_text(json.dumps(config | coded | {"architectures": ["M"]}))
    assert "pytorch.trust_remote_code=true" in refused(*words) and not Path("ran").exists()
    Path("bert/config.json").write_text(json.dumps(config))
    head = "pytorch.model_class=AutoModelForTokenClassification"
    assert "classifier.bias" in refused(*words, head)
    Path("bert/model.safetensors").unlink()
    torch.save(model.state_dict(), "bert/pytorch_model.bin")
    assert "pytorch.allow_pickle=true" in refused(*words)
    assert "module.function" in refused("model=bert/pytorch_model.bin")
    outputs = run(*words, "pytorch.allow_pickle=true").description.outputs
    assert [each.spelled for each in outputs] == ["[batch, sequence, 16]", "[batch, 16]"]


NET = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 4)
    def forward(self, x):
        return {}
def make():
    return Net(), torch.randn(1, 4)
"""


def function(name, body):
    Path(f"{name}.py").write_text(NET.format(body))
    return f"model={name}.make"


@pytest.mark.parametrize(
    ("body", "said", "holds"),
    [
        ("self.fc(x).view(1, 4)", 'baked batch=1 into "x"', "+dims.batch=1"),
        ("self.fc(x) if x.shape[0] > 4 else x * 2", "assumed: batch <= 4", "+dims.batch=[1,2,4]"),
        ("self.fc(x) if x.shape[0] == 16 else x * 2", "at x:16x4", "+dims.batch=[1,8,15]"),
        ("self.fc(x) if x.shape[0] == 1 else x * 2", "at x:1x4 (min", "+dims.batch=[2,8,32]"),
    ],
)
def test_what_tracing_lost_fails_by_name(body, said, holds, in_this_process):
    assert said in refused(function("net", body), CPU, "+dims.batch=[1,8,32]")
    assert run("model=net.make", CPU, holds).status == "verified"


def test_a_branch_on_values_is_refused_with_its_line(in_this_process):
    said = refused(function("net", "self.fc(x) if x.sum() > 0 else x"), "+dims.batch=1")
    assert "torch.where" in said and "net.py:8" in said


@pytest.mark.slow
def test_a_functions_export_is_cached_by_what_it_builds_and_a_record_runs_no_code(in_this_process):
    first = run(function("one", "self.fc(x)"), CPU, "+dims.batch=2")
    assert statuses(run(function("two", "self.fc(x)"), CPU, "+dims.batch=2"))["parse"] == "cached"
    assert run(function("three", "-self.fc(x)"), CPU, "+dims.batch=2").model != first.model
    shutil.rmtree(first.folder / "source")
    words = ["pipeline=verify", f"engine={first.folder}", "~stages.benchmark"]
    assert "model=one.make" in refused(*words)
    assert run(*words, "model=one.make").status == "verified"


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)

    def forward(self, x, extra, scale=1.0, verbose=False):
        y = self.norm(self.fc(x)) * scale
        return {"y": y, "parts": (y + extra[0], None, extra[1].sum(-1))}


def test_a_saved_program(in_this_process):
    batch = torch.export.Dim("rows")
    examples = (torch.randn(3, 4), [torch.randn(3, 4), torch.randn(3, 5)])
    shapes = ({0: batch}, [{0: batch}, {0: batch}])
    torch.export.save(
        torch.export.export(Pair().eval(), examples, dynamic_shapes=shapes), "net.pt2"
    )
    result = run("model=net.pt2", "+dims.batch=[1,2,8]", "precision=fp16")
    assert result.status == RIGHT
    assert [each.name for each in result.model.outputs] == ["y", "parts_0", "parts_2"]
    Path("cut.pt2").write_bytes(Path("net.pt2").read_bytes()[:500])
    assert "torch.export.save" in refused("model=cut.pt2")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    return request.param


def compiled(module, examples, device, *words, **options):
    words = ["tracking.enabled=false", "~stages.benchmark", *[CPU] * (device == "cpu"), *words]
    return trtflow.compile(module, examples, words, quiet=True, **options)


def test_a_compiled_module_is_called_like_the_original_which_stays_as_it_was(device):
    def inputs(rows):
        return torch.randn(rows, 4, device=device), list(torch.randn(2, rows, 4, device=device))

    module = Pair().to(device).train()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    fast = compiled(module, (*inputs(1), 2.0), device)
    fast.double().train()
    assert module.norm.training and module.fc.weight.requires_grad
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    x, extra = inputs(7)
    right = module.eval()(x, extra, 2.0)
    for got in (fast(x, extra, 2.0), fast(scale=2.0, extra=extra, x=x, verbose=True)):
        torch.testing.assert_close(got, right, rtol=0.01, atol=0.01)
        assert isinstance(got["parts"], tuple)
    for call in (
        lambda: fast(x, extra),
        lambda: fast(x, extra, 3.0),
        lambda: fast(x, extra[:1], 2.0),
    ):
        with pytest.raises(ValueError, match="Compile it with"):
            call()
    with pytest.raises(ValueError, match="outside the engine's range"):
        fast(*inputs(33), 2.0)


@pytest.mark.slow
def test_named_axes_and_half_weights(transformers, device):
    model = bert(transformers)[0].to(device).half()
    ids = torch.randint(len(WORDS), (3, 9), device=device)
    axes = {"input_ids": ["batch", "sequence"]}
    fast = compiled(model, {"input_ids": ids[:1, :5]}, device, "+dims.sequence=[2,8,16]", axes=axes)
    got, right = fast(ids), model(ids)
    assert type(got) is type(right) and fast.result.engine.precision == "fp16"
    torch.testing.assert_close(dict(got), dict(right), rtol=0.03, atol=0.03)
    assert isinstance(fast(ids, return_dict=False), tuple)
    with pytest.raises(ValueError, match="reads attention_mask"):
        fast(ids, attention_mask=torch.ones_like(ids))


@pytest.mark.slow
def test_generate_runs_on_a_compiled_encoder(transformers, device):
    model, x = whisper(transformers).to(device), torch.randn(2, 80, 100, device=device)
    right = model.generate(x, max_new_tokens=5)
    encoder = model.model.encoder = compiled(
        model.model.encoder, x[:1], device, "+dims.batch=[1,1,2]"
    )
    assert torch.equal(model.generate(x, max_new_tokens=5), right)
    unread = torch.ones(2, 100, device=device)  # as transformers' pipeline passes it
    assert torch.equal(model.generate(x, attention_mask=unread, max_new_tokens=5), right)
    encoder.engine.close()
    with pytest.raises(trtflow.TrtflowError, match="closed"):
        model.generate(x, max_new_tokens=5)


def test_without_torch_the_install_command_is_given(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "torch" else find(n, *a)
    )
    assert "pip install '.[torch]'" in refused("model=hf://owner/repo")


@dataclasses.dataclass
class Found:
    y: object
    count: int


class Clamped(torch.nn.Module):
    def forward(self, x, top=None):
        return Found(x * 2 if top is None else (x * 2).clamp(max=top), 3)


def test_a_dataclass_comes_back_and_an_argument_that_only_seems_idle_is_refused():
    x = torch.rand(2, 4)
    fast = compiled(Clamped(), x, "cpu")
    assert type(fast(x)) is Found and fast(x).count == 3 and torch.equal(fast(x).y, x * 2)
    with pytest.raises(ValueError, match="top=5"):
        fast(x, top=5.0)


def test_a_model_with_dropout_or_state_is_refused_as_such():
    for layer in (torch.nn.Dropout(), torch.nn.BatchNorm1d(4)):
        torch.export.save(torch.export.export(layer.train(), (torch.rand(8, 4),)), "net.pt2")
        with pytest.raises(trtflow.TrtflowError, match=r"\.eval\(\)"):
            saved.program_of(Path("net.pt2")).export(Path.cwd())


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(8, 8, batch_first=True)
        layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.encoder = torch.nn.TransformerEncoder(layer, 1)

    def forward(self, x, padding_mask):
        return self.encoder(self.gru(x)[0], src_key_padding_mask=padding_mask)


@pytest.mark.slow
def test_pytorchs_own_sequence_layers_take_any_length():
    def inputs(rows, length):
        return torch.randn(rows, length, 8), torch.arange(length).repeat(rows, 1) > 2

    module, axes = Mixed().eval(), dict.fromkeys(("x", "padding_mask"), ("batch", "sequence"))
    fast = compiled(module, inputs(2, 5), "cpu", "+dims.sequence=[2,5,9]", axes=axes)
    given = inputs(3, 7)
    torch.testing.assert_close(fast(*given), module(*given), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_t5s_encoder_and_a_weight_that_only_training_uses(transformers, in_this_process):
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=4
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained("t5")
    assert run("model=t5", CPU, "+dims.batch=2", "+dims.sequence=[2,5,9]").status == "verified"
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SMALL)
    model = transformers.ViTForMaskedImageModeling(config)
    weights = {name: each for name, each in model.state_dict().items() if "mask_token" not in name}
    model.save_pretrained("vit", state_dict=weights)
    assert run("model=vit", CPU, "+dims.batch=2").status == "verified"


def test_a_module_that_lives_on_another_device_is_copied_whole_to_the_cpu():
    class Placed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.device, self.grids = torch.device("meta"), {"a": [torch.ones(4).half()]}

        def forward(self, x):
            return x + self.grids["a"][0] + torch.arange(4, device=self.device) + torch.ones(4)

    module, x = Placed(), torch.randn(2, 4)
    assert copying.inference_copy(module).grids["a"][0].dtype == torch.float32
    with torch.device("meta"):
        fast = trtflow.compile(module, x, [CPU, "~stages.benchmark"], quiet=True)
    torch.testing.assert_close(fast(x), x + 2 + torch.arange(4))


def test_an_encoder_is_exported_without_the_pooler_that_its_weights_lack(transformers):
    encoder = transformers.ViTModel(
        transformers.ViTConfig(image_size=8, patch_size=4, **SMALL), add_pooling_layer=False
    )
    config = transformers.BertConfig(
        vocab_size=9, is_decoder=True, add_cross_attention=True, **SMALL
    )
    decoder = transformers.BertLMHeadModel(config)
    transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).save_pretrained("ocr")
    pretrained = importlib.import_module("trtflow.sources.pytorch.pretrained")
    program = pretrained.program_of(Path("ocr"), PyTorch(), ())
    assert list(program.example_outputs) == ["last_hidden_state"]


def test_len_and_assignment_under_a_mask_are_traced_for_any_batch(in_this_process):
    body = "(y := self.fc(x), y.__setitem__(x > 0, 0))[0].view(len(x), 2, 2)"
    result = run(function("net", body), CPU, "+dims.batch=[1,2,5]")
    assert result.status == "verified" and "NonZero" not in result.network.operators


@pytest.mark.slow
def test_an_embedders_default_prompt_and_width_are_those_of_encode(transformers, in_this_process):
    library = pytest.importorskip("sentence_transformers")
    bert(transformers)
    prompts = {"prompts": {"query": "far on "}, "default_prompt_name": "query"}
    embedder = library.SentenceTransformer("bert", device="cpu", truncate_dim=8, **prompts)
    embedder.set_pooling_include_prompt(False)
    embedder.save("embedder")
    Path("s.txt").write_text("the cat sat\na dog")
    result, seen = samples_of("model=embedder", "data=s.txt", CPU, "+dims.batch=1")
    assert '"far on "' in str(result.notes)
    with trtflow.load(result.folder) as engine:
        sample = seen["line 1 of s.txt"]
        got = engine({t.name: sample[t.name][None] for t in engine.inputs})["sentence_embedding"]
    np.testing.assert_allclose(got, embedder.encode(["the cat sat"]), atol=1e-4)


@pytest.mark.slow
def test_the_samples_choose_a_tower_and_padding_is_not_compared(transformers, in_this_process):
    _, tokenizer = bert(transformers, folder="clip")
    text = {"vocab_size": len(WORDS), "max_position_embeddings": 12, "eos_token_id": 3, **SMALL}
    config = transformers.CLIPConfig(
        text_config=text, vision_config={"image_size": 8, "patch_size": 4, **SMALL}
    )
    transformers.CLIPModel(config).save_pretrained("clip")
    Path("clip/preprocessor_config.json").write_text('{"size": 8}')
    Path("s.txt").write_text("the cat sat\na dog")
    result = run("model=clip", "data=s.txt", CPU, "+dims.batch=2")
    assert [each.name for each in result.model.outputs] == ["text_features"]

    config = transformers.Qwen2Config(vocab_size=len(WORDS), num_key_value_heads=1, **SMALL)
    transformers.Qwen2Model(config).save_pretrained("left")
    tokenizer.save_pretrained("left")
    settings = Path("left/tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"padding_side": "left"}))
    words = ["model=left", "data=s.txt", "+dims.batch=2", "+dims.sequence=8", CPU]
    assert run(*words).status == "verified"


@pytest.mark.slow
def test_a_module_that_branches_with_torch_cond_compiles():
    class Branching(torch.nn.Module):
        def forward(self, x, note=None):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    fast = trtflow.compile(Branching(), torch.randn(2, 4), [CPU, "~stages.benchmark"], quiet=True)
    x = torch.rand(3, 4)
    torch.testing.assert_close((fast(x), fast(-x, note="unused")), (x.sin(), x.cos()))


@pytest.mark.slow
def test_a_length_as_a_key_and_a_mask_on_booleans_still_trace(in_this_process):
    body = "(k := x > 0, k.__setitem__(x > 1, False))[0] * self.fc(x) * {1: 2.0}[len(x)]"
    Path("net.py").write_text(NET.replace("{}", body))
    assert run("model=net.make", CPU, "+dims.batch=1").status == "verified"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bart", "T5"])
def test_a_classifier_that_reads_the_last_end_token(transformers, in_this_process, family):
    _, tokenizer = bert(transformers, folder="nli")
    own = {"encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3, "max_position_embeddings": 24}
    own = own if family == "Bart" else {"num_layers": 1, "d_kv": 4, "d_ff": 16}
    ids = {"pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=14, d_model=16, **own, **ids)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config).eval()
    model.save_pretrained("nli")
    pairs = [("the cat sat on a mat", "a dog"), ("the dog", "ran"), ("a cat ran", "far")]
    Path("pairs.csv").write_text("text,text_pair\n" + "\n".join(map(",".join, pairs)))
    result = run("model=nli", "data=pairs.csv", CPU)
    assert result.status == "verified"
    tokens = tokenizer(pairs, padding=True, return_token_type_ids=False, return_tensors="pt")
    with trtflow.load(result.folder) as engine, torch.no_grad():
        got = engine({name: each.numpy() for name, each in tokens.items()})["logits"]
        np.testing.assert_allclose(got, model(**tokens).logits, atol=1e-4)


@pytest.mark.slow
def test_texts_whose_labels_alternate_are_held_out_evenly(transformers, in_this_process):
    bert(transformers, "BertForSequenceClassification")
    Path("t.csv").write_text("text,label\n" + "the cat,0\nthe dog,1\n" * 8)
    Path("mine.py").write_text(
        "seen = set()\ndef f(outputs, samples):\n    seen.update(samples['labels'].tolist())\n"
        "    return (outputs['logits'].argmax(1) == outputs['logits'][0].argmax()).mean() + outputs['logits'].std()"
    )
    run("model=bert", "data=t.csv", CPU, "data_part=holdout", "validate.score=mine.f")
    assert importlib.import_module("mine").seen == {0, 1}


def test_a_sparse_encoder_is_not_taken_for_a_dense_one(transformers, in_this_process):
    bert(transformers, "BertForMaskedLM")
    pytest.importorskip("sentence_transformers").SparseEncoder("bert", device="cpu").save("sparse")
    assert "a SparseEncoder model" in refused("model=sparse", CPU)


def test_a_tokenizer_follows_the_settings_of_its_model(transformers):
    from tokenizers import Tokenizer

    vocabulary = {word: at for at, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False, pad_token=None).save_pretrained("t")
    transformers.RobertaConfig(max_position_embeddings=34, pad_token_id=1).save_pretrained("t")
    Path("t/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    found = processors.examine(Path("t").absolute(), "", "text", False)
    tokenizer = Tokenizer.from_str(found.tokenizer)
    assert (found.does.max_length, tokenizer.padding["pad_id"]) == (32, 1)
    assert tokenizer.encode("The Cat").tokens[1:3] == ["the", "cat"]


@pytest.mark.slow
def test_an_embedder_is_not_given_pairs_unasked(transformers, in_this_process):
    bert(transformers)
    pytest.importorskip("sentence_transformers").SentenceTransformer("bert").save("embedder")
    Path("p.csv").write_text("sentence1,sentence2\nthe cat,a dog\n")
    with pytest.raises(trtflow.TrtflowError, match=r"preprocess.columns=.*sentence1"):
        run("model=embedder", "data=p.csv", CPU, "pipeline=build")


def test_a_model_for_grey_images(transformers, in_this_process):
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, **SMALL)
    transformers.ViTModel(config).save_pretrained("vit")
    size = {"height": 8, "width": 8}
    transformers.ViTImageProcessor(size=size, image_mean=[0.4], image_std=[0.2]).save_pretrained(
        "vit"
    )
    grey = np.asarray(photo("photos/a.png").convert("L"))
    result, seen = samples_of("model=vit", "data=photos", CPU, "pipeline=build")
    np.testing.assert_allclose(
        seen["a.png"]["pixel_values"][0], (grey / 255 - 0.4) / 0.2, atol=1e-5
    )
    assert result.model.preprocessing.mean == (0.4,)
    assert run("model=vit", "data=photos", CPU, "pipeline=build", "preprocess.size=8").engine


def test_a_saved_programs_limits_bound_the_chosen_range(in_this_process):
    shapes = ({0: torch.export.Dim("b", max=6)},)
    program = torch.export.export(torch.nn.Linear(4, 2), (torch.rand(2, 4),), dynamic_shapes=shapes)
    torch.export.save(program, "net.pt2")
    np.savez("d.npz", input=graphs.noise(9, 4))
    assert "[1,6,6]" in run("model=net.pt2", "data=d.npz", CPU, "pipeline=build").notes[0]


def test_functions_that_refer_to_a_module_leave_it_as_it_was():
    shared = {}

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.own, self.shared = torch.nn.BatchNorm1d(4), {}, shared
            self.norm.register_forward_hook(lambda _, x, y: self.own.update(y=y))
            self.norm.register_forward_hook(lambda _, x, y: shared.update(y=y))
            self.last = functools.partial(lambda y: self.norm(y) * (3 if self.training else 2))

        def forward(self, x):
            self.norm(x)
            return self.last(self.own["y"] + shared["y"])

    net, x = Net(), torch.rand(5, 4)
    program = modules.program_of(net, modules.arguments_of(net, torch.rand(5, 4)), None)
    np.testing.assert_allclose(program.answers({"x": x.numpy()})["output"], 4 * x, atol=1e-3)
    assert net.training and net.norm.training and net.norm.num_batches_tracked == 0


def test_a_compiled_module_is_the_same_in_any_mode_of_its_caller():
    class Net(torch.nn.Linear):
        def forward(self, x, flag=None):
            return super().forward(x)

    net, x = Net(4, 4), torch.rand(2, 4)
    with torch.inference_mode(), torch.autocast("cpu"):
        fast = trtflow.compile(net, x.clone(), [CPU, "~stages.benchmark", "tracking.enabled=false"])
    for flag, mode in enumerate((torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"))):
        with mode:
            got = fast(x, flag=flag)
        torch.testing.assert_close(got, net(x).detach())
    assert next(fast.parameters()).device == x.device
    assert fast.requires_grad_(False) and net.weight.requires_grad
