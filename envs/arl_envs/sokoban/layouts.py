"""Makes Sokoban rooms by playing backwards from the solved position. A try that fails returns None."""

import random
from itertools import product

from arl_envs.grid import MOVES, Cell, shifted
from arl_envs.sokoban.room import Position, Room
from arl_envs.splits import split_of

# What a step of the carving walk clears, besides its own cell.
_BRUSHES = (
    ((0, -1), (0, 1)),
    ((-1, 0), (1, 0)),
    ((0, -1), (1, 0)),
    ((0, -1), (1, -1), (1, 0)),
    ((0, 1), (1, 0)),
)
_SEARCH_DEPTH, _SEARCH_STATES = 300, 20_000


def scattered(source: random.Random, size: int, count: int, split: str) -> tuple[Room, Position] | None:
    """Walls on a fifth of the cells, and a random walk that pulls the boxes."""
    inside = range(1, size - 1)
    floor = [cell for cell in product(inside, inside) if source.random() > 0.2]
    if len(floor) <= 2 * count or (solved := _place(source, floor, count, split)) is None:
        return None
    room, player = solved
    boxes = set(room.targets)
    for move in source.choices(list(MOVES), k=10 * size * count):
        ahead, behind = shifted(player, move), shifted(player, move, -1)
        if ahead in room.floor and ahead not in boxes:
            if behind in boxes and source.random() < 0.8:
                boxes ^= {behind, player}
            player = ahead
    return None if boxes & room.targets else (room, Position(player, frozenset(boxes)))


def ragen(source: random.Random, size: int, count: int, split: str) -> tuple[Room, Position] | None:
    """gym-sokoban's carved room and search for a far position, then RAGEN's few steps away from the last box."""
    floor = _carve(source, size)
    if len(floor) <= count + 1 or (solved := _place(source, floor, count, split)) is None:
        return None
    room, player = solved
    distance, (player, boxes) = _farthest(room, player)
    if distance == 0:
        return None
    trail, chance = [player], 0.8 if distance == 1 else 0.5
    while len(trail) <= 3 and source.random() < chance:
        ways = [to for move in MOVES if (to := shifted(trail[-1], move)) in room.floor - boxes and to not in trail]
        if not ways:
            break
        trail.append(source.choice(ways))
        chance = 0.5
    return room, Position(trail[-1], boxes)


LAYOUTS = {"scattered": scattered, "ragen": ragen}


def _place(source: random.Random, floor: list[Cell], count: int, split: str) -> tuple[Room, Cell] | None:
    player, *targets = source.sample(floor, count + 1)
    # Only the fixed parts decide, so that no training episode passes through a test board.
    if split_of((floor, sorted(targets))) != split:
        return None
    return Room(frozenset(floor), frozenset(targets)), player


def _carve(source: random.Random, size: int) -> list[Cell]:
    inside, cleared = range(1, size - 1), set()
    move, row, column = source.choice(list(MOVES)), source.randint(1, size - 1), source.randint(1, size - 1)
    for _ in range(int(3.4 * size)):
        if source.random() < 0.35:
            move = source.choice(list(MOVES))
        row, column = (min(max(place, 1), size - 2) for place in shifted((row, column), move))
        cleared |= {(row + down, column + right) for down, right in ((0, 0), *source.choice(_BRUSHES))}
    return [cell for cell in product(inside, inside) if cell in cleared]


def _farthest(room: Room, player: Cell) -> tuple[int, Position]:
    """Searches depth first for the most box distance times changes of box. Returns that distance and position."""
    homes = tuple(sorted(room.targets))
    best_score, best = 0, (0, Position(player, room.targets))
    seen: set[Position] = set()
    stack = [(player, homes, -1, 0, 1)]
    while stack and len(seen) < _SEARCH_STATES:
        player, boxes, last_pulled, changes, depth = stack.pop()
        position = Position(player, frozenset(boxes))
        if position in seen or depth >= _SEARCH_DEPTH:
            continue
        seen.add(position)
        distance = sum(
            abs(a - b) for box, home in zip(boxes, homes, strict=True) for a, b in zip(box, home, strict=True)
        )
        if changes * distance > best_score and room.targets.isdisjoint((player, *boxes)):
            best_score, best = changes * distance, (distance, position)
        for pull, move in product((False, True), reversed(MOVES)):  # so pulls leave the stack first
            ahead, behind = shifted(player, move), shifted(player, move, -1)
            if ahead not in room.floor or ahead in boxes:
                continue
            if pull and behind in boxes:
                pulled = boxes.index(behind)
                after = (*boxes[:pulled], player, *boxes[pulled + 1 :])
                stack.append((ahead, after, pulled, changes + (pulled != last_pulled), depth + 1))
            else:
                stack.append((ahead, boxes, last_pulled, changes, depth + 1))
    return best
