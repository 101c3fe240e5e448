"""Backends that are other servers: vLLM, SGLang, llama.cpp, another kvgate, or a hosted API."""
