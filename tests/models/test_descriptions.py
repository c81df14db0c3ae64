"""`configs/models` against the parameter counts that the models are known by."""

import dataclasses

import numpy as np
import pytest

from pagedmoe.configs import config_names
from pagedmoe.models.model import weight_demand
from pagedmoe.models.weights.source import open_model

BILLIONS = {
    "deepseek-v3": 671.0,
    "glm-4.7-flash": 29.9,
    "gpt-oss-120b": 116.8,
    "gpt-oss-20b": 20.9,
    "gemma4-26b-a4b": 25.2,
    "gemma4-31b": 30.7,
    "glm-4.5": 352.8,
    "glm-4.5-air": 106.9,
    "granite-3.1-1b-a400m": 1.3,
    "llama-3.1-8b": 8.0,
    "mixtral-8x7b": 46.7,
    "qwen3-30b-a3b": 30.5,
    "qwen3-8b": 8.2,
    "qwen3.5-27b": 26.9,
    "qwen3.5-35b-a3b": 34.7,
    "qwen3.8-flash-next": 125.7,  # And 51.2 in its table of n-grams.
}


@pytest.mark.parametrize("name", config_names("models"))
def test_parameter_count(name):
    demand = weight_demand(dataclasses.replace(open_model(name).architecture, encodings=()), np.dtype(np.uint8))
    assert round((demand.weights + demand.all_experts) / 1e9, 1) == BILLIONS[name]
