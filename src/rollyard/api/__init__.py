"""OpenAI's and Anthropic's HTTP routes, answered from recorded episodes."""
