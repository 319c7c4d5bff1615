"""The SGLang back end, as a server or in this process."""
