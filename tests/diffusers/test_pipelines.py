import copy
import inspect
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

pytest.importorskip("diffusers")
import diffusers
import torch
import transformers

import ranvier
import ranvier.diffusers
from ranvier import api, timing
from tests.diffusers import pipelines
from tests.diffusers.pipelines import draw, picture
from tests.support.command import ranvier as command

SIZE = {"height": 8, "width": 16}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@contextmanager
def no_compiling():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "build", lambda *_, **__: pytest.fail("it compiled again"))
        yield


def assert_same(compiled, eager, tolerance=1e-3, **arguments):
    expected = draw(eager, **SIZE | arguments)
    assert expected.std() > 0.05
    np.testing.assert_allclose(draw(compiled, **arguments), expected, atol=tolerance)
    return expected


def lora_for(network, rank, layers, prefix):
    peft = pytest.importorskip("peft")
    trained = copy.deepcopy(network)
    trained.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers, init_lora_weights=False))
    return {f"{prefix}.{name}": 2 * x for name, x in peft.get_peft_model_state_dict(trained).items()}


def test_stable_diffusion_gives_eagers_image_and_saves(tmp_path):
    eager = pipelines.stable_diffusion()
    compiled = ranvier.diffusers.load(eager, **SIZE, compiler_args="--target inf2")
    assert isinstance(compiled, diffusers.StableDiffusionPipeline)
    assert type(eager) is diffusers.StableDiffusionPipeline and "forward" not in vars(eager.unet)
    assert inspect.signature(compiled.unet.forward) == inspect.signature(eager.unet.forward)
    assert list(compiled.packages) == ["text_encoder", "unet", "vae.post_quant_conv", "vae.decoder"]
    with no_compiling():
        compiled.save_pretrained(tmp_path)
        loaded = ranvier.diffusers.load(tmp_path)
        assert_same(loaded, eager)
    assert all(x.traffic.launches and x.options.target == "inf2" for x in loaded.packages.values())
    with pytest.raises(ranvier.InputError, match="already compiled"):
        ranvier.diffusers.load(tmp_path, compiler_args="--target trn2")
    (tmp_path / "ranvier" / "pipeline.json").write_text("{}")
    with pytest.raises(ranvier.InputError, match="damaged"):
        ranvier.diffusers.load(tmp_path)


@slow
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (pipelines.sdxl, {}),
        (pipelines.flux, {"max_sequence_length": 8}),
        (
            pipelines.inpainting,
            {"image": [picture(8, 16)] * 2, "mask_image": [picture(8, 16, seed) for seed in (1, 2)]},
        ),
    ],
)
def test_each_family_gives_eagers_image(make, arguments, tmp_path):
    eager = make()
    example = {name: value for name, value in arguments.items() if "image" not in name}
    compiled = ranvier.diffusers.load(eager, **SIZE, batch_size=2, example_kwargs=example)
    with no_compiling():
        compiled.save_pretrained(tmp_path)
        compiled = ranvier.diffusers.load(tmp_path)
        assert_same(compiled, eager, prompt=["a cat", "two dogs"], **arguments)
    assert all(package.traffic.launches for package in compiled.packages.values())


@slow
def test_adapters_and_other_new_weights_need_no_compiling(tmp_path):
    eager = pipelines.stable_diffusion()
    first = lora_for(eager.unet, 2, ["to_q", "to_v", "conv1"], "unet")
    second = lora_for(eager.unet, 4, ["to_out.0", "conv_out"], "unet")
    second |= lora_for(eager.text_encoder, 1, ["v_proj"], "text_encoder")
    compiled = ranvier.diffusers.load(eager, **SIZE)
    changes = [
        lambda x: x.load_lora_weights(dict(first), adapter_name="first"),
        lambda x: x.load_lora_weights(dict(second), adapter_name="second"),
        lambda x: x.set_adapters(["first", "second"], [0.5, 0.7]),
        lambda x: x.disable_lora(),
        lambda x: (x.enable_lora(), x.fuse_lora(lora_scale=0.5)),
        lambda x: (x.unfuse_lora(), x.unload_lora_weights(), x.unet.conv_out.bias.data.add_(0.5)),
        lambda x: x.load_lora_weights(dict(second)),
    ]
    last = draw(eager, **SIZE)
    with no_compiling():
        for change in changes:
            change(eager), change(compiled)
            image = assert_same(compiled, eager)
            assert np.abs(image - last).max() > 0.01
            last = image
        assert np.abs(assert_same(compiled, eager, cross_attention_kwargs={"scale": 0.3}) - last).max() > 0.01
        compiled.save_pretrained(tmp_path)
        assert_same(ranvier.diffusers.load(tmp_path), eager)
    ordinary = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    np.testing.assert_allclose(draw(ordinary, **SIZE), last, atol=1e-3)


@slow
def test_what_changes_a_network_or_a_call_compiles_and_says_so():
    eager = pipelines.stable_diffusion()
    compiled = ranvier.diffusers.load(eager, **SIZE)
    for each in eager, compiled:
        each.unet.down_blocks[0].resnets[0].output_scale_factor = 0.25
    with pytest.warns(ranvier.Notice, match="compiling unet"):
        assert_same(compiled, eager)
    for each in eager, compiled:
        each.unet.register_to_config(center_input_sample=True)
    with pytest.warns(ranvier.Notice, match="compiling unet"):
        assert_same(compiled, eager)
    eager.vae = compiled.vae = pipelines.vae()
    with pytest.warns(ranvier.Notice, match="compiling vae.decoder"):
        assert_same(compiled, eager)
    assert "forward" not in vars(eager.vae)
    with pytest.warns(ranvier.Notice, match=r"compiling unet for inputs of \[\[1, 4, 8, 8\]"):
        assert_same(compiled, eager, width=8, guidance_scale=1.0)

    relative = diffusers.AutoPipelineForImage2Image.from_pipe(compiled)
    relative = ranvier.diffusers.load(relative, **SIZE)
    assert relative.unet is compiled.unet
    with no_compiling():
        found = draw(relative, image=picture(8, 16))
    expected = draw(diffusers.AutoPipelineForImage2Image.from_pipe(eager), image=picture(8, 16))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@slow
def test_a_safety_checker_decides_on_the_host():
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(vision_config=vision | {"image_size": 8, "patch_size": 4}, projection_dim=16)
    eager = pipelines.stable_diffusion()
    eager.feature_extractor = transformers.CLIPImageProcessor(size=8, crop_size=8)
    eager.safety_checker = StableDiffusionSafetyChecker(config).eval()
    with pytest.warns(ranvier.Notice, match="safety_checker reads a tensor's values"):
        compiled = ranvier.diffusers.load(eager, **SIZE)
    with no_compiling():
        assert_same(compiled, eager)
        compiled.safety_checker.concept_embeds_weights.data.fill_(-2)
        assert not draw(compiled).any()
    assert compiled.packages["safety_checker.vision_model"].traffic.launches


@slow
def test_sdxl_in_float16_decodes_in_float32(tmp_path):
    eager = pipelines.sdxl().to(torch.float16)
    ranvier.diffusers.load(eager, **SIZE).save_pretrained(tmp_path)
    with no_compiling():
        compiled = ranvier.diffusers.load(tmp_path)
        assert_same(compiled, eager, tolerance=0.05)
    types = {name: package.inputs[0].dtype.value for name, package in compiled.packages.items()}
    assert (types["unet"], types["vae.decoder"]) == ("float16", "float32")


@slow
def test_a_pipeline_without_weights_compiles_and_profiles(tmp_path):
    eager = pipelines.sdxl()
    for network in eager.unet, eager.vae, eager.text_encoder, eager.text_encoder_2:
        network.to("meta")
    compiled = ranvier.diffusers.load(eager, **SIZE, example_kwargs={"num_inference_steps": 7})
    profile = compiled.profile()
    assert profile.calls == dict.fromkeys(compiled.packages, 1) | {"unet": 7}
    each = {name: timing.profile(package).latency_ns for name, package in compiled.packages.items()}
    assert profile.latency_ns == pytest.approx(sum(each.values()) + 6 * each["unet"])
    with pytest.raises(ranvier.InputError, match="meta device"):
        compiled.save_pretrained(tmp_path)


@slow
def test_export_writes_a_folder_that_loads_and_profiles(tmp_path):
    eager = pipelines.stable_diffusion()
    eager.save_pretrained(tmp_path / "eager")
    sizes = ["--height", 8, "--width", 16, "--num_images_per_prompt", 2]
    outcome = command("export", "--model", tmp_path / "eager", *sizes, "--instance_type", "trn1", tmp_path / "out")
    assert outcome.status == 0 and "unet: trn1" in outcome.out, outcome.err
    with no_compiling():
        assert_same(ranvier.diffusers.load(tmp_path / "out"), eager, num_images_per_prompt=2)
    assert "Modelled time for one call" in command("profile", tmp_path / "out").out


def test_mistakes_are_named(tmp_path):
    eager = pipelines.inpainting()
    cases = [
        ("positive integer", eager, {"height": 0}),
        ("Give height and width", eager, {}),
        ("already loaded", eager, {"guidance_scale": 1}),
        ("got a UNet2DConditionModel", eager.unet, {}),
        ("cannot load", tmp_path, {}),
        ("trial call: ValueError.*strength", eager, SIZE | {"example_kwargs": {"strength": 2}}),
    ]
    for message, given, options in cases:
        with pytest.raises(ranvier.InputError, match=message), warnings.catch_warnings(action="ignore"):
            ranvier.diffusers.load(given, **options)
    eager.text_encoder.final_layer_norm.forward = lambda x: x
    with pytest.raises(ranvier.InputError, match="forward replaced"):
        ranvier.diffusers.load(eager, **SIZE)
