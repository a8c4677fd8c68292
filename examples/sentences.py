"""Samples for MiniLM: `python examples/sentences.py FOLDER`. Needs `pip install transformers`."""

import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

SENTENCES = """\
The night train to Vienna leaves from platform nine.
How do I reset my password without access to my email?
Simmer the lentils for twenty minutes, then stir in the lemon juice.
Quarterly revenue rose, although margins narrowed as shipping costs climbed.
She tuned the cello twice before the rehearsal began.
Is it safe to take ibuprofen on an empty stomach?
The patch fixes a race between the writer thread and the garbage collector.
Heavy rain is expected along the coast until Thursday evening.
My parcel arrived damaged and I would like a refund.
Glaciers carve wide valleys, while rivers cut narrow ones.
The goalkeeper saved two penalties in the final.
Which museums in Lisbon are open on Mondays?
The tenant shall give three months' notice in writing.
A sourdough starter needs feeding about once a day at room temperature.
The committee postponed the vote after a long and bitter debate about the budget for new schools.
Turn left at the bakery and follow the canal.
Bees find their way home by the angle of the sun.
I loved the first half of the novel, but the ending felt rushed.
What is the difference between a mutex and a semaphore?
The battery lasts about ten hours with the screen at half brightness.
Children under six travel free when accompanied by an adult.
He planted tomatoes, beans and far too much mint.
The telescope recorded a faint flare from a nearby red dwarf.
Please send me the signed contract before Friday noon.
"""

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    for number, sentence in enumerate(SENTENCES.splitlines()):
        np.savez(folder / f"{number}.npz", **tokenizer(sentence, return_tensors="np"))
