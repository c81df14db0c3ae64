"""Generating text: the engine, its HTTP server, and the public Python API."""

from ..paging.errors import UserError
from .api import LLM, Completion
from .request import SamplingParams, Token

__all__ = ["LLM", "Completion", "SamplingParams", "Token", "UserError"]
