"""The systems rowbank is measured against, and the processes that contenders run in."""
