"""Constructs one of transformers' models again, for the tensors that its constructor computes."""

import copy
import threading
from typing import Any

from torch import nn


def without_weights(model: Any) -> Any:
    """A new model of the same class and configuration, whose parameters take no memory."""

    def on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != thread or parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    thread = threading.get_ident()  # the hook is called for every module in the process
    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        return type(model)(copy.deepcopy(model.config))
