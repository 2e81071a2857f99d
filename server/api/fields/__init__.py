"""Groups of request fields that routes share. Each converts to a part of a `GenerationSpec`.

OpenAI, llama.cpp, vLLM and SGLang use different names for many fields. Every route accepts all of them.
"""
