"""Made-up household games, whose observations are about as long as ALFWorld's."""

import random

FURNITURE = ("shelf", "drawer", "cupboard", "desk", "bench", "crate", "basket", "trolley", "locker", "stool")
THINGS = ("candle", "kettle", "scarf", "pencil", "jar", "ticket", "sponge", "magnet", "whistle", "ribbon")
PLACES = 19
STEPS = 12


def game(task):
    """Return the opening, and the observation of each later step."""
    chance = random.Random(task)

    def some(names, count):
        return [f"{chance.choice(names)} {chance.randint(1, 9)}" for _ in range(count)]

    places = some(FURNITURE, PLACES)
    opening = (
        f"You stand in the doorway of room {task}. From here you can reach a {', a '.join(places)}.\n\n"
        f"Your job is to carry a {chance.choice(THINGS)} to the {places[0]}."
    )
    steps = []
    for place in chance.sample(places, STEPS // 2):
        things = some(THINGS, chance.randint(2, 5))
        steps.append(f"You walk over to the {place}. It holds a {', a '.join(things)}.")
        steps.append(f"You lift the {things[0]} off the {place}.")
    return opening, steps
