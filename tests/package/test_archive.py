import hashlib
import io
import json
import os
import time
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import ranvier
from ranvier.runtime import archive
from ranvier.runtime.program import If, Release, Rename, Repeat, While
from tests.support.handmade import call, counter, package, port, ramp

DATA = counter().to_bytes()


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def rezipped(changes):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in (members_of(DATA) | changes).items():
            if content is not None:
                zipped.writestr(name, content)
    return stream.getvalue()


def resealed(change):
    """A package whose manifest was changed, and whose checksums were then made to agree."""
    members = members_of(DATA)
    manifest = json.loads(members["manifest.json"])
    change(manifest)
    members["manifest.json"] = json.dumps(manifest).encode()
    del members[archive.CHECKSUMS]
    stream = io.BytesIO()
    archive.write(stream, {name: [content] for name, content in members.items()})
    return stream.getvalue()


def test_the_bytes_depend_on_the_content_alone(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    assert counter().to_bytes() == DATA == ranvier.Package.from_bytes(DATA).to_bytes()


def test_standard_tools_read_the_members():
    members = members_of(DATA)
    sums = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in list(members.items())[:-1])
    assert members["SHA256SUMS"].decode() == sums
    assert safetensors.numpy.load(members["weights.safetensors"])["w"].tobytes() == (2 * ramp(10)).tobytes()


def test_every_kind_of_step_survives():
    inner = (call("add", "x y", "z"), Release(("y",)), Rename(("y",), ("z",)))
    original = package([Repeat(2, (While(inner, "z", (If("z", inner, ()),)),))], [port("x")], [port("z")])
    loaded = ranvier.Package.from_bytes(original.to_bytes())
    assert (repr(loaded.program), loaded.options) == (
        repr(original.program).replace("/home/someone/", ""),
        original.options,
    )


def test_a_package_zipped_again_still_loads():
    assert ranvier.Package.from_bytes(rezipped({})).to_bytes() == DATA


@pytest.mark.parametrize("name", list(members_of(DATA))[:-1])
def test_a_changed_or_missing_member_is_found(name):
    content = members_of(DATA)[name]
    changed = content[:-1] + b" " if content[-1:] != b"}" else content + b" "
    with pytest.raises(ranvier.InputError, match=f"damaged-package.*{name} does not match its checksum"):
        ranvier.Package.from_bytes(rezipped({name: changed}))
    with pytest.raises(ranvier.InputError, match=f"damaged-package.*{name}"):
        ranvier.Package.from_bytes(rezipped({name: None}))


def test_a_newer_format_says_so():
    with pytest.raises(ranvier.InputError, match=r"newer-package.*format 3.*Upgrade"):
        ranvier.Package.from_bytes(rezipped({"manifest.json": b'{"format": 3}'}))


@pytest.mark.parametrize("name", ["../outside.py", "/outside.py", "inner/../../outside.py", "..\\outside.py"])
def test_an_entry_that_points_outside_is_refused(name):
    with pytest.raises(ranvier.InputError, match="points outside its folder"):
        ranvier.Package.from_bytes(rezipped({name: b""}))


def test_a_small_file_cannot_declare_huge_content(monkeypatch):
    with pytest.raises(ranvier.InputError, match="does not have the size"):
        ranvier.Package.from_bytes(resealed(lambda manifest: manifest["weights"][0].update(size=2**50)))
    monkeypatch.setattr(archive, "TEXT_BYTES_MAX", 10**5)
    with pytest.raises(ranvier.InputError, match="past the limit"):
        ranvier.Package.from_bytes(rezipped({"kernels.py": bytes(10**6)}))


@pytest.mark.parametrize("key", sorted(json.loads(members_of(DATA)["manifest.json"])))
def test_a_manifest_without_a_key_is_refused(key):
    with pytest.raises(ranvier.InputError, match="damaged-package"):
        ranvier.Package.from_bytes(resealed(lambda manifest: manifest.pop(key)))


def _outside_members():
    """The offsets of the zip's own headers, where a change is not simply caught by a checksum."""
    inside = set()
    for content in members_of(DATA).values():
        inside.update(range(DATA.index(content), DATA.index(content) + len(content)))
    return sorted(set(range(len(DATA))) - inside)


@settings(max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from(_outside_members()) | st.integers(0, len(DATA) - 1), st.integers(0, 255), max_size=4
    ),
    st.just(len(DATA)) | st.integers(0, len(DATA)),
)
def test_damage_is_refused_or_harmless(changes, length):
    data = bytes(changes.get(offset, byte) for offset, byte in enumerate(DATA[:length]))
    try:
        loaded = ranvier.Package.from_bytes(data)
    except ranvier.InputError as error:
        assert error.code == "damaged-package"
    else:
        assert loaded.to_bytes() == DATA


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch, failure):
    def fail(stream, members):
        stream.write(b"half")
        raise failure

    (tmp_path / "model.rvr").write_bytes(b"old")
    monkeypatch.setattr(archive, "write", fail)
    with pytest.raises((KeyboardInterrupt, ranvier.InputError)):
        counter().save(tmp_path / "model.rvr")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.rvr": b"old"}


def test_saving_follows_a_link_and_keeps_the_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    counter().save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == DATA
    assert os.stat(tmp_path / "real").st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_weights_may_pass_four_gibibytes(tmp_path):
    piece = np.zeros(2**31 + 8, np.uint8)
    piece[-1] = 7
    with open(tmp_path / "large.zip", "wb") as stream:
        archive.write(stream, {"weights": archive.tensor_file({"a": piece, "b": piece})})
    with archive.opened(np.memmap(tmp_path / "large.zip", mode="r"), AssertionError) as reader:
        tensors = reader.tensors("weights", {"a": piece.size, "b": piece.size})
    (tmp_path / "large.zip").unlink()
    assert [tensor[-2:].tolist() for tensor in tensors.values()] == [[0, 7], [0, 7]]
