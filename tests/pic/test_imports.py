"""Imports point one way, and the model can be used as remote code beside the package."""

from graphlib import TopologicalSorter

import pytest

from ..imports import import_graph, packages_imported_by

# Each may import its own level and those after it.
LEVELS = [
    {"server"},
    {"integrations"},
    {"tasks"},
    {"engine"},
    {"training", "calibration", "evaluation", "results"},
    {"store", "similarity"},
    {"data", "files", "formats", "tables"},
    {"backends"},
    {"model"},
]
# A checkpoint is made of all the other rooms. Only the writing of a file, in `hub.saving`, lies below them.
ROOMS = [{"hub"}, {"writers"}, {"decoder"}, {"attention"}, {"inputs"}, {"memory"}]
SAVING = "pic_compressor.model.hub.saving"
GRAPH = import_graph("pic_compressor")


def upward_imports(package, levels):
    """The pairs of parts of `package` of which the first imports the second, which lies above it."""
    depth = {part: number for number, parts in enumerate(levels) for part in parts}

    def part(module):
        return module.removeprefix(f"{package}.").partition(".")[0]

    pairs = {(part(module), part(name)) for module, names in GRAPH.items() for name in names - {SAVING}}
    return {(low, high) for low, high in pairs if {low, high} <= depth.keys() and depth[low] > depth[high]}


def test_imports_point_only_down_and_make_no_circle():
    parts = {module.split(".")[1] for module in GRAPH if "." in module}
    assert parts <= set().union(*LEVELS)
    assert upward_imports("pic_compressor", LEVELS) == set()
    assert not [module for module, names in GRAPH.items() if "pic_compressor" in names]
    TopologicalSorter(GRAPH).prepare()


def test_the_models_rooms_import_only_down():
    assert upward_imports("pic_compressor.model", ROOMS) == set()


@pytest.mark.parametrize(
    "package, below",
    [
        ("pic_compressor_cli", {"pic_compressor", "_brillm_pic"}),
        ("pic_compressor", {"_brillm_pic"}),
        ("_brillm_pic", set()),
    ],
)
def test_a_package_imports_only_those_below_it(package, below):
    assert packages_imported_by(package) == below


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
installed = AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert type(installed) is pic_compressor.PicCompressorModel is not type(remote)
for model, other in ((installed, remote), (remote, installed)):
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
print(chat.folded > 0, store.search("mill")[0].document_id)
"""
    assert python(script, checkpoint) == "True mill\n"
