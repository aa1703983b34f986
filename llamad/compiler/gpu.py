"""The `gpu` setting, resolved against the cards that are there."""

import os

from llamad.config.model import ModelConfig
from llamad.hardware import nvidia
from llamad.plan import pinning
from llamad.problems import Invalid


def resolve(config: ModelConfig) -> pinning.Pin:
    wanted = config["gpu"]
    if wanted != "none":
        nvidia.create_nodes()
    if wanted == "auto":
        return pinning.AUTO_ON_WSL if os.path.exists("/dev/dxg") else pinning.AUTO
    if "CUDA_VISIBLE_DEVICES" in config.env:
        raise Invalid("`gpu` and CUDA_VISIBLE_DEVICES under [env] both choose cards", "keep `gpu` alone")
    if wanted == "none":
        return pinning.NONE
    try:
        return pinning.pin(wanted, nvidia.cards())
    except Invalid as fault:
        if nvidia.present():
            raise
        message = f"`gpu` pins NVIDIA cards, and {fault.message}"
        raise Invalid(message, 'on other cards use gpu = "auto" and `device` under [server]') from None
