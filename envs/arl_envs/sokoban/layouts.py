"""Generates Sokoban boards by playing backwards from the solved position. A try that fails returns None."""

import random
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from arl_envs.grid import MOVES, Cell, manhattan, shifted
from arl_envs.sokoban.room import Position, Room
from arl_envs.splits import split_of

# The scattered layout.
_WALL_SHARE = 0.2
_PULL_CHANCE = 0.8

# RAGEN's layout.
_CARVING_STEPS_PER_ROW = 3.4
_TURN_CHANCE = 0.35
_BRUSHES = (  # what a step of the carving walk clears, besides its own cell
    ((0, -1), (0, 1)),
    ((-1, 0), (1, 0)),
    ((0, -1), (1, 0)),
    ((0, -1), (1, -1), (1, 0)),
    ((0, 1), (1, 0)),
)
_MAX_SEARCH_DEPTH = 300
_MAX_SEARCH_STATES = 20_000
_MAX_STEPS_AWAY = 3
_STEP_AWAY_CHANCE = 0.5
_EASY_BOARD_STEP_AWAY_CHANCE = 0.8  # of the first step, where one push would win


def scattered(rng: random.Random, size: int, num_boxes: int, split: str) -> tuple[Room, Position] | None:
    """Walls on a fifth of the cells, and a random walk that pulls the boxes."""
    floor = [cell for cell in _inner_cells(size) if rng.random() > _WALL_SHARE]
    if len(floor) <= 2 * num_boxes:
        return None
    solved = _place_player_and_targets(rng, floor, num_boxes, split)
    if solved is None:
        return None
    room, player = solved
    boxes = set(room.targets)
    for move in rng.choices(list(MOVES), k=10 * size * num_boxes):
        ahead = shifted(player, move)
        behind = shifted(player, move, -1)
        if ahead not in room.floor or ahead in boxes:
            continue
        if behind in boxes and rng.random() < _PULL_CHANCE:
            boxes.remove(behind)
            boxes.add(player)
        player = ahead
    if boxes & room.targets:
        return None
    return room, Position(player, frozenset(boxes))


def ragen(rng: random.Random, size: int, num_boxes: int, split: str) -> tuple[Room, Position] | None:
    """gym-sokoban's carved room and search for a far position, then RAGEN's few steps away from the last box."""
    floor = _carve(rng, size)
    if len(floor) <= num_boxes + 1:
        return None
    solved = _place_player_and_targets(rng, floor, num_boxes, split)
    if solved is None:
        return None
    room, player = solved
    box_distance, position = _farthest_position(room, player)
    if box_distance == 0:
        return None
    return room, _step_away(rng, room, position, is_easy=box_distance == 1)


LAYOUTS = {"scattered": scattered, "ragen": ragen}


def _inner_cells(size: int) -> list[Cell]:
    """All but the outer wall."""
    inside = range(1, size - 1)
    return list(product(inside, inside))


def _place_player_and_targets(
    rng: random.Random, floor: list[Cell], num_boxes: int, split: str
) -> tuple[Room, Cell] | None:
    player, *targets = rng.sample(floor, num_boxes + 1)
    # Only the fixed parts decide, so that no training episode passes through a test board.
    if split_of((floor, sorted(targets))) != split:
        return None
    return Room(frozenset(floor), frozenset(targets)), player


def _carve(rng: random.Random, size: int) -> list[Cell]:
    """The floor that a random walk clears."""
    move = rng.choice(list(MOVES))
    row = rng.randint(1, size - 1)
    column = rng.randint(1, size - 1)
    cleared = set()
    for _ in range(int(_CARVING_STEPS_PER_ROW * size)):
        if rng.random() < _TURN_CHANCE:
            move = rng.choice(list(MOVES))
        row, column = shifted((row, column), move)
        row = min(max(row, 1), size - 2)
        column = min(max(column, 1), size - 2)
        cleared.add((row, column))
        for down, right in rng.choice(_BRUSHES):
            cleared.add((row + down, column + right))
    return [cell for cell in _inner_cells(size) if cell in cleared]


def _step_away(rng: random.Random, room: Room, position: Position, *, is_easy: bool) -> Position:
    free = room.floor - position.boxes
    trail = [position.player]
    chance = _EASY_BOARD_STEP_AWAY_CHANCE if is_easy else _STEP_AWAY_CHANCE
    while len(trail) <= _MAX_STEPS_AWAY and rng.random() < chance:
        neighbours = [shifted(trail[-1], move) for move in MOVES]
        unvisited = [cell for cell in neighbours if cell in free and cell not in trail]
        if not unvisited:
            break
        trail.append(rng.choice(unvisited))
        chance = _STEP_AWAY_CHANCE
    return Position(trail[-1], position.boxes)


class _Node(NamedTuple):
    """A state of the backward search."""

    player: Cell
    boxes: tuple[Cell, ...]  # in the order of the targets that they came from
    last_pulled: int | None  # an index into boxes
    box_swaps: int  # how often the player has changed to another box
    depth: int


def _farthest_position(room: Room, player: Cell) -> tuple[int, Position]:
    """Search depth first for gym-sokoban's best score: box swaps times the boxes' distance from their targets.

    Returns that distance, and the position.
    """
    targets = tuple(sorted(room.targets))
    best_score = 0
    best_distance = 0
    best_position = Position(player, room.targets)
    seen: set[Position] = set()
    stack = [_Node(player, targets, last_pulled=None, box_swaps=0, depth=1)]
    while stack and len(seen) < _MAX_SEARCH_STATES:
        node = stack.pop()
        position = Position(node.player, frozenset(node.boxes))
        if position in seen or node.depth >= _MAX_SEARCH_DEPTH:
            continue
        seen.add(position)
        distance = sum(map(manhattan, node.boxes, targets))
        score = node.box_swaps * distance
        if score > best_score and room.targets.isdisjoint((node.player, *node.boxes)):
            best_score = score
            best_distance = distance
            best_position = position
        stack.extend(_backward_moves(room, node))
    return best_distance, best_position


def _backward_moves(room: Room, node: _Node) -> Iterator[_Node]:
    """The walks and then the pulls, so that the pulls leave the stack first."""
    for pull, move in product((False, True), reversed(MOVES)):
        ahead = shifted(node.player, move)
        if ahead not in room.floor or ahead in node.boxes:
            continue
        behind = shifted(node.player, move, -1)
        if pull and behind in node.boxes:
            pulled = node.boxes.index(behind)
            boxes = list(node.boxes)
            boxes[pulled] = node.player
            box_swaps = node.box_swaps if pulled == node.last_pulled else node.box_swaps + 1
            yield _Node(ahead, tuple(boxes), pulled, box_swaps, node.depth + 1)
        else:
            yield _Node(ahead, node.boxes, node.last_pulled, node.box_swaps, node.depth + 1)
