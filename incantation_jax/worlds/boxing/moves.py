"""The vocabulary of Boxing. The labels and the judge both name an action by this one rule."""

import numpy as np
from jaxtyping import Bool, Float

FIGHTERS = ("White", "Black")  # The player, and the computer.
NEUTRAL = "Standing"
PUNCHES = ("Upper punch", "Lower punch")  # By the arm's place on the screen.
HEADINGS = {
    NEUTRAL: (0, 0),
    "Move left": (-1, 0),
    "Move right": (1, 0),
    "Move up": (0, -1),
    "Move down": (0, 1),
    "Move up left": (-1, -1),
    "Move up right": (1, -1),
    "Move down left": (-1, 1),
    "Move down right": (1, 1),
}
ACTIONS = (*HEADINGS, *PUNCHES)

_BY_HEADING = {heading: action for action, heading in HEADINGS.items()}
_MOVED = 5.5  # Pixels of the console: half of what a fighter can cover in a latent frame.


def action(places: Float[np.ndarray, "4 xy"], arms_out: Bool[np.ndarray, "4 arms"]) -> str:
    """A punch if an arm is out in two of the four frames, and else where the fighter went."""
    upper, lower = arms_out.sum(axis=0)
    if max(upper, lower) >= 2:
        return PUNCHES[int(lower > upper)]
    travel = places[-1] - places[0]
    across, down = (np.sign(travel) * (np.abs(travel) > _MOVED)).astype(int).tolist()
    return _BY_HEADING[across, down]
