"""From corrected evidence to a response: the prompts, the gap line, the refusal and the answer check."""
