"""Retrieval with LangChain, and embeddings with LlamaIndex. Both find the gateway in the environment."""

import json

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.embeddings.openai import OpenAIEmbedding

store = InMemoryVectorStore.from_texts(["Oslo is sunny.", "Bergen is wet."], OpenAIEmbeddings())
[found] = store.similarity_search("Bergen is wet.", k=1)
answer = ChatOpenAI(model="gpt-5.5").invoke(f"Sum up: {found.page_content}")
print(json.dumps([found.page_content, answer.content, len(OpenAIEmbedding().get_text_embedding("Oslo"))]))
