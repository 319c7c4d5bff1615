"""The vLLM back end, as a server or in this process."""
