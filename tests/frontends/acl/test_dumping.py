"""The dump configuration of aclInit and aclmdlSetDump."""

import json

import pytest

from davsim import open_file, verify
from support.cpp import EXAMPLES, build, run

ON = {"dump_path": "dump", "dump_list": [{}], "dump_op_switch": "on"}


@pytest.fixture(scope="module")
def tcg(home, tmp_path_factory):
    return build(home, EXAMPLES / "tcg_preprocess.cpp", tmp_path_factory.mktemp("tcg") / "tcg")


def dumped(folder, *command, **dump):
    (folder / "dump").mkdir()
    (folder / "acl.json").write_text(json.dumps({"dump": ON | dump, "profiler": {}}), "utf-8-sig")
    ran = run(*command, "acl.json", cwd=folder)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return sorted((folder / "dump").glob("*/0/*")), ran.stderr


def test_a_full_dump_verifies(tcg, tmp_path):
    files, said = dumped(tmp_path, tcg, dump_mode="all")
    assert said == ""
    assert "aclnnWeightQuantPreprocess_0_L0.TransData" in {f.name.rsplit(".", 3)[0] for f in files}
    calls = verify(tmp_path / "dump").calls
    assert [(call.verdict, call.synthetic) for call in calls] == [("match", True)] * 2


def test_the_default_mode_dumps_only_outputs(tcg, tmp_path):
    files, _ = dumped(tmp_path, tcg)
    assert {tensor.role for file in files for tensor in open_file(file).tensors} == {"output"}


@pytest.mark.parametrize("setting", [{"dump_level": "op"}, {"dump_op_switch": "off"}])
def test_a_configuration_that_dumps_nothing_says_so(tcg, tmp_path, setting):
    files, said = dumped(tmp_path, tcg, **setting)
    assert (files, *[key in said for key in setting]) == ([], True)


def test_a_dump_covers_the_calls_planned_while_it_is_on(scenarios, tmp_path):
    files, said = dumped(tmp_path, scenarios, "dump_at_run_time", dump_data="stats")
    (file,) = (each for each in files if "_L2." in each.name)
    assert file.read_text().splitlines()[1] == "Output,0,32,DT_FLOAT,ND,8,8,1,4.5,8,0,0,0"
    assert open_file(file).kind == "statistics"
    assert "dump-too-late" in said


def test_bad_configurations(scenarios, tmp_path):
    (tmp_path / "dump").mkdir()
    configurations = [
        ("{", 100006),
        ("[]", 100006),
        ("[" * 100_000, 100006),
        ({"dump": []}, 100009),
        ({"dump": {"dump_op_switch": "on"}}, 100009),
        ({"dump": ON | {"dump_path": "absent"}}, 100009),
        ({"dump": ON | {"dump_path": "card:dump"}}, 100009),
        ({"dump": ON | {"dump_mode": "both"}}, 100009),
        ({"dump": ON}, 0),
        ({"dump": ON}, 0),
        ({"dump": ON | {"dump_mode": "all"}}, 100000),
    ]
    names = [f"配置 {index}.json" for index in range(len(configurations))]
    for name, (content, _) in zip(names, configurations, strict=True):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    statuses = run(scenarios, "init", *names, cwd=tmp_path).stdout.split()
    assert statuses == [str(status) for _, status in configurations]
