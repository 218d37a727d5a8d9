"""Which n-grams the heavy-hitter memory counts. Plain PyTorch and the kernels both follow these numbers."""

# An expert counts what followed the current context of n tokens, among the last so many tokens of the window.
WINDOW_EXPERTS = ((0, 96), (0, None), (1, None), (2, None), (3, None), (5, None))
# Three more count 1-, 2- and 3-grams in the whole document: the window's, plus the tail's.
WINDOW_PARTS = (1, 2, 3)
NUM_EXPERTS = len(WINDOW_EXPERTS) + len(WINDOW_PARTS)
NUM_FEATURES = 4 * NUM_EXPERTS + 1
# A topic scales the model's own prediction by how much commoner each token is in these experts than in the corpus.
TOPIC_PARTS = (0, len(WINDOW_EXPERTS))
NUM_TOPIC_FEATURES = NUM_EXPERTS + 2 + len(TOPIC_PARTS)
LONGEST_CONTEXT = 5
HASH_MULTIPLIER, HASH_MODULUS = 1_103_515_245, 2**31 - 1
EMPTY = -1
LEAST_PROBABILITY = 1e-37
