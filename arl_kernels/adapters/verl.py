"""Importing this module replaces verl's fused head, and registers the losses arl_ppo, arl_gspo, arl_cispo and arl_sapo.

Name it in `actor_rollout_ref.model.external_lib`, so that every worker imports it.
"""

from arl_kernels.adapters._host import require_version

require_version("verl", at_least="0.9.1", below="0.10")

from arl_kernels.adapters import _verl_head, _verl_losses  # noqa: E402

_verl_head.install()
_verl_losses.register()
