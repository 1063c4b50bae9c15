"""Between a correction and a response: the answer prompts, and refusals."""
