"""The perplexity command, on a stand-in for transformers and its model."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
from stored.modules import LlamaLike

from swiglu.bench import perplexity
from swiglu.bench.perplexity import WINDOW
from swiglu.flex import FlexMLP
from swiglu.nn import GatedMLP


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = torch.nn.Embedding(256, 32), torch.nn.Linear(32, 256)
        self.model = torch.nn.Module()
        self.model.layers = torch.nn.ModuleList(torch.nn.ModuleDict({"mlp": GatedMLP(32, 48)}) for _ in range(2))

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.model.layers:
            x = x + layer.mlp(x)
        return SimpleNamespace(logits=self.head(x))


@pytest.fixture
def run(monkeypatch, capsys):
    def tokenizer(text, truncation, max_length):
        return {"input_ids": list(text.encode())[:max_length]}

    transformers = SimpleNamespace(
        AutoTokenizer=SimpleNamespace(from_pretrained=lambda name: tokenizer),
        AutoModelForCausalLM=SimpleNamespace(from_pretrained=lambda name, dtype: Model()),
    )
    monkeypatch.setitem(sys.modules, "transformers", transformers)

    def run(*args):
        perplexity.main([*map(str, args)])
        return capsys.readouterr().out

    return run


def test_the_loss_is_that_of_the_next_token():
    def counts_on(ids):
        return SimpleNamespace(logits=torch.nn.functional.one_hot((ids + 1) % 4, 4) * torch.tensor(9.0).log())

    losses = perplexity.losses(counts_on, torch.tensor([[0, 1, 2, 3], [3, 3, 3, 3]]), "")
    assert losses.exp().tolist() == pytest.approx([12 / 9, 12])


def test_every_mlp_is_replaced_and_the_delayed_scale_is_used():
    model = Model()
    original, measured, delayed = perplexity.compare(model, torch.randint(256, (3, WINDOW))).values()
    assert all(isinstance(layer.mlp, FlexMLP) for layer in model.model.layers)
    assert [int(layer.mlp.delayed.history.count_nonzero()) for layer in model.model.layers] == [3, 3]
    for other in measured, delayed:
        assert 0 < (other - original).abs().max() < 0.01


def test_the_report_gives_the_rise_and_its_standard_error():
    before = torch.tensor([10.0, 10.0]).log()
    lines = perplexity.report({"before": before, "after": before + torch.tensor([0.01, 0.03])}).splitlines()
    assert [line.split() for line in lines] == [["before", "10.000"], ["after", "10.202", "+2.02%", "±", "1.02%"]]


def test_the_default_text(run):
    out = run("--windows", 3)
    assert "pydoc_data.topics, 3 × 512 tokens" in out and len(re.findall(r"[+-]\d\.\d\d% ±", out)) == 2


def test_patching_measures_each_format_that_the_model_has(run, monkeypatch):
    for widths, formats in (((32, 64), ["FP8", "MXFP4"]), ((32, 48), ["FP8"])):
        monkeypatch.setitem(globals(), "GatedMLP", lambda *_, widths=widths: LlamaLike(*widths))
        out = run("--patch", "--model", "other", "--windows", 2)
        assert "of other on" in out and re.findall(r"(\w+), 2 of 2 .* ±", out) == formats


def test_a_file_saved_on_windows_gives_the_same_result(run, tmp_path):
    path, text = tmp_path / "text.txt", "A café, at noon.\n" * 70
    path.write_text(text, encoding="utf-8")
    clean = run(path)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert run(path) == clean and "2 × 512" in clean


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (b"", "has 0 tokens"), (b"short", "at least 1024"), ("é".encode("utf-16"), "UTF-8")],
)
def test_a_bad_file_is_refused(run, tmp_path, capsys, content, words):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit):
        run(path)
    assert words in capsys.readouterr().err


def test_it_says_that_transformers_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="pip install transformers"):
        perplexity.main([])
