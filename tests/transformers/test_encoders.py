"""Encoders, models of images and sound, and encoder-decoders, against eager PyTorch."""

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

from ranvier.transformers import encoder, load
from tests.transformers.support import SIZES, assert_close, assert_generates_alike, prompts, tiny


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def _narrow_buckets(monkeypatch):
    monkeypatch.setattr(encoder, "NARROWEST", 8)


def assert_same_outputs(compiled, model, inputs):
    found, expected = compiled(**inputs), model(**inputs)
    assert type(found) is type(expected) and found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name])


@pytest.mark.usefixtures("_narrow_buckets")
def test_any_batch_and_length_takes_a_bucket(tmp_path):
    model = tiny("bert", AutoModel, num_hidden_layers=1)
    compiled = load(model, max_length=12, batch_size=2)
    buckets = set(compiled.packages)
    compiled.save_pretrained(tmp_path)
    for each in compiled, load(tmp_path):
        for lengths in (3,), (11, 2, 7), (8, 8):
            assert_same_outputs(each, model, prompts(*lengths, side="right"))
        assert set(each.packages) == buckets and len(buckets) == 2
    with pytest.raises(ValueError, match="has 13 tokens, and max_length is 12"):
        compiled(**prompts(13))


@pytest.mark.slow
@pytest.mark.usefixtures("_narrow_buckets")
@pytest.mark.parametrize(("kind", "sizes"), [("fnet", {}), ("convbert", {"embedding_size": 32})])
def test_a_model_that_padding_would_change_is_not_padded(kind, sizes):
    model = tiny(kind, AutoModel, num_hidden_layers=1, **sizes)
    assert_same_outputs(load(model), model, {"input_ids": prompts(5)["input_ids"]})


@pytest.mark.slow
def test_a_loss_is_of_the_whole_batch():
    model = tiny("bert", transformers.AutoModelForSequenceClassification, num_hidden_layers=1)
    assert_same_outputs(load(model), model, prompts(5, 3, side="right") | {"labels": torch.tensor([0, 1])})


@pytest.mark.slow
def test_one_tower_of_a_model_with_few_positions_is_padded():
    vision = {"image_size": 8, "patch_size": 4, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SIZES | {"max_position_embeddings": 12, "eos_token_id": 2}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)).eval()
    compiled = load(model)
    for lengths in (5, 3), (9,):
        assert_same_outputs(compiled.get_text_features, model.get_text_features, prompts(*lengths, side="right"))
    assert len(compiled.packages) == 1


@pytest.mark.slow
def test_rounding_does_not_hide_what_padding_changes():
    model = tiny("convbert", AutoModel, num_hidden_layers=1, embedding_size=32, initializer_range=0.1).bfloat16()
    assert list(load(model, example_kwargs=prompts(60)).packages) == [
        "forward(attention_mask: int64[batch, 60], input_ids: int64[batch, 60], token_type_ids: int64[batch, 60])"
    ]


@pytest.mark.slow
def test_images_of_a_new_size_compile_after_saving(tmp_path, monkeypatch):
    model = tiny("resnet", AutoModel, embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    monkeypatch.setenv("NEURON_CC_FLAGS", "--target inf2")
    compiled = load(model)
    assert_same_outputs(compiled, model, {"pixel_values": torch.randn(3, 3, 8, 8)})
    compiled.save_pretrained(tmp_path)
    monkeypatch.delenv("NEURON_CC_FLAGS")
    loaded = load(tmp_path)
    assert_same_outputs(loaded, model, {"pixel_values": torch.randn(1, 3, 12, 8)})
    assert [package.options.target for package in loaded.packages.values()] == ["inf2", "inf2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("t5", {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2}),
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}),
    ],
)
def test_encoder_decoders_generate(kind, sizes, tmp_path):
    model = tiny(kind, AutoModelForSeq2SeqLM, decoder_start_token_id=1, init_std=0.2, **sizes)
    compiled = load(model, max_length=16, batch_size=2)
    assert_generates_alike(compiled, model, prompts(9, 4, side="right"))
    compiled.save_pretrained(tmp_path)
    assert_generates_alike(load(tmp_path), model, prompts(5), num_beams=2)


def photo():
    from PIL import Image
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image("flower.jpg"))


@pytest.mark.slow
def test_minilm_embeds_texts_of_mixed_lengths():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["Yes.", "A compiler turns one language into another.", "It goes on and on. " * 25]
    models, tokenizer = (
        (load(name, max_length=256), AutoModel.from_pretrained(name)),
        AutoTokenizer.from_pretrained(name),
    )
    found, expected = (
        pipeline("feature-extraction", x, tokenizer=tokenizer)(texts, return_tensors=True) for x in models
    )
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


@pytest.mark.slow
def test_flan_t5_translates():
    name = "google/flan-t5-small"
    inputs = AutoTokenizer.from_pretrained(name)("Translate to German: Good morning.", return_tensors="pt")
    assert_generates_alike(load(name, max_length=32), AutoModelForSeq2SeqLM.from_pretrained(name), inputs)


def timm_names():
    names = {}
    for kind, short, place in ("convolution", "conv", 0), ("normalization", "bn", 1):
        names[rf"model\.{short}1\."] = f"model.embedder.embedder.{kind}."
        for stage in range(4):
            old, new = rf"layer{stage + 1}\.(\d+)\.", rf"encoder.stages.{stage}.layers.\1."
            names |= {rf"{old}{short}{index + 1}\.": f"{new}layer.{index}.{kind}." for index in range(3)}
            names[rf"{old}downsample\.{place}\."] = f"{new}shortcut.{kind}."
    return names


@pytest.mark.slow
def test_detr_finds_objects():
    name = "facebook/detr-resnet-50"
    # The checkpoint's backbone is timm's ResNet, which transformers' own equals but for the names.
    backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    config = transformers.DetrConfig.from_pretrained(name)
    config.backbone_config = backbone
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        name, config=config, key_mapping=timm_names(), output_loading_info=True
    )
    assert not report["missing_keys"]
    processor = transformers.AutoImageProcessor.from_pretrained(name, size={"shortest_edge": 256, "longest_edge": 400})
    found, expected = (
        pipeline("object-detection", each, image_processor=processor)(photo(), threshold=0.1)
        for each in (load(model), model)
    )
    assert found and [x["label"] for x in found] == [x["label"] for x in expected]
    assert [x["score"] for x in found] == pytest.approx([x["score"] for x in expected], abs=1e-3)
    assert [x["box"] for x in found] == [pytest.approx(x["box"], abs=1) for x in expected]
