"""The cast: each body's pixel art, facing right, and the actions it does in training."""

import dataclasses

Colour = tuple[int, int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """Head and trunk as rows of palette letters. Legs are drawn apart, so that they can move."""

    art: str
    palette: dict[str, Colour]  # `l` colours the legs, `b` the boots and `t` the tail.
    leg_length: int
    leg_width: int
    specials: tuple[str, ...]


BODIES = {
    "Player": Body(
        """
        ..hhhhh...
        .hhhhhhh..
        .hhssssh..
        .hhsskss..
        ..hsssss..
        .rrrrrrr..
        rrcccccc..
        r.cccccss.
        ..cccccss.
        ..hhhhhh..
        ..cccccc..
        """,
        {
            "h": (250, 200, 70),
            "s": (255, 214, 176),
            "k": (40, 30, 50),
            "r": (236, 64, 72),
            "c": (64, 144, 255),
            "l": (226, 226, 240),
            "b": (170, 104, 56),
            "t": (64, 144, 255),
        },
        leg_length=6,
        leg_width=2,
        specials=("Jump", "Roll", "Overhead slash", "Horizontal slash"),
    ),
    "Ogre": Body(
        """
        .....w......w...
        .....wggggggw...
        ......gggggg....
        .....gggkggkg...
        ..ggggggggggg...
        .gggggggwkkwg...
        gggggggggggggg..
        gggdggyyyyygggg.
        gggdgyyyyyyyggg.
        gggdgyyyyyyyggg.
        ggg.gyyyyyyy.gg.
        .gg.ggyyyyyg....
        ....bbbbwwbb....
        ....bbbbbbbb....
        .....bbbbbb.....
        """,
        {
            "g": (104, 200, 72),
            "d": (56, 136, 56),
            "y": (196, 232, 120),
            "w": (255, 250, 226),
            "k": (60, 24, 24),
            "l": (104, 200, 72),
            "b": (170, 104, 56),
            "t": (104, 200, 72),
        },
        leg_length=5,
        leg_width=3,
        specials=("Tail swipe", "Light blade throw", "Overhead slash", "Jump"),
    ),
    "Knight": Body(
        """
        .rrrrr......
        rrrrrr......
        rr.mmmmm....
        ...mmmmmm...
        ...mmkkkk...
        ...mmmmkm...
        ...mmmmmm...
        .mmmddddmmm.
        rmmmmyymmmm.
        rrmmyyyymdd.
        rr.mmyymmdd.
        rr.mmmmmm...
        rr.dddddd...
        r..mmmmmm...
        """,
        {
            "r": (216, 44, 60),
            "m": (208, 218, 234),
            "d": (128, 140, 168),
            "y": (250, 200, 70),
            "k": (30, 30, 50),
            "l": (208, 218, 234),
            "b": (128, 140, 168),
            "t": (208, 218, 234),
        },
        leg_length=7,
        leg_width=2,
        specials=("Shield block", "Fire burst", "Horizontal slash", "Roll"),
    ),
    "Witch": Body(
        """
        ...pp.......
        ....ppp.....
        ....pppp....
        ...pppppp...
        ...yyyyyy...
        pppppppppppp
        ..oossss....
        ..oosskss...
        .ooossss....
        .oopppppp...
        ...ppppppss.
        ...pppppp...
        ..pppppppp..
        ..pppppppp..
        .pppppppppp.
        .yyyyyyyyyy.
        """,
        {
            "p": (188, 92, 244),
            "y": (250, 200, 70),
            "o": (255, 132, 52),
            "s": (255, 214, 176),
            "k": (40, 30, 50),
            "l": (255, 214, 176),
            "b": (188, 92, 244),
            "t": (188, 92, 244),
        },
        leg_length=4,
        leg_width=2,
        specials=("Shield block", "Jump", "Horizontal slash"),
    ),
    "Imp": Body(
        """
        ...y.....y..
        ...yy...yy..
        ...rrrrrrr..
        d..rrrrrrrr.
        dd.rrryrryr.
        dddrrrrrrrr.
        ddddrrwwwr..
        .dddrrrrr...
        ..drrrrrrrr.
        ...rrrrrr...
        """,
        {
            "r": (250, 76, 64),
            "d": (176, 40, 88),
            "y": (255, 232, 110),
            "w": (255, 250, 226),
            "l": (250, 76, 64),
            "b": (255, 232, 110),
            "t": (250, 76, 64),
        },
        leg_length=4,
        leg_width=2,
        specials=("Tail swipe", "Roll", "Shield block", "Overhead slash"),
    ),
}
