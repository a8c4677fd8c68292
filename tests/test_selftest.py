from pathlib import Path

import pytest

import trtflow
from conftest import HAS_GPU, run
from trtflow.selftest.checks import CHECKS


@pytest.mark.slow
def test_every_check_passes_whatever_the_users_config():
    Path("conf").mkdir()
    Path("conf/trtflow.yaml").write_text("defaults: [trtflow_defaults, _self_]\ndims: {other: 3}")
    facts = run("pipeline=selftest").description.facts
    rows = {name: facts[f"check {name}"] for name in CHECKS}
    ran = [row for row in rows.values() if not row.startswith("left out")]
    assert len(ran) >= 7 and all(row.startswith("verified" if HAS_GPU else "built") for row in ran)
    assert "TensorRT" in facts["library"] and str(Path.cwd()) not in str(facts)


def test_a_check_that_hangs_fails_and_the_table_is_still_there():
    with pytest.raises(trtflow.RunFailed, match="fp32, state") as caught:
        run("pipeline=selftest", "selftest.checks=[fp32,state]", "selftest.timeout=0.01")
    facts = caught.value.result.description.facts
    assert facts["check state"].startswith("FAILED: did not finish") and facts["onnx"]
