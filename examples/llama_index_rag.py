"""Answer from a file with a LlamaIndex query engine. The retrieved passages reach the decoder as stored memories."""

import argparse

from llama_index.core.query_engine import RetrieverQueryEngine

import pic_compressor
from pic_compressor.files import read_document
from pic_compressor.integrations.llama_index import PicLLM, PicRetriever

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("question")
parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
options = parser.parse_args()

model = pic_compressor.PicCompressorModel.from_pretrained(options.model)
store = pic_compressor.MemoryStore(None, model, compress=False)
store.add(options.file, read_document(options.file))

engine = RetrieverQueryEngine.from_args(PicRetriever(store, similarity_top_k=1), llm=PicLLM(model, max_tokens=32))
response = engine.query(options.question)
print(response)
print([source.node_id for source in response.source_nodes])
