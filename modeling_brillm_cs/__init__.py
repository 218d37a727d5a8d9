"""BriLLM-CS: a graph language model whose history is a sketch. Importing it registers the Auto classes."""

import sys
from pathlib import Path

DEFAULT_CHECKPOINT = str(Path(__file__).parent / "checkpoints" / "wiki-zh")
ENGLISH_CHECKPOINT = str(Path(__file__).parent / "checkpoints" / "wiki-en")

# PyTorch takes seconds to import, so the command does it only once it knows that there is work to do.
if Path(sys.argv[0]).name not in ("brillm-cs", "brillm-cs.exe"):
    from .registration import BrillmCsConfig, BrillmCsForCausalLM
    from .state import BrillmCsState

__all__ = ["DEFAULT_CHECKPOINT", "ENGLISH_CHECKPOINT", "BrillmCsConfig", "BrillmCsForCausalLM", "BrillmCsState"]
