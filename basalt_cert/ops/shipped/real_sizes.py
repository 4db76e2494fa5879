"""Sizes at which real libraries change their path, smallest first. The planner crosses them pair by pair."""

ROWS = (1, 2, 3, 5, 8, 16, 32, 64, 127, 129, 255, 257)  # tokens, or queries
FEW_ROWS = (1, 2, 8, 33, 129)
HEAD_SIZES = (32, 40, 64, 72, 80, 96, 128, 192, 256)
KEYS = (9, 64, 100, 257, 1025)
HIDDEN = (64, 576, 768, 896, 1024, 2048, 3584, 4096, 11008, 14336)
VOCABULARIES = (32000, 50257, 128256, 151936)
BLOCKS = (32, 64, 128)  # of values that share a scale

CELLWISE = {"K": (64, 768, 4096, 11008), "rows": FEW_ROWS}
ALONG_ROWS = {"K": HIDDEN, "rows": ROWS}
LOGITS = {"K": (8, 64, 160, 256, 1024, 4096, *VOCABULARIES), "rows": ROWS}  # of experts, keys or words
PRODUCTS = {"K": (32, 128, *HIDDEN[1:]), "rows": ROWS, "width": (1, 8, 32, 64, 129, 576, 4096)}
ANY_OP = {"K": (64, 128, 576, 1024, 4096, 11008, 32000), "rows": FEW_ROWS, "width": (8, 64, 80, 128)}
