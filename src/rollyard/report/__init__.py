"""Views of a finished run: the HTML report, the Perfetto trace, and one sample in a terminal."""
