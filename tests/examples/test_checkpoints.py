import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_demo(capsys):
    demo = runpy.run_path(str(EXAMPLES / "demo.py"))
    demo["SHAPES"].update(dict.fromkeys(demo["SHAPES"], (192, 300)))
    demo["main"]()
    assert "bit for bit" in capsys.readouterr().out


def test_smollm2_through_block_fp8(capsys):
    pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLES / "smollm2_fp8.py"))
    try:
        pytest.importorskip("huggingface_hub").model_info(example["MODEL"], timeout=10)
    except Exception as error:
        pytest.skip(f"the Hub is unreachable: {error}")
    example["main"]()
    report = capsys.readouterr().out
    assert "in 210 matrices" in report and "Paris" in report
