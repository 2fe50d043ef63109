"""Finds the paths that a warp takes through machine code."""

import re
from collections import deque
from collections.abc import Sequence

from machine_code import Code

Path = list[str]

EXIT = r"\bEXIT|^s_endpgm"


def count(path: Path, pattern: str) -> int:
    return sum(bool(re.search(pattern, line)) for line in path)


class Graph:
    """The control flow between instructions.

    A path is chosen by its `work`, a list of patterns. It has as many instructions of the first pattern as any path
    has, then as many of the second, and so on. Of such paths it is the shortest. So it skips no work that is under a
    branch, and it passes an inner loop, such as a wait, once.
    """

    def __init__(self, code: Code) -> None:
        self.code = code
        self.next = [self.successors(at) for at in range(len(code.instructions))]
        # Every edge that is not a loop's back edge goes forward in this order.
        self.order = self.postorder()[::-1]
        self.place = {at: place for place, at in enumerate(self.order)}

    def successors(self, at: int) -> list[int]:
        line = self.code.instructions[at]
        if line.startswith("s_setpc") or re.search(r"\b(BRX|JMX)\b", line):
            raise ValueError(f"cannot follow the indirect branch `{line}`")
        # ptxas ends a long loop with a call of a label, which never returns. A call of a subroutine has no `.L`.
        jump = re.search(r"(?:\bBRA|\bCALL|^s_c?branch).*?(\.L\w+)", line)
        is_conditional = re.search(r"^@|^s_cbranch|\bBRA\S* [!~]?U?[PR]\w+,", line)
        falls_through = is_conditional or not (jump or re.search(r"\b(EXIT|RET|BPT)\b|^s_endpgm", line))
        targets = ([self.code.labels[jump[1]]] if jump else []) + ([at + 1] if falls_through else [])
        return [target for target in targets if target < len(self.code.instructions)]

    def postorder(self) -> list[int]:
        done, seen, stack = [], {0}, [(0, iter(self.next[0]))]
        while stack:
            following = next((at for at in stack[-1][1] if at not in seen), None)
            if following is None:
                done.append(stack.pop()[0])
            else:
                seen.add(following)
                stack.append((following, iter(self.next[following])))
        return done

    def whole(self, work: Sequence[str]) -> Path:
        """The path from the kernel's start to its end."""
        exits = [at for at in self.order if re.search(EXIT, self.code.instructions[at])]
        return self.between(0, exits, work)

    def shortest(self, goal: dict[str, int]) -> Path:
        """The shortest path from the start to the end that has exactly so many instructions of each pattern."""
        wanted = tuple(goal.values())
        queue: deque[tuple[int, tuple[int, ...], Path]] = deque([(0, (0,) * len(goal), [])])
        seen = set()
        while queue:
            at, done, path = queue.popleft()
            line = self.code.instructions[at]
            done = tuple(times + count([line], pattern) for times, pattern in zip(done, goal, strict=True))
            if (at, done) in seen or any(times > most for times, most in zip(done, wanted, strict=True)):
                continue
            if done == wanted and re.search(EXIT, line):
                return [*path, line]
            seen.add((at, done))
            queue.extend((to, done, [*path, line]) for to in self.next[at])
        raise ValueError(f"no path has exactly these instructions: {goal}")

    def loops(self) -> list[int]:
        """The first instruction of each loop."""
        return sorted({to for at in self.order for to in self.next[at] if self.place[to] <= self.place[at]})

    def round(self, loop: int, work: Sequence[str]) -> Path:
        """The path once round a loop."""
        return self.between(loop, [at for at in self.order[self.place[loop] :] if loop in self.next[at]], work)

    def between(self, start: int, ends: list[int], work: Sequence[str]) -> Path:
        patterns = [re.compile(pattern) for pattern in work]
        scores: dict[int, tuple[int, ...]] = {start: (0,) * (len(work) + 1)}
        before: dict[int, int] = {}
        for at in self.order[self.place[start] : max(self.place[end] for end in ends) + 1]:
            if at not in scores:
                continue
            gains = [bool(pattern.search(self.code.instructions[at])) for pattern in patterns]
            scores[at] = tuple(score + gain for score, gain in zip(scores[at], [*gains, -1], strict=True))
            for to in self.next[at]:
                if self.place[to] > self.place[at] and (to not in scores or scores[at] > scores[to]):
                    scores[to], before[to] = scores[at], at
        path = [max((end for end in ends if end in scores), key=scores.__getitem__)]
        while path[-1] != start:
            path.append(before[path[-1]])
        return [self.code.instructions[at] for at in reversed(path)]
