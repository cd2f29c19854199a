"""Other words for the duel's orders, beyond the arena's. A probe's new word is in no wording."""

import itertools

from incantation_jax.worlds.arena import language as arena
from incantation_jax.worlds.arena.language import listed
from incantation_jax.worlds.duel.orders import COMPOSITIONS, HELD_OUT, Order

# Here a roll away is an order of its own.
_PLAIN = {a: tuple(w for w in own if w != "Roll away") for a, own in arena.WORDINGS.items()}
_NEW = listed(
    {
        "Approach": "Approaches; Approach an enemy; Walk towards an enemy; Run at a foe; Close in; "
        "Get closer; Come near; Chase; Charge at an enemy; Walk up to a foe; Advance on a rival; "
        "Move towards an opponent; Follow an enemy; Close distance; Move closer; Rush a foe",
        "Retreat": "Retreats; Run away; Back off; Back away; Walk away from an enemy; Withdraw; "
        "Get away; Keep away from a foe; Move away from an opponent; Pull back; Move further away; "
        "Run from an enemy; Make distance; Give ground; Disengage; Move back",
        "Collapse": "Collapses; Fall down; Fall; Die; Drop dead; Lie down; Knocked out; Pass out; "
        "Fall on a floor; Play dead; Lies on ground; Be defeated; Crumple; Falls dead; Perish; "
        "Drop to ground",
    }
)
_SIDEWAYS = "{{}} {0}; {{}} to the {0}; {{}} while moving {0}; Walk {0} and {{}}"
_FORMS = listed(
    {
        "left": _SIDEWAYS.format("left"),
        "right": _SIDEWAYS.format("right"),
        "towards": "{} while approaching; {} towards an enemy; Close in and {}; Approach and {}",
        "away": "{} while retreating; {} away; Back off and {}; Retreat and {}",
    }
)


def _composed(order: Order) -> tuple[str, ...]:
    """The action's name in each form, and then a dozen of its other wordings in one each."""
    name, forms = order.animation.name, _FORMS[str(order.way)]
    others = [each for each in _PLAIN[name] if "forward" not in each.lower()][:12]
    pairs = zip([name] * len(forms) + others, itertools.cycle(forms))
    return tuple(form.format(phrase.lower()).capitalize() for phrase, form in pairs)


_COMPOSED = {name: _composed(order) for name, order in COMPOSITIONS.items() if name not in HELD_OUT}
_FORBIDDEN = "jump; roll; move; move left; move right; attack; slash; block; throw; approach; fall"
_NEGATIONS = tuple(
    f"{word} {action}" for word in ("Do not", "Don't", "Never") for action in _FORBIDDEN.split("; ")
)

WORDINGS = _PLAIN | _NEW | _COMPOSED
WORDINGS["Standing"] += _NEGATIONS

ONE_WORD_CHANGED = arena.ONE_WORD_CHANGED | listed(
    {"Approach": "Pursue", "Retreat": "Flee", "Collapse": "Faint"}
)
REWORDED = arena.REWORDED | listed(
    {
        "Approach": "Hurry toward the adversary; Hunt him; Draw nigh",
        "Retreat": "Escape the adversary; Bolt for safety; Leave him behind",
        "Collapse": "Keel over; Slump lifeless; Lose consciousness",
    }
)
# None of these is forbidden in training.
NEGATED = listed(
    {
        "Standing": "Do not retreat; Do not collapse; Do not swipe your tail; Do not breathe fire; "
        "Do not leap; Don't raise the shield; Don't run away; Never tumble; No jumping; "
        "You must not roll"
    }
)
