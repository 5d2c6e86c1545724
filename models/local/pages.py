"""Which pages of the cache are free, and which hold a prefix that may be asked for again."""

import heapq
from array import array
from collections import OrderedDict
from hashlib import blake2b


class PageTable:
    """One sequence's pages.

    A full page is named by a hash of the tenant and all tokens up to its end, so a name never
    matches across tenants.
    """

    def __init__(self, tenant: str) -> None:
        self.pages: list[int] = []
        self.named = 0
        """How many leading pages have been offered for sharing."""
        self._root = blake2b(tenant.encode(), digest_size=16, person=b"tenant").digest()
        self._names: list[bytes] = []

    def name(self, index: int, tokens: list[int], page_size: int) -> bytes:
        while (known := len(self._names)) <= index:
            page = array("I", tokens[known * page_size : (known + 1) * page_size]).tobytes()
            before = self._names[-1] if known else self._root
            self._names.append(blake2b(before + page, digest_size=16).digest())
        return self._names[index]


class PagePool:
    def __init__(self, count: int, page_size: int) -> None:
        self.page_size = page_size
        self._users = [0] * count
        self._blank = list(range(count))  # A heap: low pages first keeps sequences unbroken.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Named and unused, oldest first.
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def use(self) -> float:
        return 1 - self.free / len(self._users)

    def reuse(self, table: PageTable, tokens: list[int], computed: int) -> int:
        """Take over cached pages that go on from `computed`, and return the new count.

        The last token is always left to compute, since its logits are needed.
        """
        size = self.page_size
        for index in range(computed // size, (len(tokens) - 1) // size):
            page = self._by_name.get(table.name(index, tokens, size))
            if page is None:
                break
            self._users[page] += 1
            self._idle.pop(page, None)
            for replaced in table.pages[index : index + 1]:
                self._give_back(replaced)
            table.pages[index : index + 1] = [page]
            computed = (index + 1) * size
        return computed

    def grow(self, table: PageTable, length: int, *, spare: int = 0) -> bool:
        """Make room for `length` tokens if that leaves `spare` pages, or change nothing."""
        missing = -(-length // self.page_size) - len(table.pages)
        if missing <= 0:
            return True
        if missing + spare > self.free:
            return False
        table.pages += sorted(self._take() for _ in range(missing))
        return True

    def share(self, table: PageTable, tokens: list[int], computed: int) -> None:
        """Offer the pages that the first `computed` tokens fill to later sequences."""
        for index in range(table.named, computed // self.page_size):
            name, page = table.name(index, tokens, self.page_size), table.pages[index]
            if self._by_name.setdefault(name, page) == page:
                self._names[page] = name
            table.named = index + 1

    def release(self, table: PageTable) -> None:
        # Last first, so that a prefix outlives what was built on it.
        for page in reversed(table.pages):
            self._give_back(page)
        table.pages, table.named = [], 0

    def forget(self) -> None:
        """Share nothing that is cached now."""
        self._blank = sorted([*self._blank, *self._idle])
        self._idle.clear()
        self._by_name.clear()
        self._names.clear()

    def _take(self) -> int:
        if self._blank:
            page = heapq.heappop(self._blank)
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_name[self._names.pop(page)]
        self._users[page] = 1
        return page

    def _give_back(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._names:
            self._idle[page] = None
        else:
            heapq.heappush(self._blank, page)
