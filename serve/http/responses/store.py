"""The responses that `previous_response_id` can name. They are kept in memory, as JSON, up to a size."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from ..errors import ApiError

_ENTRY_BYTES = 400  # What Python takes to hold one, beside its JSON.


class Stored(NamedTuple):
    conversation: bytes  # Every item before the response's own, so that it outlives the responses that it follows.
    response: bytes

    @property
    def size(self) -> int:
        return len(self.conversation) + len(self.response) + _ENTRY_BYTES


class ResponseStore:
    """The least recently used go first. Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.RLock()

    def put(self, identity: str, entry: Stored) -> None:
        """One that is larger than the whole store is not kept."""
        if entry.size > self._limit:
            return
        with self._lock:
            self._entries[identity] = entry
            self.size += entry.size
            while self.size > self._limit:
                self.size -= self._entries.popitem(last=False)[1].size

    def get(self, identity: str, param: str | None = None) -> Stored:
        with self._lock:
            if identity not in self._entries:
                message = (
                    f"The response {identity!r} is not stored: it had store set to false, the server has restarted, "
                    "or it had no room (--response_store_size); send the whole conversation in input"
                )
                raise ApiError(400 if param else 404, message, param, param and "previous_response_not_found")
            self._entries.move_to_end(identity)
            return self._entries[identity]

    def remove(self, identity: str) -> None:
        with self._lock:
            self.size -= self.get(identity).size
            del self._entries[identity]
