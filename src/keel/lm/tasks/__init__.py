"""From rows of data to tasks, and from tasks to tokens."""
