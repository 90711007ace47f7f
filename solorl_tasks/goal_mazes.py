"""A point in four rooms, in plain view or behind a moving bar."""

import numpy as np

from solorl_tasks.goal_world import World


class Maze(World):
    """Four rooms in the square from -1 to 1. An action is the point's velocity, and it starts in a corner."""

    SPEED = 0.2
    RADIUS = 0.4
    DOOR = (0.25, 0.75)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-0.9, -0.7, (count, 2))

    def is_wall(self, along: np.ndarray) -> np.ndarray:
        """Both walls lie on an axis, with a door on either side of the centre."""
        return (np.abs(along) < self.DOOR[0]) | (np.abs(along) > self.DOOR[1])

    def step(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        state = state.copy()
        for axis in (0, 1):  # one at a time, so that the point slides along a wall
            moved = (state[:, axis] + self.SPEED * action[:, axis]).clip(-1, 1)
            blocked = ((moved < 0) != (state[:, axis] < 0)) & self.is_wall(state[:, 1 - axis])
            state[:, axis] = np.where(blocked, state[:, axis], moved)
        return state

    def at(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates

    def coordinates(self, state: np.ndarray) -> np.ndarray:
        return state[..., :2]

    def point_opacity(self, state: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[N, size, size]. The soft edge shows moves of less than a pixel."""
        squares = (x - state[:, 0, None, None]) ** 2 + (y - state[:, 1, None, None]) ** 2
        return (2 - 2 * np.sqrt(squares) / self.RADIUS).clip(0, 1)

    def draw(self, state: np.ndarray, size: int) -> np.ndarray:
        x = np.linspace(-1.15, 1.15, size, dtype=np.float32)  # a margin keeps the point's core in view
        y = -x[:, None]
        walls = ((np.abs(x) < 0.06) & self.is_wall(y)) | ((np.abs(y) < 0.06) & self.is_wall(x))
        walls |= np.maximum(np.abs(x), np.abs(y)) > 1.06
        point = (255 * self.point_opacity(state.astype(np.float32), x, y)).astype(np.uint8)
        return np.stack([point, point, np.broadcast_to(np.uint8(200) * walls, point.shape)], axis=-1)


class OccludedMaze(Maze):
    """A bar sweeps over the maze and hides the point. Like ROLL's arm after segmentation, it shows only by that.

    The third number of a state is where the bar is. Evaluation goals are shown without it.
    """

    BAR_WIDTH = 1.2
    BAR_SPEED = 0.4
    BAR_TURN = 1.8
    occluded = True

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([super().start(count, rng), rng.uniform(-self.BAR_TURN, self.BAR_TURN, count)])

    def step(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        state = super().step(state, action)
        state[:, 2] = (state[:, 2] + self.BAR_SPEED + self.BAR_TURN) % (2 * self.BAR_TURN) - self.BAR_TURN
        return state

    def at(self, coordinates: np.ndarray) -> np.ndarray:
        return np.column_stack([coordinates, np.full(len(coordinates), self.BAR_TURN)])

    def point_opacity(self, state: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return super().point_opacity(state, x, y) * (np.abs(x - state[:, 2, None, None]) > self.BAR_WIDTH / 2)
