"""Lightning's `reset_seed()` and its samplers take another trial's seed.

`seed_everything` leaves the seed in `os.environ`. Now each trial reads back its own seed.
"""

from fxtl_autopatch._patches.libraries._environment import own_environment
from fxtl_autopatch._patches.libraries._lightning import in_fabric, in_trainer
from fxtl_autopatch._rewrite.patch import Patch

PATCH = Patch("reset_seed() going back to another trial's seed", needs=())

PATCH.step(*in_fabric("utilities.seed"))(own_environment("seed_everything", "reset_seed"))
PATCH.step(*in_fabric("utilities.data"))(own_environment("_auto_add_worker_init_fn"))
PATCH.step(*in_fabric("fabric"))(
    own_environment("Fabric._get_distributed_sampler", through="os.getenv")
)
PATCH.step(*in_trainer("trainer.connectors.data_connector"))(
    own_environment("_get_distributed_sampler", through="os.getenv")
)
