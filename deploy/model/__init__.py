"""The subcommands of `ps-model`: what they read, how they spread their work, and what they print."""
