"""What a changing set of sequences covers of the forest, at a cost that does not grow with their length."""

from bisect import bisect_left, insort

from kvsim.cache.forest import Node, head_of


class Coverage:
    """Each sequence is given as its end, and the node that holds its last token. Only whole pages count."""

    def __init__(self, page_size: int = 1, shift: int = 0) -> None:
        """A page belongs to the node of the token that lies `shift` behind its last."""
        self._page_size, self._shift = page_size, shift
        # For each covered stretch, by its head, in order: where sequences end in it, and where covered stretches
        # branch off it. Such a branch counts once, however many sequences take it.
        self._ends: dict[Node, list[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._ends)

    def add(self, node: Node, end: int) -> int:
        """Returns how many tokens were not covered before."""
        reach = end
        while (above := (head := head_of(node)).parent) is not None:
            ends = self._ends.get(head)
            if ends is not None:
                covered = min(end, ends[-1])
                insort(ends, end)
                return reach - covered
            self._ends[head] = [end]
            node, end = above, self._paged(above.end)
        return reach

    def remove(self, node: Node, end: int) -> int:
        """Returns how many tokens no other sequence covers."""
        reach = end
        while (above := (head := head_of(node)).parent) is not None:
            ends = self._ends[head]
            if len(ends) > 1:
                del ends[bisect_left(ends, end)]
                return reach - min(end, ends[-1])
            del self._ends[head]
            node, end = above, self._paged(above.end)
        return reach

    def is_shared(self, node: Node) -> bool:
        """Whether another sequence holds all of `node`, besides one that ends with it."""
        ends = self._ends[head_of(node)]
        return len(ends) > 1 and ends[-2] >= node.end

    def _paged(self, num_tokens: int) -> int:
        return max(num_tokens - self._shift, 0) // self._page_size * self._page_size
