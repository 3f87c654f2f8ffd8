"""Lightning's modules, each of which exists under two import names."""


def in_trainer(module: str) -> tuple[str, str]:
    return f"lightning.pytorch.{module}", f"pytorch_lightning.{module}"


def in_fabric(module: str) -> tuple[str, str]:
    return f"lightning.fabric.{module}", f"lightning_fabric.{module}"
