"""What `sparsify layer` found, for scripts and for people."""

from typing import Any

import torch

from sparsify.calibration.bench import Bench
from sparsify.cli.racing import Result
from sparsify.ir.layer import DTYPE_NAMES
from sparsify.reporting.data import percent
from sparsify.reporting.text import figure, page, ratio, shape, table, wrapped


def best_of_each(results: list[Result]) -> list[Result]:
    best: dict[str, Result] = {}
    for result in sorted(results, key=lambda result: result.microseconds or torch.inf):
        best.setdefault(result.kernel.name, result)
    return list(best.values())


def as_data(bench: Bench, out_dtype: torch.dtype, results: list[Result]) -> dict[str, Any]:
    (layer,), ((weight, _),) = bench.region.layers, bench.constants.weights
    operations = 2 * layer.output_pixels * weight.numel()
    entries = [
        {
            "kernel": result.kernel.name,
            "config": str(result.config),
            "microseconds": result.microseconds,
            "tflops": ratio(operations / 1e6, result.microseconds),
            "max_error": result.max_error,
            "rms_error": result.rms_error,
            "rejected": result.rejected,
        }
        for result in results
    ]
    return {
        "device": layer.target.name,
        "operation": "linear" if layer.is_linear else "conv2d",
        "input_shape": layer.input_shape,
        "weight_shape": tuple(weight.shape),
        "output_shape": layer.output_shape,
        "dtype": DTYPE_NAMES[layer.dtype],
        "out_dtype": DTYPE_NAMES[out_dtype],
        "tf32": layer.allow_tf32,
        "sparsity": 1 - int(torch.count_nonzero(weight)) / weight.numel(),
        "results": entries,
    }


def refused(kernel: str, why: str) -> dict[str, Any]:
    figures = dict.fromkeys(("microseconds", "tflops", "max_error", "rms_error"))
    return {"kernel": kernel, "config": "", **figures, "rejected": why}


def as_text(data: dict[str, Any]) -> str:
    axes = 2 if data["operation"] == "linear" else 4
    x, weight, out = (shape(data[f"{name}_shape"][:axes]) for name in ("input", "weight", "output"))
    heading = [
        f"{data['operation']} on {data['device']}",
        f"input {x} {data['dtype']}{' (TF32)' * data['tf32']}, weight {weight} with "
        f"{percent(data['sparsity'])} zeros, output {out} {data['out_dtype']}",
    ]
    timed = [entry for entry in data["results"] if entry["microseconds"]]
    dense = min((e["microseconds"] for e in timed if e["kernel"] == "dense"), default=None)
    header = ["kernel", "config", "us", "speed", "TFLOP/s", "RMS error", "largest"]
    rows = [
        [
            entry["kernel"],
            entry["config"],
            figure(entry["microseconds"]),
            figure(ratio(dense, entry["microseconds"]), ".2f", "x"),
            figure(entry["tflops"], ".3g" if entry["tflops"] < 100 else ",.0f"),
            figure(entry["rms_error"], ".1e"),
            figure(entry["max_error"], ".1e"),
        ]
        for entry in sorted(timed, key=lambda entry: entry["microseconds"])
    ]
    refusals = dict.fromkeys(f"{e['rejected']}." for e in data["results"] if e["rejected"])
    if not timed:  # the card is not here
        header = header[:2]
        rows = [[e["kernel"], e["config"]] for e in data["results"] if not e["rejected"]]
    return page(wrapped(heading), table(header, rows, header[:2]), wrapped(refusals))
