import pytest

from tests.support.command import ranvier


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model", "one model and one folder"),
        ("model ./model/", "would overwrite the model"),
        ("neuron -m model out --tensor_parallel_size 8", "one logical core"),
        ("model out --batch_size 0", "positive integer"),
        ("model out --compiler_args=--frobnicate", "unrecognized arguments: --frobnicate"),
    ],
)
def test_mistakes_are_named_before_anything_is_loaded(line, message):
    status, _, err = ranvier("export", *line.split())
    assert status == 2 and message in err


@pytest.mark.slow
def test_a_text_model_is_saved_with_its_tokenizer():
    transformers = pytest.importorskip("transformers")
    import torch

    from ranvier.transformers import load

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForPreTraining(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained("model")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("model")
    assert "--sequence_length" in ranvier("export", "model", "out").err
    assert "--height does not apply" in ranvier("export", "model", "out", "--sequence_length=8", "--height=8").err
    line = "--model model --task feature-extraction --sequence_length 16 --instance_type inf2 -O1 --atol 1 out"
    status, out, err = ranvier("export", *line.split())
    assert status == 0 and ": inf2" in out and "--atol has no effect" in err, err
    tokens = transformers.AutoTokenizer.from_pretrained("out")("a cat", return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained("model")(**tokens).last_hidden_state
    torch.testing.assert_close(load("out")(**tokens).last_hidden_state, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_vision_model_is_compiled_for_what_its_processor_gives():
    transformers = pytest.importorskip("transformers")
    from ranvier.transformers import load

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    transformers.ViTImageProcessor(do_resize=False).save_pretrained("model")
    status, _, err = ranvier("export", "model", "out", "--height", 16, "--width", 24, "--auto_cast", "matmul")
    assert status == 0, err
    (package,) = load("out").packages.values()
    assert (package.inputs[0].shape, package.options.auto_cast) == ((1, 3, 16, 24), "matmult")
