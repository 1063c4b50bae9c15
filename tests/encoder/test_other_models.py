import json
import pickle
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from llama_index_crag.encoder.cache import converted, entry_of
from llama_index_crag.encoder.convert import is_multilingual
from llama_index_crag.encoder.loading import load_models
from llama_index_crag.encoder.model import Input, Model, Tokenizer
from llama_index_crag.encoder.spec import CROSS_ENCODER, EMBEDDER, ModelSpec
from llama_index_crag.errors import ModelError
from llama_index_crag.graders import LocalGrader
from tests.support.checkpoints import tokenizer_file, write_checkpoint

SEQUENCE = Input([101, 7, 102, 9, 102], [0, 0, 0, 1, 1])
EACH_TOKEN = np.array([102, 8, 103, 11, 104])  # Its id, its type and its mask.


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_file()


@pytest.fixture
def folder(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("CRAG_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "model" / "onnx").mkdir(parents=True)
    shutil.copy(tokenizer, tmp_path / "model")
    return tmp_path / "model"


def export(path, outputs, *, mask="attention_mask", integers=TensorProto.INT64, external=False, scale=1):
    node, inputs = helper.make_node, ["input_ids", "token_type_ids", mask]
    nodes = [
        node("Gather", ["table", "input_ids"], ["words"]),
        node("Add", inputs[1:], ["marks"]),
        node("Cast", ["marks"], ["floats"], to=TensorProto.FLOAT),
        node("Add", ["words", "floats"], ["start_logits"]),
        node("Neg", ["start_logits"], ["end_logits"]),
        node("ReduceMean", ["start_logits"], ["logits"], axes=[1]),
        node("Einsum", ["start_logits", "floats"], ["last_hidden_state"], equation="bi,bj->bij"),
    ]
    graph = helper.make_graph(
        nodes,
        "export",
        [helper.make_tensor_value_info(name, integers, ["batch", "tokens"]) for name in inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(scale * np.arange(30522, dtype=np.float32), "table")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    Path(f"{path}_data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}_data")
    return path


@pytest.mark.models
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("name", ["model.onnx", "onnx/model.onnx"])
@pytest.mark.parametrize("by_file", [False, True])
def test_an_exported_classifier_runs(folder, name, by_file, external):
    path = export(folder / name, ["logits"], external=external)
    (model,) = load_models(ModelSpec.of(str(path if by_file else folder), "classification"))
    assert model.run([SEQUENCE])[0].tolist() == [[pytest.approx(EACH_TOKEN.mean())]]


@pytest.mark.models
def test_an_export_runs_whatever_its_integers_and_the_order_of_its_outputs(folder):
    path = export(folder / "model.onnx", ["last_hidden_state", "logits"], integers=TensorProto.INT32)
    (model,) = load_models(ModelSpec.of(path, "classification"))
    assert model.run([SEQUENCE])[0].tolist() == [[pytest.approx(EACH_TOKEN.mean())]]


@pytest.mark.models
@pytest.mark.parametrize(
    ("outputs", "mask", "head", "message"),
    [
        (["start_logits", "end_logits"], "attention_mask", "classification", "not logits"),
        (["last_hidden_state"], "attention_mask", "classification", "no sequence classification head"),
        (["logits"], "pixels", "classification", "input pixels"),
    ],
)
def test_an_export_that_does_not_fit_fails_at_loading(folder, outputs, mask, head, message):
    with pytest.raises(ModelError, match=message):
        load_models(ModelSpec.of(export(folder / "model.onnx", outputs, mask=mask), head))


@pytest.mark.models
@pytest.mark.parametrize(("name", "message"), [("pytorch_model.bin", "save_pretrained"), ("model.onnx", "LFS")])
def test_unreadable_weights_are_explained(folder, name, message):
    (folder / name).write_text("version 1, oid sha256")
    with pytest.raises(ModelError, match=message):
        load_models(ModelSpec.of(folder, "classification"))


@pytest.mark.models
def test_the_fingerprint_follows_the_content_and_not_the_place(folder, tokenizer):
    def fingerprint(name, seed):
        return Model(converted(write_checkpoint(folder / name, tokenizer, seed=seed))).fingerprint

    assert fingerprint("a", 0) == fingerprint("b", 0) != fingerprint("a", 1)


@pytest.mark.models
def test_changed_external_data_is_noticed(folder):
    def fingerprint(scale):
        path = export(folder / "model.onnx", ["logits"], external=True, scale=scale)
        return Model(converted(ModelSpec.of(path, "classification"))).fingerprint

    assert fingerprint(1) != fingerprint(2)


@pytest.mark.models
def test_providers_reach_the_runtime_but_not_the_cache_key(folder, tokenizer):
    plain = write_checkpoint(folder, tokenizer)
    spec = ModelSpec.of(folder, "classification", providers=[("CPUExecutionProvider", {"use_arena": 1})])
    assert entry_of(spec) == entry_of(plain)
    assert len({spec, deepcopy(spec), plain, pickle.loads(pickle.dumps(plain))}) == 2
    assert load_models(spec)[0].run([SEQUENCE]) == load_models(plain)[0].run([SEQUENCE])
    with pytest.raises(ModelError, match="did not start"), pytest.warns(UserWarning):
        load_models(ModelSpec(plain.source, "classification", providers=(("CUDAExecutionProvider", ()),)))


def test_provider_options_stay_out_of_pickles_and_reprs_but_not_copies(caplog):
    grader = LocalGrader(providers=[("CPUExecutionProvider", {"licence": "open-sesame"})])
    pickled = pickle.dumps(grader)
    assert b"open-sesame" not in pickled + repr([grader, vars(grader)]).encode()
    assert deepcopy(grader).models == grader.models
    assert pickle.loads(pickled).cross_encoder.providers == (("CPUExecutionProvider", ()),)
    assert "runs without licence" in caplog.text


def test_another_provider_gets_float32(monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert LocalGrader(providers=["CUDAExecutionProvider"]).cross_encoder.precision == "float32"


def test_a_bad_provider_is_refused():
    with pytest.raises(ValueError, match=r"no Abacus, only .*CPUExecutionProvider"):
        LocalGrader(providers=["Abacus"])
    with pytest.raises(TypeError, match="providers"):
        LocalGrader(providers=[3])


@pytest.mark.models
def test_the_default_models_are_english():
    models = load_models(ModelSpec(CROSS_ENCODER, "classification"), ModelSpec(EMBEDDER, "embedding"))
    assert [model.multilingual for model in models] == [False, False]


@pytest.mark.models
@pytest.mark.parametrize(
    "words", [[chr(0x4E00 + i) + "的" for i in range(9000)], ["nicht", "werden", "zwischen", "wurde", "jedoch"]]
)
def test_a_vocabulary_for_another_language_is_multilingual(tokenizer, tmp_path, words):
    description = json.loads(tokenizer.read_text())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {word: at for at, word in enumerate(set(words) - set(vocabulary), len(vocabulary))}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert is_multilingual(description, Tokenizer(tmp_path / "tokenizer.json"))
