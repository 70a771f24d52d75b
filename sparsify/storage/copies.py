"""Copies, pickles and moves. Each goes through the file's document, so it keeps what a file does.

Unlike a file, they take the source model along, and whatever the user has hung on the module.
"""

import copy
import io
import json
import operator
import pickle
import warnings
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sparsify.errors import SparsifyError, SparsifyWarning, one_line
from sparsify.kernels.layer import Target
from sparsify.runtime.module import CompiledModule
from sparsify.storage import container
from sparsify.storage.attachments import attach, attachments, hand_over
from sparsify.storage.loading import assemble
from sparsify.storage.saving import describe_model
from sparsify.storage.source_copy import copy_source
from sparsify.storage.values import sharing_classes


@dataclass(frozen=True)
class _Parcel:
    text: str
    stored: dict[str, Tensor]
    classes: dict[str, type]
    source: nn.Module | None
    needs_source: bool  # parts stayed Python
    device: torch.device


def copied(root: CompiledModule, memo: dict[int, Any] | None) -> CompiledModule:
    """Without `deepcopy`'s memo, the copy shares the user's hooks and attributes."""
    parcel = _wrap(root, "copied")
    twin = _open(parcel, root.device, Target.of(root.device).name)
    extras = attachments(root)
    if memo is not None:
        memo[id(root)] = twin
        extras = copy.deepcopy(extras, memo)
    attach(twin, extras)
    twin.origin = root.origin
    return twin


def move(root: CompiledModule, device: torch.device) -> None:
    """Changes `root` only once its replacement stands ready."""
    parcel = _wrap(root, "moved")
    # A model that comes home gets back the choices that could not run while it was away.
    origin = root.origin or (parcel.text, _contents(parcel))
    if origin[1] == _contents(parcel):
        parcel = replace(parcel, text=origin[0])
    moved = _open(parcel, device, Target.of(root.device).name)
    moved.origin = origin
    hand_over(root, moved)
    # fx keeps the graph's code in the class.
    root.__class__, root.__dict__ = type(moved), vars(moved)
    root.graph.owning_module = root


def reduced(root: CompiledModule) -> tuple[Any, ...]:
    parcel = _wrap(root, "pickled")
    source = None
    if parcel.source is not None:
        try:
            torch.save(parcel.source, buffer := io.BytesIO())
            source = _Bytes(buffer.getvalue())
        except Exception as error:
            if parcel.needs_source:
                raise SparsifyError(
                    f"parts of this model stayed Python and cannot be pickled ({one_line(error)}); "
                    "define their classes and hooks at the top level of a module, or use "
                    "sparsify.save"
                ) from error
    # Pickle imports the classes. It could not find a local one; a named tuple gets a stand-in.
    classes = {name: kind for name, kind in parcel.classes.items() if _is_importable(kind)}
    for name in parcel.classes.keys() - classes.keys():
        if not hasattr(parcel.classes[name], "_fields"):
            raise SparsifyError(
                f"the model takes or returns a {parcel.classes[name].__qualname__}, which pickle "
                "could not find again; define it at the top level of a module"
            )
    contents = {
        "document": parcel.text,
        "tensors": _Bytes(safetensors.torch.save(parcel.stored)),
        "classes": classes,
        "source": source,
        "needs_source": parcel.needs_source,
        "device": str(root.device),
        "target": Target.of(root.device).name,
        "destination": torch.empty(0, device=root.device),  # map_location moves this
        "origin": root.origin,
    }
    return unpickle, (container.VERSION, contents), attachments(root), None, None, attach


def unpickle(version: int, contents: dict[str, Any]) -> CompiledModule:
    """Pickles name this function and `attach`, so both keep their names and their homes."""
    container.check_version(version, container.VERSION, "this pickle")
    home, device = torch.device(contents["device"]), contents["destination"].device
    source = None
    if contents["source"] is not None:
        source = _unpickle_source(contents, {str(home): str(device)})
    stored = safetensors.torch.load(_as_bytes(contents["tensors"]))
    parcel = _Parcel(
        contents["document"], stored, contents["classes"], source, contents["needs_source"], home
    )
    root = _open(parcel, device, contents["target"])
    root.origin = contents["origin"]
    return root


def _unpickle_source(contents: dict[str, Any], places: dict[str, str]) -> nn.Module | None:
    # On a GPU, weights that were waiting on the host come back through `_open`.
    places.pop("cpu", None)
    try:
        with torch.inference_mode(False):
            file = io.BytesIO(_as_bytes(contents["source"]))
            source: nn.Module = torch.load(file, places, weights_only=False)
    except (ImportError, AttributeError) as error:
        if not contents["needs_source"]:
            return None
        raise SparsifyError(
            f"parts of this model stayed Python, and their code is missing ({one_line(error)}); "
            "make the source model's classes importable"
        ) from error
    return source


def _wrap(root: CompiledModule, action: str) -> _Parcel:
    if root.report is None:
        raise SparsifyError(
            f"a part of a compiled model cannot be {action} by itself; use the whole model that "
            "sparsify.compile returned"
        )
    classes: dict[str, type] = {}
    with sharing_classes(classes):
        document, stored = describe_model(root, with_python_state=False)
    needs_source = bool(document["python_parts"])
    try:
        source = copy_source(root)
    except Exception as error:
        if needs_source or isinstance(error, torch.OutOfMemoryError):
            raise SparsifyError(
                f"this model cannot be {action}, because copying its source failed "
                f"({one_line(error)}); use sparsify.save and sparsify.load"
            ) from error
        source = None
    return _Parcel(container.to_text(document), stored, classes, source, needs_source, root.device)


def _open(parcel: _Parcel, device: torch.device, last_target: str) -> CompiledModule:
    if device.type == "meta":
        raise SparsifyError(
            "a compiled model cannot go to the meta device, which holds no weights; move the "
            "source model there, and compile again once it has weights"
        )
    source = parcel.source
    # Python parts may keep tensors on the host on purpose; a source alone was only parked there.
    if source is not None and (device != parcel.device or not parcel.needs_source):
        with torch.inference_mode(False):
            source.to(device)
    with sharing_classes(parcel.classes):
        root, notes = assemble(
            json.loads(parcel.text), parcel.stored, source, device, "the model", twin_has_state=True
        )
    is_news = Target.of(device).name != last_target
    for note in notes:
        if is_news or "give way" in note:
            warnings.warn(note, SparsifyWarning, stacklevel=5)
    return root


def _contents(parcel: _Parcel) -> str:
    """Changes with the weights and what the graphs assume, but not with the device."""
    document = json.loads(parcel.text)
    assumed = [document["source_digest"], [part["guard"] for part in document["parts"]]]
    graphs = [[node["op"] for node in part["nodes"]] for part in document["parts"]]
    return container.digest(parcel.stored, container.to_text([assumed, graphs]))


def _is_importable(kind: type) -> bool:
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


@dataclass(frozen=True)
class _Bytes:
    """Unpickles as bytes, or as a tensor where the protocol would write bytes as longer text.

    It cannot always be a tensor: multiprocessing would share that, and it is gone too soon.
    """

    content: bytes

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if protocol > 2:
            return bytes, (self.content,)
        return operator.itemgetter(0), (
            [torch.frombuffer(bytearray(self.content), dtype=torch.uint8)],
        )


def _as_bytes(content: Tensor | bytes) -> bytes:
    return content if isinstance(content, bytes) else content.cpu().numpy().tobytes()
