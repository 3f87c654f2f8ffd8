"""Imports the libraries once, before the scenarios fork, for that takes longer than they do."""

from contextlib import suppress
from pkgutil import resolve_name

from fxtl_autopatch._races.harness import Skip
from fxtl_autopatch._races.libraries import library

for name in (
    "transformers:Trainer",
    "diffusers:ModelMixin",
    "peft:PeftModel",
    "lightning:Fabric",
    "pytorch_lightning:Trainer",
):
    with suppress(Skip):
        library(name.partition(":")[0])
        resolve_name(name)
