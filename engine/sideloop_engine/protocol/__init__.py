"""What the layers say to each other: plans, options, and the checks and limits on users' values."""
