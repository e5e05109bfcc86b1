"""The quickstart's data: made-up messages to an online shop, each labelled with the team that should answer it."""

import random
from collections.abc import Iterator

ITEMS = ["lamp", "kettle", "backpack", "desk", "camera", "blender", "jacket", "speaker", "mirror", "tent", "toaster"]
OPENINGS = ["", "", "", "Hi. ", "Hello, quick question. ", "Good morning. ", "Sorry to bother you. ", "Please help. "]
CLOSINGS = ["", "", "", " Thanks.", " Can you help?", " What should I do?", " Please look into it."]
REQUESTS = {
    "billing": [
        "I was charged twice for the {item}.",
        "The invoice for my {item} shows the wrong amount.",
        "My card was declined when I tried to pay for a {item}.",
        "Why is there an extra fee on my bill?",
        "I need a receipt for the payment I made for the {item}.",
        "The discount was not taken off the price of the {item}.",
        "You took more money from my card than the {item} costs.",
        "Can I pay for the {item} in instalments?",
        "The tax on my invoice looks too high.",
        "There is a charge on my bank statement that I do not recognise.",
        "My payment for the {item} failed, but the money has left my bank.",
        "Please put my company's name on the invoice.",
    ],
    "delivery": [
        "My {item} has not arrived yet.",
        "Where is the parcel with my {item}?",
        "The tracking number for the {item} shows no updates.",
        "The courier left my package at the wrong house.",
        "When will the {item} be shipped?",
        "I have been waiting three weeks for the {item} to arrive.",
        "Can the {item} be delivered on Saturday?",
        "The driver never came with my {item}.",
        "My parcel has been stuck at the depot since Monday.",
        "How long does shipping take for a {item}?",
        "The tracking page says delivered, but no package came.",
        "I was out when the courier brought the {item}.",
    ],
    "account": [
        "I forgot my password.",
        "I cannot log in to the website.",
        "How do I change the email address on my profile?",
        "The code for signing in never reaches my phone.",
        "I am locked out after too many login attempts.",
        "Please delete my profile and my personal data.",
        "The link to reset my password has expired.",
        "Someone else has logged in with my username.",
        "I want to change my username.",
        "The app keeps signing me out.",
        "How do I turn on two-step login?",
        "My password is rejected when I sign in.",
    ],
    "repair": [
        "My {item} has stopped working.",
        "The {item} broke after two days of use.",
        "Can you fix a crack in my {item}?",
        "A part has come loose from the {item}.",
        "The {item} is faulty. Does the warranty cover it?",
        "Something is broken inside my {item}.",
        "I dropped the {item} and now it is damaged.",
        "I need a spare part to mend my {item}.",
        "The {item} is falling apart.",
        "Could a technician look at my broken {item}?",
        "One corner of the {item} has snapped off.",
        "There is a defect in the {item}, and it is getting worse.",
    ],
    "sales": [
        "Do you have the {item} in stock?",
        "Which {item} would you recommend for a beginner?",
        "Does the {item} come in other colours?",
        "I would like to buy fifty of the {item} for my company.",
        "When will the new {item} be available to buy?",
        "I am looking for a {item} as a gift. What do you suggest?",
        "Do you sell a larger {item}?",
        "What is your best-selling {item}?",
        "I am thinking of buying a {item}. Which model is best?",
        "Is there a cheaper {item} in your range?",
        "Could you send me your catalogue?",
        "Can I see the {item} in a showroom before I buy it?",
    ],
}


def train(seed: int, size: int = 1000) -> Iterator[dict[str, str]]:
    """Rows with `prompt` and `answer`. Held-out messages are new combinations of the same sixty requests."""
    choose = random.Random(seed).choice
    for _ in range(size):
        wording = choose(REQUESTS[team := choose(list(REQUESTS))])
        prompt = choose(OPENINGS) + wording.format(item=choose(ITEMS)) + choose(CLOSINGS)
        yield {"prompt": prompt, "answer": team}
