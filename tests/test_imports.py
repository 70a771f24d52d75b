"""Imports run one way, between modules and between folders."""

import ast
import collections
import graphlib
from pathlib import Path

import sparsify

ROOT = Path(sparsify.__file__).parent


def imports():
    """Also those inside functions, and those only for type checkers."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.rglob("*.py")
    }
    for importer, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sparsify"):
                package = node.module.removeprefix("sparsify").lstrip(".")
                for alias in node.names:
                    inner = f"{package}.{alias.name}".lstrip(".")
                    yield importer, inner if inner in paths else package


def order_of(edges):
    graph = collections.defaultdict(set)
    for importer, imported in edges:
        graph[importer] |= {imported} - {importer}
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_there_is_no_cycle():
    edges = list(imports())
    assert len(order_of(edges)) > 100
    folders = order_of((a.split(".")[0], b.split(".")[0]) for a, b in edges)
    layers = ["ir", "kernels", "runtime", "passes", "fusion", "calibration", "storage"]
    assert [folder for folder in folders if folder in layers] == layers


def test_kernels_never_see_fx():
    paths = [*(ROOT / "kernels").rglob("*.py"), *(ROOT / "ir").rglob("*.py")]
    names = {
        alias.name
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom | ast.Import)
        for alias in node.names
    }
    assert "Tensor" in names and names.isdisjoint({"fx", "torch.fx"})
