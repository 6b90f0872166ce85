"""What a shard knows besides its rows: tables, jobs, and the steps that are staged."""
