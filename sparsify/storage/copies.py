"""Copies, pickles and moves. Each goes through the file's document, so it keeps what a file does.

Unlike a file, they take the source model along, and whatever the user has hung on the module.
"""

import copy
import io
import json
import operator
import os
import pickle
import warnings
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sparsify.capture.copying import deep_copy
from sparsify.errors import SparsifyError, SparsifyWarning, one_line
from sparsify.ir.layer import Target
from sparsify.runtime.source import SourceModel
from sparsify.runtime.stand_in import StandIn
from sparsify.storage import container
from sparsify.storage.assembling import assemble
from sparsify.storage.attachments import attach, attachments, hand_over
from sparsify.storage.folders import write_folder
from sparsify.storage.prefused import is_as_good_as_fused
from sparsify.storage.python_parts import source_digest
from sparsify.storage.saving import describe_model
from sparsify.storage.values import sharing_classes


class CompiledModel(StandIn):
    """What `compile` and `load` return: a stand-in that can be copied, pickled and moved."""

    def __reduce__(self) -> Any:
        return reduced(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copied(self, memo)

    def __copy__(self) -> Any:
        return copied(self, None)

    def __reduce_package__(self, exporter: Any) -> Any:
        raise SparsifyError("torch.package cannot hold a compiled model; use sparsify.save")

    def _replicate_for_data_parallel(self) -> Any:
        raise SparsifyError(
            "nn.DataParallel cannot spread packed weights; give each GPU its own "
            "copy.deepcopy(fast).to(device)"
        )

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        """Writes a package whose class `module_name` runs this model."""
        write_folder(self, folder, module_name)

    def _call_method(self, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name == "fuse" and is_as_good_as_fused(self._root, args, kwargs):
            return self
        return super()._call_method(name, method, *args, **kwargs)

    def _move(self, device: torch.device) -> None:
        move(self, device)


@dataclass(frozen=True)
class _Parcel:
    text: str
    stored: dict[str, Tensor]
    classes: dict[str, Any]  # and, within a process, other objects that a copy shares
    source: SourceModel | None
    needs_source: bool  # it has Python parts, or has been changed since compiling
    device: torch.device


def copied(fast: StandIn, memo: dict[int, Any] | None) -> StandIn:
    """Without `deepcopy`'s memo, the copy shares the user's hooks and attributes."""
    root = fast._root
    twin = _open(
        _with_a_copied_source(_wrap(fast), "copied"), root.device, Target.of(root.device).name
    )
    extras = attachments(fast)
    if memo is not None:
        memo[id(fast)] = twin
        extras = copy.deepcopy(extras, memo)
    attach(twin, extras)
    twin._root.origin = root.origin
    return twin


def move(fast: StandIn, device: torch.device) -> None:
    """The source's modules move in place, as a user who holds one would expect."""
    _refuse_meta(device)
    root, parcel = fast._root, _wrap(fast)
    # A model that comes home gets back the choices that could not run while it was away.
    origin = root.origin or (parcel.text, _contents(parcel))
    if origin[1] == _contents(parcel):
        parcel = replace(parcel, text=origin[0])

    def go_to(place: torch.device) -> None:
        if parcel.source is not None:
            parcel.source.release()
            parcel.source.guards = []
        moved = _open(parcel, place, Target.of(root.device).name)
        if was_exposed and parcel.source is not None:
            parcel.source.expose()
        moved._root.origin = origin
        hand_over(fast, moved)
        fast._stand_for(moved._root)

    was_exposed = parcel.source is not None and parcel.source.is_exposed
    try:
        go_to(device)
    except Exception:
        parcel = replace(parcel, device=device)
        go_to(root.device)
        raise


def reduced(fast: StandIn) -> tuple[Any, ...]:
    root, parcel = fast._root, _with_a_copied_source(_wrap(fast), "pickled")
    source = None
    if parcel.source is not None:
        try:
            torch.save(parcel.source.model, buffer := io.BytesIO())
            source = _Bytes(buffer.getvalue())
        except Exception as error:
            if parcel.needs_source:
                raise SparsifyError(
                    f"this model needs its source, which cannot be pickled ({one_line(error)}); "
                    "define its classes and hooks at the top level of a module, or use "
                    "sparsify.save"
                ) from error
    # Pickle imports the classes. It could not find a local one; a named tuple gets a stand-in.
    kinds = {name: kind for name, kind in parcel.classes.items() if not name.startswith("object ")}
    classes = {name: kind for name, kind in kinds.items() if _is_importable(kind)}
    for name in kinds.keys() - classes.keys():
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
        "has_weights": parcel.source is not None and parcel.source.has_weights,
        "settings": list(parcel.source.changed_settings()) if parcel.source else [],
        "device": str(root.device),
        "target": Target.of(root.device).name,
        "destination": torch.empty(0, device=root.device),  # map_location moves this
        "origin": root.origin,
    }
    return unpickle, (container.VERSION, contents), attachments(fast), None, None, attach


def unpickle(version: int, contents: dict[str, Any]) -> StandIn:
    """Pickles name this function and `attach`, so both keep their names and their homes."""
    container.check_version(version, container.VERSION, "this pickle")
    home, device = torch.device(contents["device"]), contents["destination"].device
    source = None
    if contents["source"] is not None:
        model = _unpickle_source(contents, {str(home): str(device)})
        source = model if model is None else _source_of(model, contents)
    stored = safetensors.torch.load(_as_bytes(contents["tensors"]))
    parcel = _Parcel(
        contents["document"], stored, contents["classes"], source, contents["needs_source"], home
    )
    fast = _open(parcel, device, contents["target"])
    fast._root.origin = contents["origin"]
    return fast


def _source_of(model: nn.Module, contents: dict[str, Any]) -> SourceModel:
    has_weights = contents.get("has_weights")
    if has_weights is None:  # before version 3
        document = json.loads(contents["document"])
        paths = [entry["path"] for entry in document["python_parts"]]
        has_weights = "" in paths or source_digest(model, paths) == document["source_digest"]
    source = SourceModel(model, has_weights)
    source.inherit_settings(contents.get("settings", ()))
    return source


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
            f"this model needs its source, whose code is missing ({one_line(error)}); "
            "make the source model's classes importable"
        ) from error
    return source


def _wrap(fast: StandIn) -> _Parcel:
    root, classes = fast._root, dict[str, Any]()
    with sharing_classes(classes):
        document, stored = describe_model(root, with_python_state=False)
    changes = root.guard.changes() if root.guard else []
    needs_source = bool(document["python_parts"]) or any(read.how != "mode" for read in changes)
    text = container.to_text(document)
    return _Parcel(text, stored, classes, root.source_model, needs_source, root.device)


def _with_a_copied_source(parcel: _Parcel, action: str) -> _Parcel:
    if parcel.source is None:
        return parcel
    try:
        with torch.inference_mode(False):
            source = SourceModel(deep_copy(parcel.source.model), parcel.source.has_weights)
    except Exception as error:
        if parcel.needs_source or isinstance(error, torch.OutOfMemoryError):
            raise SparsifyError(
                f"this model cannot be {action}, because copying its source failed "
                f"({one_line(error)}); use sparsify.save and sparsify.load"
            ) from error
        return replace(parcel, source=None)
    source.inherit_settings(parcel.source.changed_settings())
    return replace(parcel, source=source)


def _refuse_meta(device: torch.device) -> None:
    if device.type == "meta":
        raise SparsifyError(
            "a compiled model cannot go to the meta device, which holds no weights; move the "
            "source model there, and compile again once it has weights"
        )


def _open(parcel: _Parcel, device: torch.device, last_target: str) -> StandIn:
    _refuse_meta(device)
    source = parcel.source
    # Python parts may keep tensors on the host on purpose; a source alone was only parked there.
    if source is not None and (device != parcel.device or not parcel.needs_source):
        with torch.inference_mode(False):
            source.model.to(device)
    with sharing_classes(parcel.classes):
        root, notes = assemble(
            json.loads(parcel.text), parcel.stored, source, device, "the model", is_a_copy=True
        )
    is_news = Target.of(device).name != last_target
    for note in notes:
        if is_news or "give way" in note:
            warnings.warn(note, SparsifyWarning, stacklevel=5)
    return CompiledModel(root)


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
