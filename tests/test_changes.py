"""What changes after a run: a module, its code, its tokenizer or its samples."""

import importlib
import json
from pathlib import Path

import pytest
from test_gate import gate, passes
from test_pytorch import CPU, WORDS, bert, compiled, in_this_process, transformers  # noqa: F401

import graphs
import trtflow
from conftest import QUICK, refused, run

torch = pytest.importorskip("torch")


class Merging(torch.nn.Module):
    """Like loralib's layers, it adds its adapter to its weight as it leaves training."""

    def __init__(self):
        super().__init__()
        self.fc, self.temperature = torch.nn.Linear(4, 4), 1.0

    def train(self, mode=True):
        if self.training and not mode:
            self.fc.weight.data += 1
        return super().train(mode)

    def forward(self, x, limit=100.0, options=None):
        y = torch.minimum(self.fc(x) / self.temperature, torch.tensor(limit))
        return y * options.scale

    def predict(self, x):
        return x


class Options:
    scale = 1.0


@pytest.mark.slow
def test_a_module_and_its_engine_never_part_in_silence():
    module, x, options = Merging(), torch.rand(2, 4), Options()
    weight = module.fc.weight.clone()
    fast = compiled(module, {"x": x, "options": options}, "cpu")
    assert torch.equal(module.fc.weight, weight)
    first = fast(x, options=options)
    torch.testing.assert_close(first, module.eval()(x, options=options))
    module.fc.weight.data += 1
    assert torch.equal(fast(x, 100.0, options), first)
    with pytest.raises(ValueError, match="limit=50"):
        fast(x, 50.0, options)
    with pytest.raises(AttributeError, match="Compile it again"):
        fast.temperature = 5.0
    with pytest.warns(UserWarning, match="predict is the original's"):
        fast.predict(x)
    options.scale = 5.0
    with pytest.raises(ValueError, match="Compile it with"):
        fast(x, options=options)


class TwoPaths(torch.nn.Module):
    def forward(self, x):
        return x * (self.factor if x.shape[0] > 4 else 2)


@pytest.mark.slow
def test_a_change_in_a_branch_that_tracing_lost_is_checked_again():
    module, words = TwoPaths(), ["+dims.batch=[1,2,8]", "pipeline=build"]
    words += [CPU, "tracking.enabled=false"]
    module.factor = 2
    with pytest.warns(UserWarning, match="unverified"):
        trtflow.compile(module, torch.rand(2, 4), words, quiet=True)
    module.factor = 3
    with pytest.raises(trtflow.TrtflowError, match="the export differs"):
        trtflow.compile(module, torch.rand(2, 4), words, quiet=True)


@pytest.mark.slow
def test_an_adapter_is_not_dropped(transformers):  # noqa: F811
    bert(transformers)
    Path("bert/adapter_config.json").write_text("{}")
    assert "merge_and_unload" in refused("model=bert", CPU)
    Path("bert/config.json").unlink()
    assert "merge_and_unload" in refused("model=bert", CPU)


@pytest.mark.parametrize("change", ["vocabulary", "classes"])
def test_other_token_ids_or_class_numbers_are_noticed(transformers, in_this_process, change):  # noqa: F811
    def save_processor(words, classes):
        transformers.BertTokenizer({w: at for at, w in enumerate(words)}).save_pretrained("words")
        settings = {"model_type": "bert", "id2label": dict(enumerate(classes))}
        Path("words/config.json").write_text(json.dumps(settings))
        importlib.import_module("trtflow.samples.files.processors").load.cache_clear()

    text = (
        "(int64[batch,length] input_ids) => (float[batch,length,2] y) { y = Gather(t, input_ids) }"
    )
    words = [graphs.write(text, t=graphs.noise(len(WORDS), 2)), CPU, "data=s.txt", *QUICK]
    words += ["preprocess.from=words", "+dims.batch=1", "+dims.length=[2,4,8]"]
    Path("s.txt").write_text("the cat\na dog")
    save_processor(WORDS, ["no", "yes"])
    old = run(*words)
    extended = transformers.AutoTokenizer.from_pretrained("words")
    extended.add_tokens(["<url>"])
    extended.save_pretrained("words")
    assert passes(gate(run(*words), old))
    if change == "classes":
        save_processor(WORDS, ["yes", "no"])
    else:
        save_processor([*WORDS[:5], *WORDS[:4:-1]], ["no", "yes"])
    again = ["pipeline=verify", f"engine={old.folder}", *QUICK]
    assert change in refused(*again)
    assert change in refused("pipeline=reproduce", f"run={old.folder}")
    new = run(*words)
    assert change in refused(*gate(new, old)) and passes(gate(new, new))
    Path("words").rename("moved")
    assert "preprocess.from=" in refused("pipeline=verify", f"engine={new.folder}", *QUICK)
