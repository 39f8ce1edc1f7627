"""Made-up texts in several scripts, and plain Python's answers about them."""

import random
from itertools import accumulate

SCRIPTS = {
    "Latin": ("abcdefghijklmnopqrstuvwxyz", range(2, 9), " "),
    "Bangla": ("কখগঘচছজঝটঠডতথদধনপফবভমযরলশসহািীুে", range(2, 8), " "),
    "Persian": ("ابپتثجچحخدذرزژسشصطعغفقکگلمنوهی", range(2, 7), " "),
    "Chinese": ("".join(map(chr, range(0x4E00, 0x5A00))), range(1, 3), ""),
    "Japanese": (
        "あいうえおかきくけこさしすせそたちつてとなにのはまもらるれ日本人学生",
        range(2, 5),
        "",
    ),
    "Thai": ("กขคงจฉชซญดตถทธนบปผพฟภมยรลวศสหอะาิีเแ", range(3, 7), ""),
}


class Writer:
    """Writes words that are as unevenly common as those of a language."""

    def __init__(self, script="Latin", seed=0):
        letters, lengths, self.space = SCRIPTS[script]
        self.random = random.Random(seed)
        self._words = [
            "".join(self.random.choices(letters, k=self.random.choice(lengths)))
            for _ in range(3000)
        ]
        self._weights = list(accumulate(1 / rank for rank in range(3, 3003)))

    def words(self, count):
        return self.random.choices(self._words, cum_weights=self._weights, k=count)

    def text(self, count):
        return self.space.join(self.words(count))

    def near_copy(self, text, similarity):
        """The text with as many characters changed as leave it so similar."""
        original = runs(text)
        while True:
            at = self.random.randrange(len(text))
            changed = text[:at] + self.words(1)[0][0] + text[at + 1 :]
            if jaccard(original, runs(changed)) < similarity:
                return text
            text = changed


def runs(text, length=5):
    text = " ".join(text.lower().split())
    return {text[at : at + length] for at in range(len(text) - length + 1)}


def jaccard(first, second):
    return len(first & second) / len(first | second)
