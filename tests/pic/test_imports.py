"""Imports point one way, and the model's folder can travel as remote code."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
LEVELS = [  # each may import its own level and those after it
    {"server"},
    {"integrations"},
    {"engine"},
    {"tasks"},
    {"training", "evaluation", "results"},
    {"store", "similarity"},
    {"data", "files", "formats", "tables", "walking"},
    {"kernels"},
    {"model"},
]
OURS = ("pic_compressor", "pic_compressor_cli", "modeling_brillm_cs")


def imports(file):
    package = ".".join(file.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield resolve_name("." * node.level + (node.module or ""), package), node


def graph():
    files = {".".join(f.relative_to(ROOT).with_suffix("").parts): f for f in (ROOT / "pic_compressor").rglob("*.py")}
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    return {name: {own for own, _ in imports(file) if own.split(".")[0] in OURS} for name, file in files.items()}


def level(module):
    (number,) = (number for number, names in enumerate(LEVELS) if module.split(".")[1] in names)
    return number


def test_imports_point_only_down_and_make_no_circle():
    modules = graph()
    del modules["pic_compressor"]
    for name, imported in modules.items():
        assert all(own.startswith("pic_compressor.") and level(own) >= level(name) for own in imported), name
    assert len(list(TopologicalSorter(modules).static_order())) >= len(modules) > 50


def test_loading_and_answering_import_no_extra(python, checkpoint):
    script = """
import sys
sys.modules.update(dict.fromkeys(["datasets", "evaluate", "matplotlib", "pandas", "pyarrow"]))
import pic_compressor
model = pic_compressor.PicCompressorModel.from_pretrained(sys.argv[1])
model.ask("Who?", model.compress("a mill"), 2)
print([name for name in sys.modules if name.startswith(("pic_compressor.training", "pic_compressor.evaluation"))])
"""
    assert python(script, checkpoint) == "[]\n"


def test_memories_pass_between_remote_code_and_the_package(python, checkpoint):
    script = """
import sys
from transformers import AutoModelForCausalLM
remote = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
import pic_compressor
own = AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert type(own) is pic_compressor.PicCompressorModel is not type(remote)
for model, other in ((own, remote), (remote, own)):
    memory, native = other.compress("a mill by the river"), model.compress("a mill by the river")
    assert model.ask("Who?", memory + native, 4) == model.ask("Who?", [native, native], 4)
    pairs = (other, memory), (model, native)
    chats = (m.prepare_inputs([{"role": "user", "content": [x, "why?"]}]) for m, x in pairs)
    assert model(**next(chats)).logits.equal(model(**next(chats)).logits)
    assert len(model.compress(memory, slots=1)) == 1
store = pic_compressor.MemoryStore("store", remote)
store.add("mill", "the mill by the river")
chat = pic_compressor.Chat(remote, document=store, budget=256)
for _ in range(6):
    chat.send("the mill by the river of copper was north", max_new_tokens=4)
print(chat.folded > 0, store.ask("mill").sources[0].document_id)
"""
    assert python(script, checkpoint) == "True mill\n"
