"""The source model inside a compiled one, copied back out with its own forwards."""

import copy
import types

import torch
from torch import nn

from sparsify.capture.closures import rebind_closures
from sparsify.capture.copying import _shared_and_detached
from sparsify.runtime.module import CompiledModule


def copy_source(root: CompiledModule) -> nn.Module | None:
    """None if the model was loaded without its source. Hooks' outside owners stay shared."""
    model = root.python_model
    if model is None and root.source is not None:
        model = root.source.module
    if model is None:
        return None
    sources = [part.source for part in root.nested if part.source is not None]
    with torch.inference_mode(False):
        memo = _shared_and_detached(model)
        for source in sources:
            installed = vars(source.module)["forward"]
            memo[id(installed)] = installed  # replaced below, so the graph need not be copied
        twin = copy.deepcopy(model, memo)
        for source in sources:
            own = vars(memo[id(source.module)])
            own["forward"] = copy.deepcopy(source.forward, memo)
            if source.forward == types.MethodType(type(source.module).forward, source.module):
                del own["forward"]
        rebind_closures(twin, memo)
    return twin
