TEXTS = [
    "What is the capital of France?",
    "a",
    "  Leading and trailing space, tabs\tand\nnew lines.  \n",
    "   ",
    "Größe, naïve café; 東京は日本の首都です。 Привет! مرحبا 🦙",
    "UPPER and lower, with [SEP] and <pad> and </s> spelled out",
    "nul \x00 and zero\u200bwidth",
    "The quick brown fox jumps over the lazy dog. " * 12,
    "hello world" * 7777,
    "word" + " " * 20_000 + "found only far into the text",
    "长" * 9000,
]
