"""Format results as summaries and tables in plain text, HTML, Markdown and LaTeX."""
