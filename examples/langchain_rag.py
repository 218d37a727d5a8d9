"""Answer from a file with a LangChain chain. The retrieved passages reach the decoder as their stored memories."""

import argparse

from langchain_core.prompts import ChatPromptTemplate

import pic_compressor
from pic_compressor.files import read_document
from pic_compressor.integrations.langchain import ChatPic, PicRetriever

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("question")
parser.add_argument("--model", default=pic_compressor.DEFAULT_CHECKPOINT)
options = parser.parse_args()

model = pic_compressor.PicCompressorModel.from_pretrained(options.model)
store = pic_compressor.MemoryStore(None, model, compress=False)
store.add(options.file, read_document(options.file))

passages = PicRetriever(store=store, k=1).invoke(options.question)
prompt = ChatPromptTemplate([("user", "{context}\n\nAnswer from the text: {question}")])
chain = prompt | ChatPic(model=model, max_tokens=32)
reply = chain.invoke({"context": "\n\n".join(p.page_content for p in passages), "question": options.question})
print(reply.content)
print(reply.usage_metadata)
