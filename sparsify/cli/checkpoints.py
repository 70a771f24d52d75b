"""Loads a checkpoint into a model, as people save them."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsify.cli.output import say
from sparsify.cli.pickles import Inert, weights_of
from sparsify.cli.tensor_files import read_file
from sparsify.errors import SparsifyError, one_line
from sparsify.reporting.text import listing, shape

State = dict[str, Any]
_USUAL_ENTRIES = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_WRAPPERS = ("module", "_orig_mod")  # DataParallel's, and torch.compile's
_COUNTERS = ("total_ops", "total_params", "n_averaged")  # left by thop, and by weight averaging
# The suffixes of a masked weight's two halves: torch.nn.utils.prune's, then torch.ao.pruning's.
_MASKINGS = (("_orig", "_mask"), (".original", ".0.mask"))
_DEEPEST = 4
_IN_A_FOLDER = ("*.safetensors.index.json", "*.index.json", "*.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"-\d+-of-\d+(?=\.\w+$)")


class _Pickled(dict[str, Any]):
    """The weights of a whole pickled model, whose layers may differ from those of any other."""

    kind: str


def load_checkpoint(model: nn.Module, path: Path, entry: str | None) -> None:
    path, own = _whole(path), model.state_dict()
    names = {_unwrapped(name): name for name in own}
    state = _choose(path, dict(_places(read_file(path))), names.keys(), entry)
    if isinstance(state, _Pickled):
        raise SparsifyError(
            f"{path} holds a pickled {state.kind}, and building that could run any code; if you "
            "trust the file, load it in Python and torch.save(model.state_dict(), ...)"
        )
    state = {names.get(key, key): value for key, value in _fitted(state, names.keys()).items()}
    misshapen = [
        f"{key} is {shape(state[key].shape)}, not {shape(wanted.shape)}"
        for key, wanted in own.items()
        if isinstance(state.get(key), Tensor) and _has_shape(wanted)
        if state[key].shape != wanted.shape and max(state[key].numel(), wanted.numel()) > 1
    ]
    if misshapen:
        raise _mismatch(path, {"has other shapes": misshapen})
    given: Any = collections.OrderedDict(state)
    given._metadata = getattr(own, "_metadata", None)
    try:
        missing, unexpected = model.load_state_dict(given, strict=False)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise SparsifyError(f"{path} does not fit the model: {cause}") from error
    except Exception as error:
        raise SparsifyError(f"the model cannot load {path} ({one_line(error)})") from error
    # safetensors keeps one name of a tied weight.
    loaded = {own[key].data_ptr() for key in state if _has_shape(own.get(key))}
    missing = [
        key
        for key in missing
        if not key.endswith("num_batches_tracked")
        and not (_has_shape(own.get(key)) and own[key].data_ptr() in loaded)
    ]
    if missing or unexpected:
        raise _mismatch(path, {"lacks": missing, "has the unknown": unexpected})


def _whole(path: Path) -> Path:
    """The file that a folder stands for, or the index of a shard."""
    if path.is_dir():
        found = next(filter(None, (sorted(path.glob(pattern)) for pattern in _IN_A_FOLDER)), [])
        if len(found) != 1:
            held = listing([file.name for file in found]) if found else "no safetensors or index"
            raise SparsifyError(f"the folder {path} holds {held}; name the checkpoint's own file")
        return found[0]
    index = path.with_name(f"{_SHARD.sub('', path.name)}.index.json")
    return index if _SHARD.search(path.name) and index.is_file() else path


def _mismatch(path: Path, problems: dict[str, list[str]]) -> SparsifyError:
    found = "; it ".join(f"{what}: {listing(keys, 4)}" for what, keys in problems.items() if keys)
    return SparsifyError(
        f"{path} does not fit the model: it {found}; name the model that it was saved from, with "
        "any --arg that it needs, such as num_classes=10"
    )


def _places(content: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], State]]:
    """Every mapping that holds tensors, and each prefix of its keys, as Lightning's `model.`."""
    if len(place) > _DEEPEST or not isinstance(content, Mapping | list | tuple):
        return
    if isinstance(content, Inert) and (weights := weights_of(content)):
        pickled = _Pickled({_unwrapped(key): value for key, value in weights.items()})
        pickled.kind = content.name
        yield place, pickled
    items = content.items() if isinstance(content, Mapping) else enumerate(content)
    entries = {str(key): value for key, value in items}
    state = {
        _unwrapped(key): value
        for key, value in entries.items()
        if isinstance(value, Tensor) or key.endswith("_extra_state")
    }
    if state:
        yield place, state
    groups: dict[str, State] = collections.defaultdict(dict)
    for key, value in state.items():
        if "." in key:
            groups[key.partition(".")[0]][key.partition(".")[2]] = value
    for key, value in (*entries.items(), *groups.items()):
        yield from _places(value, (*place, key))


def _choose(
    path: Path, places: dict[tuple[str, ...], State], wanted: Iterable[str], entry: str | None
) -> State:
    if not places:
        raise SparsifyError(f"{path} holds no named tensors; save the model's state_dict()")
    weights = {_weight_of(key) for key in wanted}
    scores = {p: len(weights & set(map(_weight_of, state))) for p, state in places.items()}
    if entry is not None:
        most = max(scores.values())
        fitting = [".".join(place) for place in places if scores[place] == most and place]
        scores = {p: score for p, score in scores.items() if f".{entry}." in f".{'.'.join(p)}."}
        if not scores:
            others = f"try {listing(fitting)}" if fitting else "leave --weights-key out"
            raise SparsifyError(f"{path} has no weights under {entry!r}; {others}")
    most = max(scores.values())
    best = [place for place in scores if scores[place] == most]
    if not most:
        return places[best[0]]
    # The model itself may lack a few keys that its average has.
    best += [
        place
        for place, score in scores.items()
        if most > score >= most / 2 and not any(place[: len(other)] == other for other in best)
    ]
    if len(best) == 1:
        return places[best[0]]
    usual = [place for place in best if set(place) <= set(_USUAL_ENTRIES)]
    choices = listing([".".join(place) for place in best if place])
    if len(usual) != 1:
        raise SparsifyError(f"{path} holds several models: {choices}; pick one with --weights-key")
    taken = ".".join(usual[0]) or "the top level"
    say("note", f"{path.name} holds {choices}; taking {taken}, unless you pass --weights-key")
    return places[usual[0]]


def _fitted(saved: State, wanted: Iterable[str]) -> State:
    """With masks applied or taken apart, whichever the model has."""
    keys = set(wanted)
    state = {
        key: value.to_dense() if isinstance(value, Tensor) else value
        for key, value in saved.items()
        if key in keys or key.rpartition(".")[2] not in _COUNTERS
    }
    for key in [key for key in state if key not in keys]:
        for values, mask in _MASKINGS:
            stem = key.removesuffix(values)
            if key.endswith(values) and stem + mask in state:
                if state[key].shape != state[stem + mask].shape:
                    raise SparsifyError(f"{stem + mask} is not shaped like {key} in the checkpoint")
                weight = state.pop(key)
                name = stem.replace("parametrizations.", "")
                state[name] = weight * state.pop(stem + mask).to(weight.dtype)
    for key in [key for key in state if key not in keys and f"{key}_mask" in keys]:
        if f"{key}_orig" in keys:
            state[f"{key}_orig"] = weight = state.pop(key)
            state[f"{key}_mask"] = torch.ne(weight, 0)
    return state


def _unwrapped(key: str) -> str:
    *path, name = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), name])


def _weight_of(key: str) -> str:
    """The same however the weight is masked."""
    return re.sub(r"parametrizations\.|(_orig|_mask|\.original|\.0\.mask)$", "", key)


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
