"""What a deployment made of its settings, as measured and predicted results both record it."""

import dataclasses
from typing import Any

from ..models.deployment import Deployment
from ..models.formats import PACKED
from ..models.weights.weight_formats import encoding_names
from .results import model_shape


def resolved(deployment: Deployment) -> dict[str, Any]:
    return {
        "model_shape": model_shape(deployment.architecture),
        "planned_device_bytes": deployment.plan.device_bytes,
        "host_pool_bytes": deployment.plan.host_bytes,
        "disk_bytes": deployment.plan.disk_bytes,
        "resident_experts": deployment.resident_share,
        "pack_experts": deployment.format == PACKED,
        "expert_format": deployment.format.name,
        "weight_formats": encoding_names(deployment.architecture),
        **(dataclasses.asdict(deployment.limits) if deployment.limits else {}),
    }
