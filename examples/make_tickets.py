"""Writes the ticket files of this folder from templates: `python examples/make_tickets.py`.

A language model wrote the templates and gave each its queue. The test files take only templates that the training
files lack, so a good score there is not a matter of remembering sentences.
"""

import json
import random
from pathlib import Path

# The last three of each queue are for the test files.
TEMPLATES = {
    "billing": [
        "I was charged twice for the {item}.",
        "The invoice for my {item} shows the wrong VAT.",
        "Why did the {item} cost more on my card than on the site?",
        "Please send a receipt for the {item}.",
        "My discount code was not taken off the {item}.",
        "The payment for the {item} failed, but the money has gone.",
        "There is a fee I do not recognise on the bill for the {item}.",
        "My bank shows two payments for one {item}.",
        "Can you put my company's name on the invoice for the {item}?",
        "You billed me the full price for a {item} that was on sale.",
    ],
    "shipping": [
        "My {item} has not arrived yet.",
        "The tracking number for the {item} does not work.",
        "Can the {item} be delivered to my office instead?",
        "The courier says the {item} was delivered, but it is not here.",
        "When will the {item} be sent?",
        "The parcel with my {item} is stuck at customs.",
        "I missed the driver who had my {item}.",
        "It has been two weeks and there is no sign of the {item}.",
        "The {item} went to my old address.",
        "Is there a faster way to get the {item} here by Friday?",
    ],
    "account": [
        "I cannot log in to order a {item}.",
        "The link to reset my password has expired.",
        "Please change the email address on my profile.",
        "I never get the code for two-step login.",
        "Please delete my profile and my data.",
        "Someone else has signed in as me and looked at a {item}.",
        "My username is locked after three tries.",
        "The site keeps signing me out while I look at the {item}.",
        "I have forgotten my password.",
        "I have two profiles and would like to join them.",
    ],
    "repair": [
        "The {item} stopped working after a week.",
        "My {item} will not turn on.",
        "The {item} makes a loud buzzing noise.",
        "A button has fallen off the {item}.",
        "The {item} gets very hot and smells of smoke.",
        "The casing of my {item} has cracked.",
        "The {item} switches itself off every few minutes.",
        "The cable of the {item} has come loose.",
        "My {item} only flashes a red light now.",
        "Something rattles inside the {item} and it no longer starts.",
    ],
}
ITEMS = ["kettle", "lamp", "printer", "blender", "speaker", "heater", "fan", "toaster", "monitor", "drill"]
WORDY = "It looks like {} to me."
OPENINGS, CLOSINGS = ["", "Hello. ", "Hi, quick one: ", "Urgent: "], ["", " Thanks.", " Please help."]


def tickets(templates: slice, count: int, generator: random.Random) -> list[tuple[str, str]]:
    """Different ones, and as many of each queue."""
    found = []
    for queue, all_templates in TEMPLATES.items():
        bodies = sorted({text.format(item=item) for text in all_templates[templates] for item in ITEMS})
        texts = [f"{opening}{body}{closing}" for body in bodies for opening in OPENINGS for closing in CLOSINGS]
        found += [(text, queue) for text in generator.sample(texts, count // len(TEMPLATES))]
    generator.shuffle(found)
    return found


def write(name: str, rows: list[dict[str, str]]) -> None:
    Path(__file__).with_name(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def main() -> None:
    generator, coin = random.Random(0), random.Random(1)
    for suffix, templates, count in ("", slice(-3), 160), ("_test", slice(-3, None), 60):
        labelled, pairs = [], []
        for text, queue in tickets(templates, count, generator):
            prompt = f"Label this ticket as billing, shipping, account or repair.\n\n{text}"
            labelled.append({"prompt": prompt, "completion": queue})
            wrong = generator.choice([other for other in TEMPLATES if other != queue])
            pairs.append({"prompt": prompt, "chosen": queue, "rejected": coin.choice([wrong, WORDY.format(queue)])})
        write(f"tickets{suffix}.jsonl", labelled)
        write(f"ticket_pairs{suffix}.jsonl", pairs)


if __name__ == "__main__":
    main()
