"""Counts who uses each of a fixed number of places, and keeps unused ones that have a key."""

from collections import OrderedDict


class Store:
    """The places are blocks of the KV cache, or snapshots. A keyed one stays until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.place_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._num_users: list[int] = []  # of each place that has ever been used
        self._freed: list[int] = []  # unused, and holding nothing of value
        self._evictable: OrderedDict[int, None] = OrderedDict()  # unused but keyed, oldest first

    @property
    def num_free(self) -> int:
        untouched = self.size - len(self._num_users)
        return untouched + len(self._freed) + len(self._evictable)

    def is_used(self, place: int) -> bool:
        return self._num_users[place] > 0

    def take(self) -> int:
        """Returns a freed place, else an untouched one, else the least recently used."""
        if self._freed:
            place = self._freed.pop()
        elif len(self._num_users) < self.size:
            place = len(self._num_users)
            self._num_users.append(0)
        else:
            place, _ = self._evictable.popitem(last=False)
            del self.place_of[self._key_of.pop(place)]
        self._num_users[place] = 1
        return place

    def share(self, place: int) -> None:
        """Adds a user to a place that was found by its key."""
        self._evictable.pop(place, None)
        self._num_users[place] += 1

    def publish(self, place: int, key: bytes) -> None:
        """Lets others find a place, unless another already has this key."""
        if key not in self.place_of:
            self.place_of[key] = place
            self._key_of[place] = key

    def release(self, place: int) -> None:
        self._num_users[place] -= 1
        if self._num_users[place] > 0:
            return
        if place in self._key_of:
            self._evictable[place] = None
        else:
            self._freed.append(place)

    def forget(self, key: bytes) -> None:
        """Frees the place that has this key, if there is one and no one uses it."""
        place = self.place_of.get(key)
        if place is not None and not self.is_used(place):
            del self._evictable[place], self._key_of[place], self.place_of[key]
            self._freed.append(place)
