import logging
import warnings
from pathlib import Path

import pytest

import ranvier
from ranvier import flags
from ranvier.errors import UsageError
from ranvier.options import Options, Settings


def test_the_defaults_are_the_vendors():
    assert flags.parse(None) == flags.parse("") == flags.parse([]) == Settings(Options("trn2", lnc=2))
    assert flags.parse(None, target="inf2").options == Options("inf2", lnc=1)


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ("--framework XLA --target=trn1n", {"target": "trn1n", "lnc": 1}),
        *[(words, {"lnc": 1}) for words in ("--lnc=1", "--lnc 1", "-lnc 1", "-lnc=1", "--logical-nc-config 1")],
        *[(words, {"optlevel": 1}) for words in ("-O1", "-O 1", "--optlevel=1", "--enable-experimental-O1")],
        (
            "--auto-cast all --auto-cast-type=fp16 --auto-cast=matmult",
            {"auto_cast": "matmult", "auto_cast_type": "fp16"},
        ),
        (["--auto-cast", "all", "-O3"], {"auto_cast": "all", "optlevel": 3}),
        (["--auto-cast all", "--optlevel=3 --lnc=1"], {"auto_cast": "all", "optlevel": 3, "lnc": 1}),
        (["--keep-fp32", "a b,c", "--keep-fp32=d"], {"keep_fp32": ("a b", "c", "d")}),
        (["--max-instructions", 2000], {"max_instructions": 2000}),
        ("--native-int64 enabled", {"native_int64": True}),
        ("--native-int64 disabled --enable-mixed-precision-accumulation", {}),
    ],
)
def test_spellings_that_set_an_option(given, changes):
    with warnings.catch_warnings(action="error"):
        assert flags.parse(given).options == Options(**{"lnc": 2} | changes)


@pytest.mark.parametrize(
    "given",
    [
        "--model-type transformer --model-type=unet-inference",
        "--model-type=transformer-inference",
        "--distribution-strategy NEMO",
        "--implicit-integer-downcast dot,pow",
        "--implicit-integer-downcast=none",
        "--disable-mixed-precision-accumulation",
        "--enable-saturate-infinity",
        "--enable-fast-context-switch",
        "--enable-fast-loading-neuron-binaries",
        "--execute-repetition=1",
        "--retry_failed_compilation",
        "--internal-hlo2penguin-options='--expand-batch-norm-training --other'",
        ["--tensorizer-options=--enable-ccop-compute-overlap --other"],
        "--internal-enable-dge-levels vector_dynamic_offsets",
        "--internal-backend-options '--enable-verifier=false'",
        "--enable-internal-neff-wrapper",
        "--hbm-scratchpad-page-size=2048",
        "--temp-dir=scratch",
        "--disable-dge",
        "--compile_workdir scratch",
        "--dump=scratch",
        "--io-config config.json",
        "--neuroncore-pipeline-cores 4",
        "--fast-math fp32-cast-matmult no-fast-relayout",
    ],
)
def test_a_flag_with_no_effect_says_so_in_one_line(given):
    with pytest.warns(ranvier.Notice, match=r"^--[\w-]+ has no effect here: .+\.$") as notices:
        assert flags.parse(given) == flags.parse(None)
    assert len(notices) == 1


def test_settings_beside_the_options():
    settings = flags.parse("--verbose=35 --logfile log.txt --dump-ir ir --cache_dir=s3://bucket/cache")
    assert settings == Settings(Options(lnc=2), "s3://bucket/cache", Path("ir"), 35, Path("log.txt"))
    assert flags.parse("--log_level=INFO").verbose == flags.parse("--verbose info").verbose == logging.INFO
    assert flags.parse("--cache_dir here --no_cache").cache is False


def test_the_environment_comes_first(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", " --auto-cast all -O1 --no_cache ")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    assert flags.parse("-O3") == Settings(Options(auto_cast="all", optlevel=3), cache=False)
    assert flags.parse("--lnc 2").options.lnc == 2
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")
    assert [flags.parse(given).options.target for given in ("", "--target inf2")] == ["trn1", "inf2"]


def test_a_stranger_in_the_environment_is_only_noted(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--new-pass value -O1 --other=3 --keep-fp32 a")
    with pytest.warns(ranvier.Notice, match="NEURON_CC_FLAGS") as notices:
        assert flags.parse("--keep-fp32 b --other=3").options == Options(lnc=2, optlevel=1, keep_fp32=("a", "b"))
    assert [str(notice.message).split()[0] for notice in notices] == ["--new-pass", "--other"]
    monkeypatch.setenv("NEURON_CC_FLAGS", "--auto-cast matmul")
    with pytest.raises(UsageError, match=r"invalid choice.*in NEURON_CC_FLAGS"):
        flags.parse(None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--frobnicate", "unrecognized arguments: --frobnicate"),
        ("--auto all", "unrecognized arguments"),
        ("--target trn9", "target must be inf2 or trn1 or trn1n or trn2"),
        ("--target trn1 --lnc 2", "lnc on trn1 must be 1, not 2"),
        ("--max-instructions 999", "at least 1000"),
        ("--model-type cnn", "must be generic or transformer"),
        ("--implicit-integer-downcast dot,add", "a list of dot,scatter"),
        ("--verbose loud", "must be debug or info"),
        ("--framework ONNX", "must be XLA"),
        ("--logfile 'open", "cannot split"),
    ],
)
def test_bad_flags_are_named(given, message):
    with pytest.raises(UsageError, match=message):
        flags.parse(given)


def test_inf1_is_refused_with_the_reason_and_the_way_forward():
    with pytest.raises(ranvier.UnsupportedError, match=r"cannot run NKI.*inf2"):
        flags.parse("--target inf1")


def test_a_command_line_for_tensorflow_compiles_for_inf2_and_says_so():
    with pytest.warns(ranvier.Notice, match="compiles for inf2"):
        assert flags.parse("--framework TENSORFLOW --verbose WARN") == flags.parse("--target inf2")
    with warnings.catch_warnings(action="error"):
        assert flags.parse("--framework tensorflow --target trn2") == flags.parse(None)


@pytest.mark.parametrize("wrong", [{"lnc": "2"}, {"lnc": True}, {"auto_cast": "matmul"}, {"native_int64": "disabled"}])
def test_options_are_checked_in_the_api_too(wrong):
    with pytest.raises(ranvier.InputError, match="bad-option"):
        ranvier.compile(b"", **wrong)
