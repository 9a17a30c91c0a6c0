"""The loop, the step, and each request's jobs and mailbox."""
