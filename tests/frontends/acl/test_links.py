from pathlib import Path

from support.cpp import build, run


def test_a_running_program_is_told_that_its_weight_changed(home, tmp_path):
    program = build(home, Path(__file__).with_name("changed_weight.cpp"), tmp_path / "program")
    ran = run(program)
    assert ran.returncode == 0
    assert ran.stderr.startswith("davsim: warning: aclnnQuantMatmulWeightNz: part-changed\n")
    assert "1,024 bytes have changed" in " ".join(ran.stderr.split())
