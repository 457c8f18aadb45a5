"""Encoders, models of images and sound, and encoder-decoders, against eager PyTorch."""

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoProcessor, AutoTokenizer, pipeline

from ranvier.transformers import encoder, load
from tests.transformers.support import assert_close, assert_generates_alike, prompts, tiny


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
def test_rounding_does_not_hide_what_padding_changes():
    model = tiny("convbert", AutoModel, num_hidden_layers=1, embedding_size=32, initializer_range=0.1).bfloat16()
    assert list(load(model, example_kwargs=prompts(60)).packages) == [
        "forward(attention_mask: int64[batch, 60], input_ids: int64[batch, 60], token_type_ids: int64[batch, 60])"
    ]


@pytest.mark.slow
def test_images_of_a_new_size_compile_after_saving(tmp_path):
    model = tiny("resnet", AutoModel, embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    compiled = load(model)
    assert_same_outputs(compiled, model, {"pixel_values": torch.randn(3, 3, 8, 8)})
    compiled.save_pretrained(tmp_path)
    assert_same_outputs(load(tmp_path), model, {"pixel_values": torch.randn(1, 3, 12, 8)})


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


@pytest.mark.slow
def test_whisper_transcribes():
    name, seconds = "openai/whisper-tiny", np.arange(32_000, dtype=np.float32) / 16_000
    sound, processor = np.sin(2 * np.pi * (200 + 100 * seconds) * seconds), AutoProcessor.from_pretrained(name)
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    options = {"max_new_tokens": 4, "num_beams": 1}
    found, expected = (
        pipeline("automatic-speech-recognition", model, **parts)(sound, generate_kwargs=options)
        for model in (load(name, max_length=32), transformers.WhisperForConditionalGeneration.from_pretrained(name))
    )
    assert found == expected and found["text"]


@pytest.mark.slow
def test_detr_finds_objects():
    name = "facebook/detr-resnet-50"
    processor = transformers.AutoImageProcessor.from_pretrained(name, size={"shortest_edge": 256, "longest_edge": 400})
    found, expected = (
        pipeline("object-detection", model, image_processor=processor)(photo(), threshold=0.1)
        for model in (load(name), transformers.DetrForObjectDetection.from_pretrained(name))
    )
    assert found and [x["label"] for x in found] == [x["label"] for x in expected]
    assert [x["score"] for x in found] == pytest.approx([x["score"] for x in expected], abs=1e-3)
    assert [x["box"] for x in found] == [pytest.approx(x["box"], abs=1) for x in expected]
