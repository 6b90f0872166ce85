"""The server as a process: its flags, its device, its log lines, and its start and stop."""
