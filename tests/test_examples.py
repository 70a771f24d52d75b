import runpy
from pathlib import Path


def test_the_demo_prints_a_report_and_matches_its_source(capsys):
    ran = runpy.run_path(Path(__file__).parents[1] / "examples" / "demo.py")
    assert "layer4.1.conv2" in capsys.readouterr().out
    assert ran["error"] < 1e-2
