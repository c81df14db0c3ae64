"""Batched dots are already the fast form on a CPU."""

from .reference import expand as expand
from .reference import outer as outer
from .reference import shrink as shrink
from .reference import unsupported as unsupported
