"""`ranvier check` on a model with collectives. One process runs all the ranks."""

import pytest

from ranvier import cli
from ranvier.sim.replay import ranks
from tests.hlo.ranks import text

PARTITIONED = """HloModule m, num_partitions=2
sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT r = f32[] add(a, b)
}
ENTRY e {
  x = f32[4] parameter(0)
  s = f32[4] all-reduce(x), channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true, to_apply=sum
  i = u32[] partition-id()
  ROOT r = (f32[4], u32[]) tuple(s, i)
}"""


def check(tmp_path, module):
    (tmp_path / "model.hlo").write_text(module)
    return cli.main(["check", str(tmp_path / "model.hlo")])


@pytest.mark.parametrize(("module", "last"), [(text(), 3), (PARTITIONED, 1)], ids=["replicas", "partitions"])
def test_every_rank_is_compared(tmp_path, capsys, module, last):
    assert check(tmp_path, module) == 0
    assert f"output0 of rank {last}" in capsys.readouterr().out


def test_a_wrong_sum_is_seen(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ranks, "combine", lambda op, parts: parts[0] * 2)
    assert check(tmp_path, PARTITIONED) == 1
    assert "does not match" in capsys.readouterr().out
