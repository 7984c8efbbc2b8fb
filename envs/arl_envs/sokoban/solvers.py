"""The expert's two breadth-first searches. Each returns the moves, or None if the position is lost."""

from collections.abc import Iterable, Iterator

from arl_envs.grid import MOVES, Cell, shifted, shortest_path
from arl_envs.sokoban.room import Position, Room

Bitboard = int  # a set of cells, with a bit for each
_State = tuple[Bitboard, Bitboard]  # the cells that the player can walk to, and the boxes
_Push = tuple[Bitboard, str]  # one box, and its move


def fewest_moves(room: Room, start: Position) -> list[str] | None:
    live_cells = _live_cells(room)

    def successors(position: Position) -> Iterator[tuple[str, Position]]:
        for move in MOVES:
            after = room.push(position, move)
            if after.boxes <= live_cells:
                yield move, after

    return shortest_path(start, successors, lambda position: position.boxes == room.targets)


def fewest_pushes(room: Room, start: Position) -> list[str] | None:
    """The search skips the walks between pushes, so it copes with Boxoban's rooms."""
    search = _PushSearch(room)
    pushes = search.solve(start)
    if pushes is None:
        return None
    moves = []
    position = start
    for box, move in pushes:
        behind_box = shifted(search.cell_of(box), move, -1)
        moves += _walk(room, position, behind_box)
        moves.append(move)
        position = room.push(Position(behind_box, position.boxes), move)
    return moves


class _PushSearch:
    """Searches on bitboards, where one shift moves a whole set of cells."""

    def __init__(self, room: Room) -> None:
        last_column = max(column for _, column in room.floor)
        self._width = last_column + 2  # a spare column keeps a shift from wrapping around
        self._offsets = {move: down * self._width + right for move, (down, right) in MOVES.items()}
        self._floor = self._bitboard(room.floor)
        self._targets = self._bitboard(room.targets)
        self._live_cells = self._bitboard(_live_cells(room))

    def solve(self, position: Position) -> list[_Push] | None:
        boxes = self._bitboard(position.boxes)
        reachable = self._flood_fill(self._bitboard([position.player]), boxes)
        return shortest_path((reachable, boxes), self._successors, self._is_solved)

    def cell_of(self, box: Bitboard) -> Cell:
        return divmod(box.bit_length() - 1, self._width)

    def _bitboard(self, cells: Iterable[Cell]) -> Bitboard:
        return sum(1 << (row * self._width + column) for row, column in cells)

    def _is_solved(self, state: _State) -> bool:
        _, boxes = state
        return boxes == self._targets

    def _successors(self, state: _State) -> Iterator[tuple[_Push, _State]]:
        reachable, boxes = state
        destinations = self._live_cells & ~boxes
        for move, offset in self._offsets.items():
            pushable = boxes & _shift(reachable, offset) & _shift(destinations, -offset)
            while pushable:
                box = pushable & -pushable  # the lowest bit
                pushable ^= box
                boxes_after = (boxes ^ box) | _shift(box, offset)
                yield (box, move), (self._flood_fill(box, boxes_after), boxes_after)

    def _flood_fill(self, cells: Bitboard, boxes: Bitboard) -> Bitboard:
        """Every cell that the player can walk to from `cells`."""
        free = self._floor & ~boxes
        width = self._width
        while True:
            neighbours = (cells << 1) | (cells >> 1) | (cells << width) | (cells >> width)
            grown = (cells | neighbours) & free
            if grown == cells:
                return cells
            cells = grown


def _shift(cells: Bitboard, offset: int) -> Bitboard:
    return cells << offset if offset > 0 else cells >> -offset


def _walk(room: Room, position: Position, goal: Cell) -> list[str]:
    """The shortest way to a cell that pushes no box."""
    free = room.floor - position.boxes

    def steps(cell: Cell) -> Iterator[tuple[str, Cell]]:
        for move in MOVES:
            neighbour = shifted(cell, move)
            if neighbour in free:
                yield move, neighbour

    return shortest_path(position.player, steps, lambda cell: cell == goal) or []


def _live_cells(room: Room) -> set[Cell]:
    """The cells from which a lone box can be pushed to a target. A box on any other cell loses the game."""
    live = set(room.targets)
    frontier = list(room.targets)
    while frontier:
        cell = frontier.pop()
        for move in MOVES:
            box = shifted(cell, move)
            player = shifted(cell, move, 2)
            if box not in live and box in room.floor and player in room.floor:
                live.add(box)
                frontier.append(box)
    return live
