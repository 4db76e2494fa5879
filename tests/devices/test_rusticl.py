"""Mesa's rusticl, a second OpenCL implementation, which flushes subnormals and says so."""

from pathlib import Path

import pytest

ICD = Path("/etc/OpenCL/vendors/rusticl.icd")


@pytest.mark.skipif(not ICD.exists(), reason="needs rusticl: apt install mesa-opencl-icd")
def test_a_devices_own_query_is_a_declaration(kcert):
    mesa = {"LP_CL": "1", "RUSTICL_ENABLE": "llvmpipe"}  # Older and newer releases' ways to list the CPU.
    [device] = [
        d["id"] for d in kcert("devices", "--json", **mesa).json["devices"] if "rusticl" in d["driver"]
    ]
    options = f"--device={device}", "--stack=opencl", "--contract=C-PRC-03", "--op=exp", "--level=quick"
    result = kcert("run", *options, "--no-audit", "--json", **mesa)
    assert result.status == 0, result.err
    assert result.checks("pass")["C-PRC-03", "exp", "float32"]["relied_on"] == ["subnormals = flush"]
    assert "CL_FP_DENORM" in result.predicate["runs"][0]["stack"]["declarations"][0]["source"]
